// SPDX-License-Identifier: MIT
#include "harness.hpp"

#include <fcntl.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/wait.h>

#include <fstream>
#include <privbox/verify.hpp>
#include <stdexcept>

namespace privbox::testing {

TemporaryDirectory::TemporaryDirectory() {
  std::string pattern = std::filesystem::temp_directory_path() / "privbox-test-XXXXXX";
  if (mkdtemp(pattern.data()) == nullptr) throw std::runtime_error("cannot create " + pattern);
  path_ = pattern;
}

TemporaryDirectory::~TemporaryDirectory() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

void write_file(const std::string& path, std::span<const uint8_t> bytes) {
  std::ofstream(path, std::ios::binary)
      .write(reinterpret_cast<const char*>(bytes.data()),
             static_cast<std::streamsize>(bytes.size()));
}

std::string read_file(const std::string& path) {
  std::ostringstream text;
  text << std::ifstream(path, std::ios::binary).rdbuf();
  return text.str();
}

std::string to_hex(std::span<const uint8_t> bytes) {
  std::string text;
  for (const uint8_t byte : bytes)
    text += {"0123456789abcdef"[byte >> 4], "0123456789abcdef"[byte & 15], ' '};
  return text;
}

Finished run(const std::vector<std::string>& command) {
  const TemporaryDirectory directory;
  const std::string out = directory / "out";
  const std::string err = directory / "err";
  std::vector<char*> argv;
  argv.reserve(command.size() + 1);
  for (const std::string& word : command) argv.push_back(const_cast<char*>(word.c_str()));
  argv.push_back(nullptr);
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, 1, out.c_str(), O_WRONLY | O_CREAT, 0600);
  posix_spawn_file_actions_addopen(&actions, 2, err.c_str(), O_WRONLY | O_CREAT, 0600);
  pid_t child = 0;
  const int error = posix_spawnp(&child, argv[0], &actions, nullptr, argv.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) throw std::runtime_error("cannot run " + command[0]);
  int status = 0;
  waitpid(child, &status, 0);
  return {WIFEXITED(status) ? WEXITSTATUS(status) : -1, read_file(out), read_file(err)};
}

namespace {

void replace_all(std::string& text, const std::string& from, const std::string& to) {
  for (size_t at = 0; (at = text.find(from, at)) != std::string::npos; at += to.size()) {
    text.replace(at, from.size(), to);
  }
}

// A record is the code's size, the mark's offset, then the code.
std::string record(std::string source) {
  if (source.find('!') == std::string::npos) source = "!" + source;
  replace_all(source, "dispatch", "movzx ecx, r11w; lea r11, [rip + TABLE]; jmp [r11 + rcx*8]");
  for (const auto& [name, offset] : {std::pair{"TABLE", PRIVBOX_TABLE},
                                     {"GATE", PRIVBOX_GATE},
                                     {"LEAVE", PRIVBOX_LEAVE},
                                     {"EMPTY", PRIVBOX_EMPTY},
                                     {"START", PRIVBOX_CODE}}) {
    replace_all(source, name, "90b-" + std::to_string(PRIVBOX_CODE - offset));
  }
  replace_all(source, "REACH", std::to_string(PRIVBOX_REACH));
  replace_all(source, "!", "91:");
  return ".long 92f-90f, 91f-90f\n90: " + source + "\n92:\n";
}

}  // namespace

std::vector<Assembled> assemble_all(const std::vector<std::string>& sources) {
  const TemporaryDirectory directory;
  {
    std::ofstream text(directory / "a.s");
    text << R"(.intel_syntax noprefix
.macro mask r; lea \r, [\r + \r]; rorx \r, \r, 1; .endm
.macro check r; btr \r, 63; .endm
.macro trim r; and \r, [rip + 81f + 2]; 81: movabs r11, 0x7fffffffffffffff; .endm
.macro clamp r, x; mov r11d, 63; sarx r11, \x, r11; shrx \r, \x, r11; .endm
.macro landing; or rsp, 0x800; .endm
)";
    for (const std::string& source : sources) text << record(source);
  }
  for (const auto& command :
       {std::vector<std::string>{"as", "--64", "-W", directory / "a.s", "-o", directory / "a.o"},
        {"objcopy", "-Obinary", "-j.text", directory / "a.o", directory / "a"}}) {
    const Finished finished = run(command);
    if (finished.status != 0) throw std::runtime_error(finished.err);
  }
  const std::string records = read_file(directory / "a");
  std::vector<Assembled> result;
  for (const char* at = records.data(); result.size() < sources.size();) {
    std::array<uint32_t, 2> head{};
    std::memcpy(head.data(), at, sizeof head);
    at += sizeof head;
    result.push_back({Bytes(at, at + head[0]), head[1]});
    at += head[0];
  }
  return result;
}

Bytes assemble(const std::string& source) { return assemble_all({source}).front().code; }

Bytes image_of(const Bytes& body, uint32_t start, const std::vector<privbox_slot>& slots) {
  return detail::make_image(body, start, slots);
}

Fenced::Fenced(std::span<const uint8_t> bytes)
    : mapped_((bytes.size() / PRIVBOX_PAGE + 2) * PRIVBOX_PAGE),
      mapping_(mmap(nullptr, mapped_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)) {
  if (mapping_ == MAP_FAILED) throw std::bad_alloc();
  uint8_t* fence = static_cast<uint8_t*>(mapping_) + mapped_ - PRIVBOX_PAGE;
  mprotect(fence, PRIVBOX_PAGE, PROT_NONE);
  data_ = fence - bytes.size();
  std::copy(bytes.begin(), bytes.end(), data_);
}

Fenced::~Fenced() { munmap(mapping_, mapped_); }

privbox_verdict Box::load(const Bytes& image) {
  privbox_image header{};
  std::copy_n(image.begin(), std::min(image.size(), sizeof header),
              reinterpret_cast<uint8_t*>(&header));
  const Bytes zeros(PRIVBOX_LABEL_BYTES(std::min<size_t>(header.code_size, image.size())));
  const Fenced fenced_image(image);
  const Fenced fresh(zeros);
  const privbox_host host{end(), this,
                          [](void* data, __u32 offset) {
                            const Box& box = *static_cast<Box*>(data);
                            if (offset < PRIVBOX_CODE || offset >= box.end()) std::abort();
                            return box.label(offset - PRIVBOX_CODE);
                          },
                          [](void* data) {
                            Box& box = *static_cast<Box*>(data);
                            return ++box.polls == box.interrupt_at_poll ? 1 : 0;
                          }};
  const privbox_verdict verdict =
      tested_verify(reinterpret_cast<const privbox_image*>(fenced_image.data()), image.size(),
                    &host, fresh.data());
  if (verdict.outcome == PRIVBOX_ACCEPTED)
    labels.insert(labels.end(), fresh.data(), fresh.data() + zeros.size());
  return verdict;
}

std::string words_of(const privbox_verdict& verdict) {
  if (verdict.outcome == PRIVBOX_ACCEPTED) return "accepted";
  return std::string(verdict.subject) + (*verdict.subject != 0 ? " " : "") + verdict.reason;
}

}  // namespace privbox::testing
