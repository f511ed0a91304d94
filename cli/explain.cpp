// SPDX-License-Identifier: MIT
#include <algorithm>
#include <iostream>

#include "commands.hpp"
#include "explain/print.hpp"
#include "explain/record.hpp"

namespace privbox::cli {
namespace {

struct Request {
  View view;
  Launch launch;
  bool preload = false;
  std::string file;
};

bool boxed_nothing(const std::vector<ProcessReport>& reports) {
  return std::ranges::all_of(reports, [](const ProcessReport& it) { return it.code.empty(); });
}

int explain_file(const Request& request) {
  const std::vector<ProcessReport> reports = read_reports(request.file);
  if (reports.empty()) {
    throw Error(kFailure, request.file +
                              " is empty.\n  A process writes its report as it exits, and only if "
                              "it has a box: set PRIVBOX_MODE=user.");
  }
  print_explanation(std::cout, reports, request.view);
  if (boxed_nothing(reports)) {
    std::cout << "\nThese processes boxed nothing. One that was killed, called exec or still runs "
                 "has no report here.\n";
  }
  return kSuccess;
}

int explain_command(const Request& request) {
  const Recording recording = record(request.launch, request.preload || request.launch.everything);
  print_explanation(std::cout, recording.reports, request.view);
  if (!recording.blind_spots.empty()) {
    std::cout << '\n' << recording.blind_spots;
  } else if (boxed_nothing(recording.reports)) {
    std::cout << "\nNothing was boxed."
              << (request.launch.everything
                      ? "\n"
                      : " `privbox explain --all` boxes every thread, busy or not.\n");
  }
  return recording.status;
}

}  // namespace

void add_explain(CLI::App& app, const Command& words, int& status) {
  auto* command = app.add_subcommand("explain", "Show what was boxed, and where it left the box");
  command->footer("Name a REPORT_FILE, or put a program and its arguments after `--`.");
  auto request = std::make_shared<Request>();
  auto* file = command->add_option("REPORT_FILE", request->file, "Written with PRIVBOX_REPORT");
  command->add_option("--function", request->view.function, "Show its translated code")
      ->type_name("NAME");
  command->add_option("--top", request->view.top, "Rows in each ranking (10); 0 for all")
      ->check(CLI::Range(0, 1'000'000).description(""));
  command->add_option("--mode", request->launch.mode, "kernel where it works, else user")
      ->excludes(file);
  auto* run =
      command->add_flag("--run", request->preload, "Box it as `privbox run` does")->excludes(file);
  command->add_flag("--all", request->launch.everything, "Box it as `privbox run --all` does")
      ->excludes(file, run);
  command->callback([request, file, &words, &status] {
    if (file->empty() == words.empty()) {
      throw Error(kUsage, "explain needs either a REPORT_FILE or `-- COMMAND...`.");
    }
    request->launch.command = words;
    status = words.empty() ? explain_file(*request) : explain_command(*request);
  });
}

}  // namespace privbox::cli
