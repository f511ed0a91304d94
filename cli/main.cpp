// SPDX-License-Identifier: MIT
#include <algorithm>
#include <iostream>
#include <string_view>

#include "commands.hpp"

namespace privbox::cli {
namespace {

int run(int argc, char** argv) {
  CLI::App app("Tools for Privbox, which runs verified functions in ring 0.", "privbox");
  app.set_version_flag("--version", "privbox " PRIVBOX_VERSION);
  app.require_subcommand(0, 1);
  int status = kSuccess;
  add_doctor(app, status);
  add_verify(app, status);
  add_status(app, status);
  Command words;
  add_run(app, words);
  add_confine(app, words);
  add_explain(app, words, status);
  add_profile(app, words, status);
  char** const dashes = std::find(argv, argv + argc, std::string_view("--"));
  if (argc > 1 && std::string_view(argv[1]) != "verify" && dashes != argv + argc) {
    words.assign(dashes + 1, argv + argc);
    argc = static_cast<int>(dashes - argv);
  }
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? kSuccess : kUsage;
  }
  if (app.get_subcommands().empty()) {
    std::cerr << app.help();
    return kUsage;
  }
  if (!std::cout.flush()) throw Error(kUsage, "cannot write to standard output");
  return status;
}

}  // namespace
}  // namespace privbox::cli

int main(int argc, char** argv) {
  try {
    return privbox::cli::run(argc, argv);
  } catch (const privbox::cli::Error& error) {
    std::cerr << "privbox: " << error.what() << '\n';
    return error.status();
  } catch (const std::exception& error) {
    std::cerr << "privbox: " << error.what() << '\n';
    return privbox::cli::kUsage;
  }
}
