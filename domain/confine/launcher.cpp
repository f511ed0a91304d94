// SPDX-License-Identifier: MIT
// Runs before each confined program, in its process: restricts the process, finds out what
// is to run, and hands that to the monitor. protocol.hpp gives the command line.
#include <sys/resource.h>
#include <unistd.h>

#include <bit>
#include <string>
#include <vector>

#include "known_code.hpp"
#include "program.hpp"
#include "protocol.hpp"

namespace privbox::confine {
namespace {

static_assert(kVariableMark == monitor::kVariableMark);

constexpr const char* kNotForUsers = "this is a part of `privbox confine`. Run that instead";
constexpr u64 kLogSize = Policy::kLogSlots * sizeof(u64);

// Just above the soft limit, if it can be, where the program has no descriptors.
int make_log() {
  rlimit limit{};
  getrlimit(RLIMIT_FSIZE, &limit);
  if (limit.rlim_cur < kLogSize) {
    refuse(kCannotRun, "cannot confine a program: the limit on file size is below the ",
           static_cast<i64>(kLogSize), " bytes of the log of denials.\n  Raise it with ulimit -f");
  }
  const Descriptor file(require(system_call(SYS_memfd_create, "privbox-log", MFD_ALLOW_SEALING),
                                "making the log of denials"));
  require(system_call(SYS_ftruncate, file.get(), kLogSize), "making the log of denials");
  require(system_call(SYS_fcntl, file.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_SEAL),
          "sealing the log of denials");
  getrlimit(RLIMIT_NOFILE, &limit);
  const rlimit raised{limit.rlim_max, limit.rlim_max};
  setrlimit(RLIMIT_NOFILE, &raised);
  const i64 log = duplicate_log(file.get());
  setrlimit(RLIMIT_NOFILE, &limit);
  return static_cast<int>(require(log, "keeping the log of denials"));
}

// What the program inherits from the launchers and the program before it.
struct Inherited {
  u64 dispatch;
  u64 network;
  u64 quiet;
  u64 clock_size;
  u64 unprivileged_since;
  ScannedFile libc;
  // The monitor's exec writes these two.
  u64 log;
  u64 ignored;
};

// A state is these numbers in a row.
using Numbers = std::array<u64, sizeof(Inherited) / sizeof(u64)>;

std::string write_lasting_state(const Inherited& inherited) {
  const auto numbers = std::bit_cast<Numbers>(inherited);
  char state[kLongestState];
  Writer writer(state);
  for (const u64 number : std::span(numbers).first(offsetof(Inherited, log) / sizeof(u64)))
    writer << (writer.size() != 0 ? "," : "") << number;
  return state;
}

Inherited read_state(std::string_view state) {
  Numbers numbers{};
  for (u64& number : numbers) {
    number = take_number(state, 10);
    if (number == ~u64{0}) refuse(kUsage, kNotForUsers);
  }
  return std::bit_cast<Inherited>(numbers);
}

Inherited restrict_process(std::span<const char* const> roots, u64 asked, std::string_view flags) {
  Error error;
  const i64 way = check_machine(error) != 0 ? -1 : choose_interception(error);
  const i64 clock_size =
      way < 0 || check_32_bit_calls(error) != 0 ? -1 : measure_clock_pages(error);
  if (clock_size < 0) refuse(kCannotRun, "cannot confine a program: ", error.what());
  for (const char* root : roots.first(asked)) check_root(root);
  const Inherited inherited{.dispatch = way == static_cast<i64>(Interception::dispatch),
                            .network = flags.find(kWithNetwork) != flags.npos,
                            .quiet = flags.find(kQuiet) != flags.npos,
                            .clock_size = word(clock_size),
                            .unprivileged_since = time_if_unprivileged(),
                            .libc = scan_own_libc(),
                            .log = word(make_log()),
                            .ignored = 0};
  restrict_files(roots);
  drop_capabilities();
  if (inherited.dispatch != 0) back_with_seccomp();
  return inherited;
}

std::array<FileId, 3> find_streams() {
  std::array<FileId, 3> streams{};
  for (int stream = 0; stream < 3; ++stream) {
    struct stat status {};
    if (is_really_open(stream) && fstat(stream, &status) == 0)
      streams[stream] = {status.st_dev, status.st_ino};
  }
  return streams;
}

// Puts a script's interpreter in its place, as the kernel does. What is neither that nor an ELF
// file is for the shell, as with execvp: only the first program gets here with one.
void follow_scripts(const Policy& policy, std::string& path, std::vector<std::string>& arguments) {
  static Holds none;
  Confinement own{policy, none, -1};
  if (arguments.empty()) arguments.emplace_back();
  for (int scripts = 0;; ++scripts) {
    const Descriptor file(open_to_run(own, path.c_str()));
    const int error = file.get() < 0 ? -file.get() : (scripts > kMaxScripts ? ELOOP : 0);
    if (error != 0) {
      refuse(error == ENOENT ? kNotFound : kCannotRun,
             scripts == 0 ? "cannot run " : "cannot run the interpreter ", path.c_str(), ": ",
             std::strerror(error));
    }
    FileStart start(file.get());
    const char* interpreter = "/bin/sh";
    const char* argument = "";
    if (ElfFile(file.get()).is_elf()) return;
    if (!start.read_script_line(interpreter, argument) && scripts != 0) return;
    arguments[0] = std::exchange(path, interpreter);
    if (*argument != '\0') arguments.emplace(arguments.begin(), argument);
    arguments.insert(arguments.begin(), path);
  }
}

[[noreturn]] void run(const Policy& policy, const Inherited& inherited, const char* name,
                      const std::string& path, const std::vector<std::string>& arguments,
                      std::span<char*> variables) {
  std::string texts = path + '\0' + name + '\0';
  ProgramStart start{nullptr, arguments.size(), 0, {}, {getuid(), geteuid(), getgid(), getegid()}};
  for (const std::string& argument : arguments) texts.append(argument).push_back('\0');
  for (const char* variable : variables) {
    if (*variable != kVariableMark) continue;
    texts.append(variable + 1).push_back('\0');
    ++start.variable_count;
  }
  system_call(SYS_getrandom, start.random, sizeof start.random, 0);
  rlimit stack{};
  getrlimit(RLIMIT_STACK, &stack);
  setenv("PRIVBOX_INTERCEPT", inherited.dispatch != 0 ? "dispatch" : "delegate", 1);
  const Error error =
      run_confined({.policy = policy,
                    .log_descriptor = static_cast<int>(inherited.log),
                    .network = inherited.network != 0,
                    .ignored_signals = inherited.ignored,
                    .stack_size = std::clamp<u64>(stack.rlim_cur, u64{8} << 20, u64{1} << 30),
                    .enter = &inside::enter,
                    .entry = &start_program,
                    .start = start,
                    .texts = texts});
  refuse(kCannotRun, "cannot confine a program: ", error.what());
}

[[noreturn]] void launch(std::span<char*> words, std::span<char*> variables) {
  const auto end_of_roots = std::ranges::find(words, std::string_view(kEndOfRoots));
  if (end_of_roots - words.begin() < 2 || words.end() - end_of_roots < 2) {
    refuse(kUsage, kNotForUsers);
  }
  std::vector<const char*> launcher(words.begin(), end_of_roots + 1);
  std::vector<const char*> roots(words.begin() + 2, end_of_roots);
  const u64 asked = roots.size();
  roots.insert(roots.end(), std::begin(kSystemRoots), std::end(kSystemRoots));
  const std::string_view given = words[1];
  const Inherited inherited =
      given.starts_with(kFirst) ? restrict_process(roots, asked, given) : read_state(given);
  const std::string state = write_lasting_state(inherited);
  launcher[1] = state.c_str();

  char real[kMaxPath] = "";
  const i64 log =
      require(system_call(SYS_mmap, 0, kLogSize, kReadWrite, MAP_SHARED, inherited.log, 0),
              "mapping the log of denials");
  const Policy policy{roots,
                      launcher,
                      real,
                      find_streams(),
                      inherited.clock_size,
                      is_own_libc(inherited.libc.version) ? inherited.libc : ScannedFile{},
                      inherited.unprivileged_since,
                      inherited.quiet != 0 ? nullptr : pointer_to<std::atomic<u64>>(log)};

  std::string path = end_of_roots[1];
  prctl(PR_SET_NAME, path.c_str() + path.rfind('/') + 1);
  std::vector<std::string> arguments(end_of_roots + 2, words.end());
  follow_scripts(policy, path, arguments);
  real_path(Descriptor(locate(AT_FDCWD, path.c_str())).get(), real);
  run(policy, inherited, end_of_roots[1], path, arguments, variables);
}

}  // namespace
}  // namespace privbox::confine

int main(int count, char** words, char** variables) {
  char** end = variables;
  while (*end != nullptr) ++end;
  privbox::confine::launch({words, words + count}, {variables, end});
}
