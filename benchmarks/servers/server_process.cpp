// SPDX-License-Identifier: MIT
#include "server_process.hpp"

#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sched.h>
#include <sys/prctl.h>
#include <sys/un.h>
#include <sys/wait.h>

#include <algorithm>
#include <csignal>
#include <cstdio>
#include <ctime>
#include <filesystem>
#include <fstream>
#include <stdexcept>
#include <thread>

namespace bench {
namespace {

namespace fs = std::filesystem;

constexpr std::chrono::minutes patience{2};  // an emulated guest on a busy host is slow

cpu_set_t server_cpus;

fs::path proc(pid_t pid) { return fs::path("/proc") / std::to_string(pid); }

bool has_ended(pid_t pid) {
  siginfo_t info{};
  check(waitid(P_PID, pid, &info, WEXITED | WNOHANG | WNOWAIT), "waitid");
  return info.si_pid != 0;
}

void forget_privbox_variables() {
  std::vector<std::string> names;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view text = *entry;
    if (text.starts_with("PRIVBOX_")) names.emplace_back(text.substr(0, text.find('=')));
  }
  for (const std::string& name : names) unsetenv(name.c_str());
}

[[noreturn]] void execute(Launch& launch, const std::string& directory) {
  std::vector<char*> arguments;
  arguments.reserve(launch.command.size() + 1);
  for (std::string& word : launch.command) arguments.push_back(word.data());
  arguments.push_back(nullptr);
  setpgid(0, 0);
  prctl(PR_SET_PDEATHSIG, SIGTERM);  // after SIGKILL, nginx's worker would live on
  if (CPU_COUNT(&server_cpus) != 0) sched_setaffinity(0, sizeof server_cpus, &server_cpus);
  forget_privbox_variables();
  setenv("PRIVBOX_STATS", (directory + "/stats").c_str(), 1);
  for (const auto& [name, value] : launch.variables) setenv(name.c_str(), value.c_str(), 1);
  dup2(open("/dev/null", O_WRONLY | O_CLOEXEC), STDOUT_FILENO);
  if (chdir(directory.c_str()) == 0) execv(arguments[0], arguments.data());
  std::perror(arguments[0]);
  _exit(127);
}

}  // namespace

void ServerProcess::reserve_cpus() {
  cpu_set_t allowed;
  check(sched_getaffinity(0, sizeof allowed, &allowed), "sched_getaffinity");
  if (CPU_COUNT(&allowed) < 2) return;
  int first = 0;
  while (!CPU_ISSET(first, &allowed)) ++first;
  server_cpus = allowed;
  CPU_CLR(first, &server_cpus);
  CPU_XOR(&allowed, &allowed, &server_cpus);
  check(sched_setaffinity(0, sizeof allowed, &allowed), "sched_setaffinity");
}

ServerProcess::ServerProcess(Launch launch, Transport transport)
    : directory_("/tmp/privbox-bench-XXXXXX") {
  std::string& program = launch.command[0];
  program = fs::read_symlink("/proc/self/exe").parent_path() / program;
  if (!fs::exists(program)) throw std::runtime_error(program + " is missing: tools/build");
  check(mkdtemp(directory_.data()) != nullptr ? 0 : -1, "mkdtemp");
  const std::string placeholder = "ADDRESS";
  const std::string address = choose_address(transport);
  std::ranges::replace(launch.command, placeholder, address);
  for (auto& [name, text] : launch.files) {
    const size_t found = text.find(placeholder);
    if (found != std::string::npos) text.replace(found, placeholder.size(), address);
    std::ofstream(fs::path(directory_) / name) << text;
  }
  pid_ = check(fork(), "fork");
  if (pid_ == 0) execute(launch, directory_);
  setpgid(pid_, pid_);  // whichever of the two runs first
}

ServerProcess::~ServerProcess() {
  killpg(pid_, SIGKILL);
  waitpid(pid_, nullptr, 0);
  std::error_code ignored;
  fs::remove_all(directory_, ignored);
}

