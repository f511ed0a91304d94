// SPDX-License-Identifier: MIT
// `privbox confine` checks its flags, and leaves the rest to the launcher in confine/.
#include <unistd.h>

#include <cstring>
#include <filesystem>

#include "../domain/confine/protocol.hpp"
#include "commands.hpp"
#include "launch.hpp"

namespace privbox::cli {
namespace {

namespace fs = std::filesystem;

struct Flags {
  std::vector<std::string> writable;
  std::vector<std::string> readable;
  bool network = false;
  bool quiet = false;
};

std::string find_launcher() {
  const fs::path prefix = fs::read_symlink("/proc/self/exe").parent_path().parent_path();
  for (const char* directory : {"lib", PRIVBOX_LIBRARY_DIRECTORY}) {
    std::string path = prefix / directory / "privbox-confine";
    if (fs::exists(path)) return path;
  }
  throw Error(kCannotRun, "privbox-confine is missing under " + prefix.string() +
                              ".\n  Build it with tools/build, or install Privbox again.");
}

std::string real_path(const char* flag, const std::string& path) {
  std::error_code error;
  std::string real = fs::canonical(path, error);
  if (!error) return real;
  throw Error(kUsage, std::string(flag) + " " + path + ": " + error.message() +
                          ".\n  Name a directory or a file that exists.");
}

std::vector<char*> pointers_to(std::vector<std::string>& words) {
  std::vector<char*> pointers;
  pointers.reserve(words.size() + 1);
  for (std::string& word : words) pointers.push_back(word.data());
  pointers.push_back(nullptr);
  return pointers;
}

[[noreturn]] void run_confined(const Flags& flags, const Command& command) {
  std::vector<std::string> words{find_launcher(), confine::kFirst};
  if (flags.network) words.back() += confine::kWithNetwork;
  if (flags.quiet) words.back() += confine::kQuiet;
  for (const std::string& path : flags.writable) words.push_back('w' + real_path("--dir", path));
  for (const std::string& path : flags.readable) words.push_back('r' + real_path("--read", path));
  words.emplace_back(confine::kEndOfRoots);
  words.push_back(find_program(command.front()));
  words.insert(words.end(), command.begin(), command.end());
  std::vector<std::string> variables;
  for (char** variable = environ; *variable != nullptr; ++variable) {
    variables.push_back(confine::kVariableMark + std::string(*variable));
  }
  if (const char* way = std::getenv("PRIVBOX_INTERCEPT")) {
    variables.push_back(std::string("PRIVBOX_INTERCEPT=") + way);
  }
  execve(words[0].c_str(), pointers_to(words).data(), pointers_to(variables).data());
  throw Error(kCannotRun, "cannot run " + words[0] + ": " + std::strerror(errno) + ".");
}

}  // namespace

void add_confine(CLI::App& app, const Command& words) {
  auto* command = app.add_subcommand("confine", "Run a program in a domain, kept to some files");
  command->footer("The program and its arguments follow `--`. --dir and --read can be repeated.");
  command->prefix_command();
  auto flags = std::make_shared<Flags>();
  command->add_option("--dir", flags->writable, "It may read and write here")
      ->type_name("DIR")
      ->allow_extra_args(false);
  command->add_option("--read", flags->readable, "It may read here")
      ->type_name("DIR")
      ->allow_extra_args(false);
  command->add_flag("--network", flags->network, "It may make TCP and UDP sockets");
  command->add_flag("--quiet", flags->quiet, "Do not say what was denied");
  command->callback([command, flags, &words] {
    run_confined(*flags, require_command(*command, words,
                                         "confine --dir DIR [--read DIR] [--network] [--quiet]"));
  });
}

}  // namespace privbox::cli
