// SPDX-License-Identifier: MIT
#include "stats_lines.hpp"

#include <stdexcept>

namespace bench {
namespace {

// The line is flat JSON without spaces or escapes.
std::string field(const std::string& line, const std::string& name) {
  const std::string key = '"' + name + "\":";
  const size_t found = line.find(key);
  if (found == std::string::npos) throw std::runtime_error("its stats line has no " + name);
  const size_t start = line.find_first_not_of('"', found + key.size());
  return line.substr(start, line.find_first_of("\",}", start) - start);
}

}  // namespace

Account checked_account(const Side& side, const std::vector<std::string>& lines) {
  Account account;
  if (side.build == Build::stock) return account;
  const std::string back_end = side.setting("PRIVBOX_BATCH");
  const std::string mode = side.setting("PRIVBOX_MODE");
  const auto wrong_back_end = [&](const std::string& ran) {
    return std::runtime_error("its stats say batch " + ran + ", with PRIVBOX_BATCH " + back_end);
  };
  for (const std::string& line : lines) {
    if (mode == "auto" || mode == field(line, "mode")) {
      account.gate_calls += std::stod(field(line, "gate_calls"));
    }
    // A process that only supervises, as nginx's master does, runs no back end.
    const std::string ran = field(line, "batch");
    if (ran == "off") continue;
    if (back_end != "auto" && back_end != ran) throw wrong_back_end(ran);
    account.back_end = ran;
    account.batched_calls += std::stod(field(line, "batched_calls"));
  }
  if (account.back_end == "off" && back_end != "off") throw wrong_back_end("off");
  if (side.is_boxed() && account.gate_calls == 0) {
    throw std::runtime_error("no call went through the gate in mode " + mode);
  }
  return account;
}

}  // namespace bench
