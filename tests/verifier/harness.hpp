// SPDX-License-Identifier: MIT
// What the tests share: an assembler, and a box that calls the C build of the verifier.
#pragma once

#include <cstdint>
#include <cstdlib>
#include <filesystem>
#include <span>
#include <string>
#include <vector>

#include "../../jit/common/verifier.hpp"

using namespace privbox::trusted;

extern "C" {
privbox_verdict tested_verify(const privbox_image* image, __u64 size, const privbox_host* host,
                              __u8* labels);
unsigned tested_allowed_length(const __u8* code, __u32 available);
}

namespace privbox::testing {

using Bytes = std::vector<uint8_t>;

// PRIVBOX_TEST_FULL=1 asks for whole sweeps, which take minutes, in place of samples.
inline bool is_full_run() { return std::getenv("PRIVBOX_TEST_FULL") != nullptr; }

class TemporaryDirectory {
 public:
  TemporaryDirectory();
  ~TemporaryDirectory();
  TemporaryDirectory(const TemporaryDirectory&) = delete;
  TemporaryDirectory& operator=(const TemporaryDirectory&) = delete;
  std::string operator/(const std::string& name) const { return path_ / name; }

 private:
  std::filesystem::path path_;
};

struct Finished {
  int status;
  std::string out;
  std::string err;
};
Finished run(const std::vector<std::string>& command);

void write_file(const std::string& path, std::span<const uint8_t> bytes);
std::string read_file(const std::string& path);
std::string to_hex(std::span<const uint8_t> bytes);

struct Assembled {
  Bytes code;
  uint32_t mark;  // where the source has a "!"
};

// Intel syntax, with ";" between instructions. Each source is the start of a box's first image. It
// may use START, TABLE, GATE, LEAVE, EMPTY and REACH, and the macros `mask R`, `check R`,
// `clamp R, X` (through r11), `landing` and `dispatch`.
std::vector<Assembled> assemble_all(const std::vector<std::string>& sources);
Bytes assemble(const std::string& source);

// Pads `body` with ud2 to whole pages.
Bytes image_of(const Bytes& body, uint32_t start = PRIVBOX_CODE,
               const std::vector<privbox_slot>& slots = {});

// Bytes that end at an unmapped page, so that reading past them is a crash.
class Fenced {
 public:
  explicit Fenced(std::span<const uint8_t> bytes);
  ~Fenced();
  Fenced(const Fenced&) = delete;
  Fenced& operator=(const Fenced&) = delete;
  [[nodiscard]] uint8_t* data() const { return data_; }

 private:
  size_t mapped_;
  void* mapping_;
  uint8_t* data_;
};

struct Box {
  // Keeps the image's labels if it is accepted.
  privbox_verdict load(const Bytes& image);
  [[nodiscard]] uint32_t end() const {
    return PRIVBOX_CODE + static_cast<uint32_t>(labels.size() * 4);
  }
  [[nodiscard]] privbox_label label(uint32_t at) const {
    return privbox_label_at(labels.data(), at);
  }

  Bytes labels;
  int polls = 0;
  int interrupt_at_poll = 0;  // counted from 1
};

// "accepted", or the subject and the reason.
std::string words_of(const privbox_verdict& verdict);

}  // namespace privbox::testing
