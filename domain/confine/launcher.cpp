// SPDX-License-Identifier: MIT
// Runs before each confined program, in its process: starts the monitor, makes the one domain, and
// has it load the program. protocol.hpp gives the command line.
#include <sys/resource.h>
#include <unistd.h>

#include <string>
#include <vector>

#include "../services.hpp"
#include "program.hpp"
#include "protocol.hpp"

namespace privbox::cli::confine {
namespace {

static_assert(kVariableMark == monitor::kVariableMark);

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

// Returns the state for the launchers that follow.
std::string restrict_process(std::span<const char* const> roots, u64 asked, bool network) {
  Error error;
  const i64 way = check_machine(error) != 0 ? -1 : choose_interception(error);
  const i64 clock_size =
      way < 0 || check_32_bit_calls(error) != 0 ? -1 : measure_clock_pages(error);
  if (clock_size < 0) refuse(kCannotRun, "cannot confine a program: ", error.what());
  for (const char* root : roots.first(asked)) check_root(root);
  const bool dispatch = way == static_cast<i64>(Interception::dispatch);
  char state[64];
  Writer(state) << (dispatch ? "dispatch," : "delegate,") << clock_size << (network ? ",1:" : ",0:")
                << make_log() << ",0";
  restrict_files(roots);
  drop_capabilities();
  if (dispatch) back_with_seccomp();
  return state;
}

// What the program inherits from the launchers and the program before it.
struct Inherited {
  char way[16];
  u64 clock_size;
  int network;
  int log;
  u64 ignored;
};

// Puts a script's interpreter in its place, as the kernel does. What is neither that nor an ELF
// file is for the shell, as with execvp: only the first program gets here with one.
void follow_scripts(std::string& path, std::vector<std::string>& arguments) {
  if (arguments.empty()) arguments.emplace_back();
  for (int scripts = 0;; ++scripts) {
    const Descriptor file(open_to_run(path.c_str()));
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

// Returns its id, and where its heap starts.
u64 make_domain(const Inherited& inherited, u64 heap_size, char*& heap) {
  constexpr u64 kSmallest = u64{8} << 20;
  rlimit stack{};
  getrlimit(RLIMIT_STACK, &stack);
  const Options options{.parent_files = true,
                        .network = inherited.network != 0,
                        .heap_size = heap_size + kSmallest,
                        .stack_size = std::clamp<u64>(stack.rlim_cur, kSmallest, u64{1} << 30)};
  Error error;
  const Raised raised;
  const i64 id = create_domain(the().host(), options, error);
  if (id < 0) refuse(kCannotRun, "cannot confine a program: ", error.what());
  Domain& domain = the().domains[key_of(id)];
  domain.program = true;
  for (int number = 1; number < kSignals; ++number) {
    domain.actions[number].handler = the().host().actions[number].handler;
    if ((inherited.ignored & signal_bit(number)) != 0) domain.actions[number].handler = kIgnore;
    the().signal_owner[number] = domain.key;
  }
  heap = pointer_to<char>(domain.home + inside::kHomeSize);
  return id;
}

[[noreturn]] void run(const Inherited& inherited, const char* name, const std::string& path,
                      const std::vector<std::string>& arguments, std::span<char*> variables) {
  std::string texts = path + '\0' + name + '\0';
  Start start{nullptr, arguments.size(), 0, {}, {getuid(), geteuid(), getgid(), getegid()}};
  for (const std::string& argument : arguments) texts.append(argument).push_back('\0');
  for (const char* variable : variables) {
    if (*variable != kVariableMark) continue;
    texts.append(variable + 1).push_back('\0');
    ++start.variable_count;
  }
  system_call(SYS_getrandom, start.random, sizeof start.random, 0);
  const u64 id = make_domain(inherited, texts.size(), start.texts);
  texts.copy(start.texts, texts.size());
  Error error;
  if (admit_thread(error) == 0) {
    ask(Op::call, {id, address_of(&start_program), address_of(&start), sizeof start, 0, &error});
  }
  refuse(kCannotRun, "cannot confine a program: ", error.what());
}

[[noreturn]] void launch(std::span<char*> words, std::span<char*> variables) {
  const auto end_of_roots = std::ranges::find(words, std::string_view(kEndOfRoots));
  if (end_of_roots - words.begin() < 2 || words.end() - end_of_roots < 2) {
    refuse(kUsage, "this is a part of `privbox confine`. Run that instead");
  }
  std::vector<const char*> launcher(words.begin(), end_of_roots + 1);
  std::vector<const char*> roots(words.begin() + 2, end_of_roots);
  const u64 asked = roots.size();
  roots.insert(roots.end(), std::begin(kSystemRoots), std::end(kSystemRoots));
  std::string state = words[1];
  if (state == kFirst || state == kFirstWithNetwork) {
    state = restrict_process(roots, asked, state == kFirstWithNetwork);
  }
  Inherited inherited{};
  if (std::sscanf(state.c_str(), "%15[a-z],%lu,%d:%d,%lu", inherited.way, &inherited.clock_size,
                  &inherited.network, &inherited.log, &inherited.ignored) != 5) {
    refuse(kUsage, "this is a part of `privbox confine`. Run that instead");
  }
  state.resize(state.find(':'));
  launcher[1] = state.c_str();

  char real[kMaxPath] = "";
  const i64 log =
      require(system_call(SYS_mmap, 0, kLogSize, kReadWrite, MAP_SHARED, inherited.log, 0),
              "mapping the log of denials");
  const Policy policy{roots, launcher, real, inherited.clock_size,
                      pointer_to<std::atomic<u64>>(log)};
  setenv("PRIVBOX_INTERCEPT", inherited.way, 1);
  Error error;
  if (start(&policy, error) != 0) refuse(kCannotRun, "cannot confine a program: ", error.what());

  std::string path = end_of_roots[1];
  prctl(PR_SET_NAME, path.c_str() + path.rfind('/') + 1);
  std::vector<std::string> arguments(end_of_roots + 2, words.end());
  {
    const Raised raised;
    the().log_descriptor = inherited.log;
    follow_scripts(path, arguments);
  }
  real_path(Descriptor(locate(AT_FDCWD, path.c_str())).get(), real);
  run(inherited, end_of_roots[1], path, arguments, variables);
}

}  // namespace
}  // namespace privbox::cli::confine

int main(int count, char** words, char** variables) {
  char** end = variables;
  while (*end != nullptr) ++end;
  privbox::cli::confine::launch({words, words + count}, {variables, end});
}