std::string ServerProcess::choose_address(Transport transport) {
  if (transport == Transport::unix_socket) {
    auto& local = reinterpret_cast<sockaddr_un&>(address_);
    address_size_ = sizeof local;
    local.sun_family = AF_UNIX;
    (directory_ + "/socket").copy(local.sun_path, sizeof local.sun_path - 1);
    return local.sun_path;
  }
  auto& internet = reinterpret_cast<sockaddr_in&>(address_);
  address_size_ = sizeof internet;
  internet.sin_family = AF_INET;
  internet.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
  const File probe(check(socket(AF_INET, SOCK_STREAM, 0), "socket"));
  auto* generic = reinterpret_cast<sockaddr*>(&address_);
  check(bind(probe.get(), generic, address_size_), "bind");
  check(getsockname(probe.get(), generic, &address_size_), "getsockname");
  return std::to_string(ntohs(internet.sin_port));
}

std::vector<File> ServerProcess::connect(size_t count) const {
  const auto deadline = std::chrono::steady_clock::now() + patience;
  std::vector<File> sockets;
  while (sockets.size() < count) {
    File next(check(socket(address_.ss_family, SOCK_STREAM | SOCK_CLOEXEC, 0), "socket"));
    if (::connect(next.get(), reinterpret_cast<const sockaddr*>(&address_), address_size_) != 0) {
      if (has_ended(pid_) || std::chrono::steady_clock::now() > deadline) {
        throw std::runtime_error("the server did not start");
      }
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
      continue;
    }
    const int on = 1;
    if (address_.ss_family == AF_INET) {
      check(setsockopt(next.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on), "TCP_NODELAY");
    }
    sockets.push_back(std::move(next));
  }
  return sockets;
}

std::vector<std::string> ServerProcess::stop() {
  const auto deadline = std::chrono::steady_clock::now() + patience;
  check(kill(pid_, SIGTERM), "kill");
  while (!has_ended(pid_)) {
    if (std::chrono::steady_clock::now() > deadline) throw std::runtime_error("it does not end");
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  std::vector<std::string> lines;
  std::ifstream stats(directory_ + "/stats");
  for (std::string line; std::getline(stats, line);) lines.push_back(line);
  return lines;
}

std::vector<pid_t> ServerProcess::processes() const {
  std::vector<pid_t> group;
  for (const auto& entry : fs::directory_iterator("/proc")) {
    const pid_t pid = std::atoi(entry.path().filename().c_str());
    if (pid > 0 && getpgid(pid) == pid_) group.push_back(pid);
  }
  return group;
}

std::vector<pid_t> ServerProcess::loop_threads() const {
  std::vector<pid_t> threads;
  for (const pid_t thread : threads_of({&pid_, 1})) {
    std::string name;
    std::ifstream(proc(thread) / "comm") >> name;
    if (name == "mc-worker") threads.push_back(thread);
  }
  return threads.empty() ? std::vector{pid_} : threads;
}

uint64_t ServerProcess::box_count(const std::string& name) const {
  std::ifstream counts(proc(pid_) / "privbox");
  const std::string wanted = name + ":";
  std::string label;
  for (uint64_t value = 0; counts >> label >> value;) {
    if (label == wanted) return value;
  }
  return 0;
}

double cpu_ns(std::span<const pid_t> processes) {
  double total = 0;
  for (const pid_t pid : processes) {
    clockid_t clock = 0;
    timespec time{};
    if (clock_getcpuclockid(pid, &clock) != 0) throw std::runtime_error("the server has ended");
    check(clock_gettime(clock, &time), "clock_gettime");
    total += static_cast<double>(time.tv_sec) * 1e9 + static_cast<double>(time.tv_nsec);
  }
  return total;
}

std::vector<pid_t> threads_of(std::span<const pid_t> processes) {
  std::vector<pid_t> threads;
  for (const pid_t pid : processes) {
    for (const auto& task : fs::directory_iterator(proc(pid) / "task")) {
      threads.push_back(std::stoi(task.path().filename()));
    }
  }
  return threads;
}

}  // namespace bench
