// SPDX-License-Identifier: MIT
#pragma once

#include <fcntl.h>
#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <privbox/domain.hpp>

#include "../../domain/protocol/system.hpp"

using privbox::domain;
using privbox::base::system_call;

// A machine that cannot have domains says why. The guest must have them, and any other refusal is
// the monitor's fault.
inline const char* why_no_domains() {
  static const auto made = domain::create({.heap_size = 0});
  if (made || std::getenv("PRIVBOX_INTERCEPT") != nullptr) return nullptr;
  const std::string_view why = made.error().what();
  return why.starts_with("domains need protection keys") || why.starts_with("domains need Linux") ||
                 why.starts_with("domains need the kernel's")
             ? made.error().what()
             : nullptr;
}

class DomainTest : public testing::Test {
 protected:
  void SetUp() override {
    if (const char* why = why_no_domains()) GTEST_SKIP() << why;
  }
};

inline domain make(const domain::Options& options = {}) { return domain::create(options).value(); }

template <class T>
int signal_of(const domain::Result<T>& result) {
  return !result && result.error().cause == domain::Cause::fault ? result.error().code : 0;
}

inline const char* text_in(const domain& in, const std::string& text) {
  return std::strcpy(in.allocate<char>(text.size() + 1), text.c_str());
}

template <class... Arguments>
long call_from(const domain& in, long number, Arguments... arguments) {
  return in.call([=] { return system_call(number, arguments...); }).value();
}

class Folder {
 public:
  Folder() {
    std::string name = std::filesystem::temp_directory_path() / "privbox-domain-XXXXXX";
    path_ = mkdtemp(name.data());
  }
  Folder(const Folder&) = delete;
  ~Folder() { std::filesystem::remove_all(path_); }

  std::string operator/(const char* name) const { return path_ + "/" + name; }
  const char* path() const { return path_.c_str(); }

 private:
  std::string path_;
};

inline void write_file(const std::string& path, const std::string& text) {
  std::ofstream(path) << text;
}

inline std::string read_file(const std::string& path) {
  std::ifstream file(path);
  return {std::istreambuf_iterator<char>(file), {}};
}

// Returns the status of a child that runs `body`, or 128 and its signal.
template <class Body>
int in_child(Body body) {
  const pid_t child = fork();
  if (child == 0) _exit(body());
  int status = 0;
  while (waitpid(child, &status, 0) < 0 && errno == EINTR) {
  }
  return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}
