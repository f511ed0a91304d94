// SPDX-License-Identifier: MIT
// A file that a command's processes append to, also after they have changed user. Only they know
// its name, since nobody else can list its directory.
#pragma once

#include <sys/random.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstring>
#include <filesystem>
#include <fstream>

#include "child.hpp"
#include "error.hpp"
#include "text.hpp"

namespace privbox::cli {

class ScratchFile {
 public:
  // Names the file in `variable`.
  explicit ScratchFile(const char* variable) {
    const char* parent = std::getenv("TMPDIR");
    if (parent == nullptr || *parent == '\0') parent = "/tmp";
    directory_ = std::filesystem::absolute(parent) / "privbox-report-XXXXXX";
    uint64_t secret = 0;
    const bool has_directory = mkdtemp(directory_.data()) != nullptr &&
                               getrandom(&secret, sizeof secret, 0) == sizeof secret;
    path = directory_ + "/" + hex(secret);
    if (!has_directory || !std::ofstream(path) || chmod(path.c_str(), 0622) != 0 ||
        chmod(directory_.c_str(), 0711) != 0) {
      throw Error(kFailure, "cannot create " + directory_ + ": " + std::strerror(errno) +
                                ".\n  Set TMPDIR to a directory that this user can write.");
    }
    setenv(variable, path.c_str(), 1);
  }
  ScratchFile(const ScratchFile&) = delete;

  // A daemon's next child would not start without it.
  ~ScratchFile() {
    if (has_survivors()) return;
    unlink(path.c_str());
    rmdir(directory_.c_str());
  }

  std::string path;

 private:
  std::string directory_;
};

}  // namespace privbox::cli
