// SPDX-License-Identifier: MIT
// The text of `privbox status`, from a process's directory in /proc.
#pragma once

#include <algorithm>
#include <cerrno>
#include <cstdint>
#include <filesystem>
#include <fstream>
#include <iomanip>
#include <map>
#include <ostream>
#include <sstream>
#include <stdexcept>
#include <string>
#include <system_error>
#include <vector>

namespace privbox::cli {

using Counts = std::map<std::string, uint64_t>;

// Reads lines of "name: N". Sets `error` to an errno, or 0.
inline Counts read_counts(const std::filesystem::path& path, int& error) {
  Counts counts;
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    const size_t colon = line.find(':');
    if (colon != std::string::npos)
      counts[line.substr(0, colon)] = std::strtoull(&line[colon + 1], nullptr, 10);
  }
  error = !file.is_open() || file.bad() ? errno : 0;
  return counts;
}

// A process chooses its own name, so none of it may reach the terminal as a control code.
inline std::string read_name(const std::filesystem::path& directory) {
  std::ifstream file(directory / "comm");
  std::string name;
  std::getline(file, name);
  std::replace_if(
      name.begin(), name.end(), [](char c) { return c < ' ' || c > '~'; }, '?');
  return name;
}

// The numbered entries of a directory in /proc, in order.
inline std::map<long, std::filesystem::path> tasks_in(const std::filesystem::path& directory) {
  std::map<long, std::filesystem::path> tasks;
  std::error_code gone;
  for (std::filesystem::directory_iterator it(directory, gone), end; it != end;
       it.increment(gone)) {
    if (const long id = std::strtol(it->path().filename().c_str(), nullptr, 10))
      tasks[id] = it->path();
  }
  return tasks;
}

inline void print_row(std::ostream& out, const std::string& id, const std::string& name,
                      const std::vector<std::string>& cells) {
  out << std::left << std::setw(9) << id << std::setw(16) << name << std::right;
  for (const std::string& cell : cells) out << std::setw(15) << cell;
  out << '\n';
}

inline void print_threads(std::ostream& out, const std::filesystem::path& process,
                          const std::vector<std::string>& columns) {
  print_row(out, "thread", "name", columns);
  for (const auto& [id, directory] : tasks_in(process / "task")) {
    int error = 0;
    Counts counts = read_counts(directory / "privbox", error);
    if (error != 0) continue;  // it has just ended
    std::vector<std::string> cells = columns;
    for (std::string& cell : cells) cell = std::to_string(counts[cell]);
    print_row(out, std::to_string(id), read_name(directory), cells);
  }
}

inline const char* vault_state(Counts& counts) {
  if (counts["vault"] == 0) return "none";
  if (counts["vault_wiped"] != 0) return "wiped";
  return counts["vault_sealed"] != 0 ? "sealed" : "open";
}

// An operator knows a server by its master, but the workers are what sign.
inline std::string rows_of_childrens_vaults(const std::filesystem::path& process) {
  const uint64_t parent = std::strtoull(process.filename().c_str(), nullptr, 10);
  std::ostringstream rows;
  for (const auto& [id, directory] : tasks_in(process.parent_path())) {
    int error = 0;
    if (read_counts(directory / "status", error)["PPid"] != parent) continue;
    Counts counts = read_counts(directory / "privbox", error);
    if (counts["vault"] == 0) continue;
    print_row(rows, std::to_string(id), read_name(directory),
              {vault_state(counts), std::to_string(counts["vault_calls"])});
  }
  return rows.str();
}

inline void print_counts(std::ostream& out, const std::filesystem::path& process, Counts& counts) {
  const auto print = [&](std::initializer_list<const char*> names) {
    for (const char* name : names) out << name << ": " << counts[name] << '\n';
  };
  std::vector<std::string> columns;
  if (counts["code_bytes"] != 0) {
    print({"gate_calls", "invokes", "side_exits", "code_bytes"});
    columns = {"gate_calls", "invokes", "side_exits"};
  }
  if (counts["vault"] != 0 || columns.empty()) out << "vault: " << vault_state(counts) << '\n';
  if (counts["vault"] != 0) {
    print({"vault_calls", "vault_bytes"});
    columns.emplace_back("vault_calls");
  }
  if (counts["vault_wiped"] != 0) {
    out << "Its secrets are gone, and every privcall fails. dmesg names any fault. Restart the "
           "process.\n";
  }
  if (!columns.empty()) print_threads(out << '\n', process, columns);
}

// Throws std::runtime_error, with the cause and the remedy, if there is nothing to print.
inline void print_status(std::ostream& out, const std::filesystem::path& process) {
  const std::string pid = process.filename();
  int error = 0;
  Counts counts = read_counts(process / "privbox", error);
  if (error == ESRCH || !std::filesystem::exists(process))
    throw std::runtime_error("there is no process " + pid + ".");
  if (error == ENOENT) {
    throw std::runtime_error(
        "the running kernel has no Privbox support. `privbox doctor` says what is missing.");
  }
  if (error != 0) {
    throw std::runtime_error("cannot read the counts of process " + pid + ": " +
                             std::generic_category().message(error) +
                             ". Run as its owner or as root.");
  }
  const bool shows_vaults = counts.contains("vault");
  const std::string children = rows_of_childrens_vaults(process);
  if (counts["code_bytes"] == 0 && counts["vault"] == 0 && children.empty()) {
    throw std::runtime_error(
        "process " + pid + " has no code in ring 0, and " +
        (shows_vaults
             ? "no vault.\n  If its TLS key should be in a vault, give it a key stub and the "
               "provider's OPENSSL_CONF, as in docs/operating.md."
             : "this kernel is too old to show a vault.") +
        "\n  If it should have a box, start it with PRIVBOX_MODE=kernel to see why not.");
  }
  out << "process " << pid << " (" << read_name(process) << ")\n";
  print_counts(out, process, counts);
  if (children.empty()) return;
  print_row(out << '\n', "child", "name", {"vault", "vault_calls"});
  out << children;
}

}  // namespace privbox::cli
