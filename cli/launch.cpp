// SPDX-License-Identifier: MIT
#include "launch.hpp"

#include <unistd.h>

#include <cstring>
#include <filesystem>
#include <iostream>
#include <privbox/batch.hpp>
#include <sstream>

#include "error.hpp"
#include "preload/program_file.hpp"
#include "preload/protocol.hpp"

namespace privbox::cli {
namespace {

namespace fs = std::filesystem;

// False if the program is to run as it is. Throws Error.
bool takes_library(const Launch& launch, const std::string& mode) {
  const std::string path = find_program(launch.command.front());
  const preload::ProgramFile file(path.c_str());
  const preload::Obstacle* obstacle = file.obstacle();
  const char* own = std::getenv(preload::kPreloadVariable);
  if (obstacle == nullptr && own != nullptr && preload::names_address_sanitizer(own)) {
    obstacle = &preload::kSanitized;
  }
  if (obstacle == nullptr) return true;
  const std::string message = path + ": " + obstacle->cause + ".\n  ";
  if (obstacle != &preload::kSanitized || launch.profiled) {
    throw Error(kCannotRun, "cannot box " + message + obstacle->remedy);
  }
  // As for the sanitizers that the runtime finds by itself.
  if (mode == "kernel" || mode == "user") {
    throw Error(kFailure, "cannot box " + message + obstacle->remedy);
  }
  if (launch.batched) {
    std::cerr << "privbox: not batching " << message << "It runs as it does without --batch.\n";
  } else if (mode == "auto" && base::switch_setting("PRIVBOX_VERBOSE", isatty(2) != 0)) {
    std::cerr << "privbox: cannot box " << message << "Running it natively.\n";
  }
  return false;
}

std::string preloaded_library(const std::string& name) {
  const fs::path prefix = fs::read_symlink("/proc/self/exe").parent_path().parent_path();
  for (const char* directory : {"lib", PRIVBOX_LIBRARY_DIRECTORY}) {
    std::string path = prefix / directory / name;
    if (!fs::exists(path)) continue;
    if (path.find_first_of(": $") == std::string::npos) return path;
    throw Error(kCannotRun,
                "LD_PRELOAD cannot name " + path +
                    ".\n  Install Privbox under a path with no space, colon or dollar.");
  }
  throw Error(kCannotRun, name + " is missing under " + prefix.string() +
                              ".\n  Build it with tools/build, or install Privbox again.");
}

// Ends the command if a setting is wrong, or if a back end was demanded and is missing.
batch::core::Choice chosen_batching(const Launch& launch, const std::string& mode) {
  using namespace batch::core;
  if (!launch.batched) return Choice::off;
  const Choice choice = requested_choice(mode.c_str());
  requested_least();
  if (choice == Choice::off && setting("PRIVBOX_BATCH") == nullptr) {
    std::cerr << "privbox: mode off turns --batch off too.\n"
                 "  Set PRIVBOX_BATCH=auto to batch without a box.\n";
  }
  if (const Failure failure = choice == Choice::uring ? batch::why_no_uring(choice) : Failure{}) {
    report_failure(choice, failure, launch.command.front().c_str());
    std::exit(EXIT_FAILURE);
  }
  return choice;
}

}  // namespace

std::string find_program(const std::string& name) {
  const char* search = std::getenv("PATH");
  const bool is_path = name.find('/') != std::string::npos;
  std::istringstream directories((search != nullptr ? search : "/bin:/usr/bin") + std::string(":"));
  std::error_code ignored;
  for (std::string directory; std::getline(directories, directory, ':');) {
    std::string path = is_path ? name : (directory.empty() ? "." : directory) + "/" + name;
    if (fs::is_regular_file(path, ignored) && access(path.c_str(), X_OK) == 0) return path;
  }
  if (is_path && fs::exists(name, ignored)) {
    throw Error(kCannotRun, "cannot run " + name + ": it is not an executable file.");
  }
  throw Error(kNotFound, "cannot run " + name + ": no such program. Check its name, and PATH.");
}

std::string chosen_mode(const Launch& launch, const char* fallback) {
  std::string mode = launch.mode;
  const char* inherited = std::getenv("PRIVBOX_MODE");
  if (mode.empty()) mode = inherited != nullptr && *inherited != '\0' ? inherited : fallback;
  if (mode != "auto" && mode != "kernel" && mode != "user" && mode != "off") {
    throw Error(kUsage, "unknown mode \"" + mode + "\".\n  Use auto, kernel, user or off.");
  }
  return mode;
}

void prepare_environment(const Launch& launch) {
  const std::string mode = chosen_mode(launch, "auto");
  if (!takes_library(launch, mode)) return;

  std::string preload = preloaded_library("libprivbox-run.so");
  std::string settings = mode;
  if (const auto choice = chosen_batching(launch, mode); choice != batch::core::Choice::off) {
    preload = preloaded_library("libprivbox-batch.so") + " " + preload;
    settings += std::string(" ") + name_of(choice);
  }
  if (const char* own = std::getenv(preload::kPreloadVariable)) {
    preload += std::string(":") + own;
    setenv(preload::kPaddingVariable, "", 1);
  }
  setenv(preload::kPreloadVariable, preload.c_str(), 1);
  std::string scope = launch.everything ? preload::kAll : preload::kHot;
  if (launch.profiled) scope = preload::kProfile;
  setenv(preload::kRunVariable, (scope + " " + settings).c_str(), 1);
}

void execute(const std::vector<std::string>& command) {
  std::vector<char*> argv;
  argv.reserve(command.size() + 1);
  for (const std::string& word : command) argv.push_back(const_cast<char*>(word.c_str()));
  argv.push_back(nullptr);
  execvp(argv[0], argv.data());
  throw Error(errno == ENOENT ? kNotFound : kCannotRun,
              "cannot run " + command.front() + ": " + std::strerror(errno) + ".");
}

}  // namespace privbox::cli
