// SPDX-License-Identifier: MIT
// Runs before each confined program, in its process: starts the monitor, makes the one domain, and
// has it load the program. protocol.hpp gives the command line.
#include <sys/resource.h>
#include <unistd.h>

#include <string>
#include <vector>

#include "../../domain/services.hpp"
#include "program.hpp"
#include "protocol.hpp"

namespace privbox::cli::confine {
namespace {

static_assert(kVariableMark == monitor::kVariableMark);

constexpr u64 kLogSize = Policy::kLogSlots * sizeof(u64);

// As high as select() goes, where few programs look.
int make_log() {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  const Descriptor file(memfd_create("privbox-log", MFD_ALLOW_SEALING));
  const bool made = ftruncate(file.get(), kLogSize) == 0 &&
                    fcntl(file.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_SEAL) == 0;
  int log = -1;
  for (int lowest = static_cast<int>(std::min<rlim_t>(limit.rlim_cur, 1024)) - 1;
       made && log < 0 && lowest > 2; --lowest) {
    log = fcntl(file.get(), F_DUPFD, lowest);
  }
  if (log < 0) refuse(kCannotRun, "cannot confine a program: ", std::strerror(errno));
  return log;
}

// Returns the state for the launchers that follow.
std::string restrict_process(std::span<const char* const> roots, u64 asked) {
  Error error;
  const i64 way = check_machine(error) != 0 ? -1 : choose_interception(error);
  if (way < 0 || check_32_bit_calls(error) != 0) {
    refuse(kCannotRun, "cannot confine a program: ", error.what());
  }
  for (const char* root : roots.first(asked)) check_root(root);
  const bool dispatch = way == static_cast<i64>(Interception::dispatch);
  char state[64];
  Writer(state) << (dispatch ? "dispatch," : "delegate,") << static_cast<i64>(measure_clock_pages())
                << ',' << make_log();
  restrict_files(roots);
  drop_capabilities();
  if (dispatch) back_with_seccomp();
  return state;
}

// Puts a script's interpreter in its place, as the kernel does.
void follow_scripts(std::string& path, std::vector<std::string>& arguments) {
  constexpr int kMaxInterpreters = 4;
  if (arguments.empty()) arguments.emplace_back();
  for (int depth = 0; depth < kMaxInterpreters; ++depth) {
    char start[256] = {};
    const Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
    if (read(file.get(), start, sizeof start - 1) < 2 || std::memcmp(start, "#!", 2) != 0) return;
    std::string_view line(start + 2, std::strcspn(start + 2, "\n"));
    const auto trim = [&line] {
      line.remove_prefix(std::min(line.find_first_not_of(" \t"), line.size()));
      line = line.substr(0, line.find_last_not_of(" \t") + 1);
    };
    trim();
    arguments[0] = path;
    path = line.substr(0, line.find_first_of(" \t"));
    line.remove_prefix(path.size());
    trim();
    if (!line.empty()) arguments.emplace(arguments.begin(), line);
    arguments.insert(arguments.begin(), path);
    if (access(path.c_str(), X_OK) != 0) {
      refuse(errno == ENOENT ? kNotFound : kCannotRun, "cannot run the interpreter ", path.c_str(),
             ": ", std::strerror(errno));
    }
  }
}

// Returns its id, and where its heap starts.
u64 make_domain(u64 heap_size, char*& heap) {
  constexpr u64 kSmallest = u64{8} << 20;
  rlimit stack{};
  getrlimit(RLIMIT_STACK, &stack);
  const Options options{.parent_files = true,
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
    the().signal_owner[number] = domain.key;
  }
  heap = pointer_to<char>(domain.home + inside::kHomeSize);
  return id;
}

[[noreturn]] void run(const std::string& path, const std::vector<std::string>& arguments,
                      std::span<char*> variables) {
  std::string texts = path + '\0';
  Start start{nullptr, arguments.size(), 0, {}, {getuid(), geteuid(), getgid(), getegid()}};
  for (const std::string& argument : arguments) texts.append(argument).push_back('\0');
  for (const char* variable : variables) {
    if (*variable != kVariableMark) continue;
    texts.append(variable + 1).push_back('\0');
    ++start.variable_count;
  }
  sys(SYS_getrandom, start.random, sizeof start.random, 0);
  const u64 id = make_domain(texts.size(), start.texts);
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
  if (state == kFirst) state = restrict_process(roots, asked);
  launcher[1] = state.c_str();

  std::string path = end_of_roots[1];
  prctl(PR_SET_NAME, path.c_str() + path.rfind('/') + 1);
  std::vector<std::string> arguments(end_of_roots + 2, words.end());
  follow_scripts(path, arguments);
  char real[kMaxPath];
  real_path(Descriptor(locate(AT_FDCWD, path.c_str())).get(), real);

  Policy policy{roots, launcher, real, 0, -1, nullptr};
  char way[16] = {};
  std::sscanf(state.c_str(), "%15[a-z],%lu,%d", way, &policy.clock_size, &policy.log_descriptor);
  void* log = mmap(nullptr, kLogSize, kReadWrite, MAP_SHARED, policy.log_descriptor, 0);
  if (log == MAP_FAILED) refuse(kCannotRun, "cannot confine a program: its log is gone");
  policy.logged = static_cast<std::atomic<u64>*>(log);
  setenv("PRIVBOX_INTERCEPT", way, 1);
  Error error;
  if (start(&policy, error) != 0) refuse(kCannotRun, "cannot confine a program: ", error.what());
  run(path, arguments, variables);
}

}  // namespace
}  // namespace privbox::cli::confine

int main(int count, char** words, char** variables) {
  char** end = variables;
  while (*end != nullptr) ++end;
  privbox::cli::confine::launch({words, words + count}, {variables, end});
}
