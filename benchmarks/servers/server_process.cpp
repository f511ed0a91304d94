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

cpu_set_t server_cpus;

fs::path proc(pid_t pid) { return fs::path("/proc") / std::to_string(pid); }

bool has_ended(pid_t pid) {
  siginfo_t info{};
  check(waitid(P_PID, pid, &info, WEXITED | WNOHANG | WNOWAIT), "waitid");
  return info.si_pid != 0;
}

[[noreturn]] void execute(std::vector<std::string>& command, const Boxing& boxing,
                          const std::string& directory) {
  std::vector<char*> arguments;
  arguments.reserve(command.size() + 1);
  for (std::string& word : command) arguments.push_back(word.data());
  arguments.push_back(nullptr);
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (CPU_COUNT(&server_cpus) != 0) sched_setaffinity(0, sizeof server_cpus, &server_cpus);
  setenv("PRIVBOX_MODE", boxing.mode.c_str(), 1);
  setenv("PRIVBOX_GUARDS", boxing.guards.c_str(), 1);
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

ServerProcess::ServerProcess(std::vector<std::string> command, const Boxing& boxing,
                             Transport transport)
    : directory_("/tmp/privbox-bench-XXXXXX") {
  command[0] = fs::read_symlink("/proc/self/exe").replace_filename(command[0]);
  if (!fs::exists(command[0])) throw std::runtime_error(command[0] + " is missing: tools/build");
  check(mkdtemp(directory_.data()) != nullptr ? 0 : -1, "mkdtemp");
  std::ranges::replace(command, std::string("ADDRESS"), choose_address(transport));
  pid_ = check(fork(), "fork");
  if (pid_ == 0) execute(command, boxing, directory_);
}

ServerProcess::~ServerProcess() {
  kill(pid_, SIGKILL);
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
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::minutes(2);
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

double ServerProcess::cpu_ns() const {
  clockid_t clock = 0;
  timespec time{};
  if (clock_getcpuclockid(pid_, &clock) != 0) throw std::runtime_error("the server has ended");
  check(clock_gettime(clock, &time), "clock_gettime");
  return static_cast<double>(time.tv_sec) * 1e9 + static_cast<double>(time.tv_nsec);
}

std::vector<pid_t> ServerProcess::loop_threads() const {
  std::vector<pid_t> threads;
  for (const auto& task : fs::directory_iterator(proc(pid_) / "task")) {
    std::string name;
    std::ifstream(task.path() / "comm") >> name;
    if (name == "mc-worker") threads.push_back(std::stoi(task.path().filename()));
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

}  // namespace bench
