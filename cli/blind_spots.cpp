// SPDX-License-Identifier: MIT
#include "blind_spots.hpp"

#include "explain/disassembly.hpp"
#include "preload/program_file.hpp"
#include "symbols.hpp"

namespace privbox::cli {
namespace {

// The two bytes are mostly part of something else. Decoding falls into step long before them.
bool has_system_calls(std::string_view code) {
  constexpr std::size_t kRunUp = 256;
  for (std::size_t found = 0; (found = code.find("\x0f\x05", found)) != code.npos; ++found) {
    std::size_t at = found - std::min(found, kRunUp);
    while (at < found) at += std::max<std::size_t>(instruction_length(code.substr(at)), 1);
    if (at == found) return true;
  }
  return false;
}

// Empty if all its calls can be seen.
std::string why_unseen(const std::string& path, bool boxes_everything) {
  const preload::ProgramFile file(path.c_str());
  if (const preload::Obstacle* obstacle = file.obstacle()) return obstacle->cause;
  if (file.has_own_start()) return "it has its own entry point, as Go's programs do";
  if (boxes_everything) return {};
  const ObjectFile object(preload::link_to(file.descriptor()).data());
  return has_system_calls(object.section(".text"))
             ? "it makes some or all of them without glibc, as Go's programs do"
             : "";
}

std::string sentence(const std::string& path, const std::string& why) {
  return "Privbox cannot see the system calls of " + printable(path) + ": " + why + ".\n";
}

}  // namespace

std::set<std::string> BlindSpots::records(base::RollKind kind) const {
  std::set<std::string> texts;
  std::ifstream file(roll_.path);
  for (std::string record; std::getline(file, record, '\0');) {
    if (record.starts_with(static_cast<char>(kind))) texts.insert(record.substr(1));
  }
  return texts;
}

std::string BlindSpots::unseen_programs(const std::string& program, bool boxes_everything) const {
  std::set<std::string> started = records(base::RollKind::started);
  std::error_code ignored;
  started.insert(std::filesystem::canonical(program, ignored));
  std::string text;
  for (const std::string& path : started) {
    const std::string why = why_unseen(path, boxes_everything);
    if (!why.empty()) text += sentence(path, why);
  }
  for (const std::string& path : records(base::RollKind::unheard)) {
    text += sentence(path, "it was started without Privbox's variables or library");
  }
  return text;
}

std::string BlindSpots::missing_reports(const std::set<uint64_t>& reported) const {
  std::set<std::string> missing = records(base::RollKind::boxed);
  for (const uint64_t pid : reported) missing.erase(std::to_string(pid));
  std::string text;
  for (const std::string& pid : missing) {
    text += "Process " + printable(pid) +
            " was boxed, and its report is missing: it was killed, called exec, ended without "
            "glibc, could not write, or still runs.\n";
  }
  return text;
}

}  // namespace privbox::cli
