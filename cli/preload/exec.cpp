// SPDX-License-Identifier: MIT
// Passes the request on to each program that this one starts, if it can take the library. These run
// in the child of a vfork too, so they build the new environment on the stack.
#include <alloca.h>
#include <paths.h>
#include <spawn.h>
#include <unistd.h>

#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>
#include <string_view>

#include "../../base/roll.hpp"
#include "program_file.hpp"
#include "protocol.hpp"
#include "request.hpp"

namespace privbox::preload {
namespace {

using Strings = char* const*;

// The last entry that sets it, or null.
const char* entry_for(Strings environment, std::string_view name) {
  const char* found = nullptr;
  for (; environment != nullptr && *environment != nullptr; ++environment) {
    if (sets(*environment, name)) found = *environment;
  }
  return found;
}

// The program, as the caller named it.
struct Target {
  const char* path;
  bool is_searched = false;
  int directory = AT_FDCWD;
};

bool is_executable(const char* path) {
  struct stat status {};
  return system_call(SYS_newfstatat, AT_FDCWD, address_of(path), address_of(&status)) == 0 &&
         S_ISREG(status.st_mode) && system_call(SYS_access, address_of(path), X_OK) == 0;
}

[[gnu::noinline]] ProgramFile search_path(std::string_view name) {
  const char* entry = entry_for(environ, "PATH");
  const char* rest = entry != nullptr ? std::strchr(entry, '=') + 1 : "/bin:/usr/bin";
  std::array<char, PATH_MAX> path;
  for (const char* end = nullptr; end == nullptr || *end != '\0'; rest = end + 1) {
    end = strchrnul(rest, ':');
    if (end - rest + name.size() + 2 > path.size()) continue;
    char* next = std::copy(rest, end, path.data());
    if (end != rest) *next++ = '/';
    *std::copy(name.begin(), name.end(), next) = '\0';
    if (is_executable(path.data())) return ProgramFile(path.data());
  }
  return ProgramFile("");
}

ProgramFile file_of(const Target& target) {
  if (target.path == nullptr) return ProgramFile("");
  if (*target.path == '\0' && target.directory != AT_FDCWD) {
    return ProgramFile(link_to(target.directory).data());
  }
  if (target.is_searched && std::strchr(target.path, '/') == nullptr) {
    return search_path(target.path);
  }
  return ProgramFile(target.path, target.directory);
}

// After a chroot or a change of user, the loader might complain of it in every program.
bool is_library_in_reach() {
  const char* libraries = request().library.data();
  const char* space = std::strrchr(libraries, ' ');
  return system_call(SYS_access, address_of(space != nullptr ? space + 1 : libraries), R_OK) == 0;
}

bool takes_request(const Target& target, Strings environment) {
  if (request().run_entry[0] == '\0' || entry_for(environment, kRunVariable) != nullptr) {
    return false;
  }
  const ProgramFile file = file_of(target);
  const char* own_preload = entry_for(environment, kPreloadVariable);
  // ldd would list the library.
  const bool is_usable = entry_for(environment, "LD_TRACE_LOADED_OBJECTS") == nullptr &&
                         (own_preload == nullptr || !names_address_sanitizer(own_preload)) &&
                         is_library_in_reach();
  if (base::roll.is_open()) {
    const bool is_heard = is_usable && entry_for(environment, base::kRollVariable) != nullptr;
    base::roll.note_program(is_heard ? base::RollKind::started : base::RollKind::unheard,
                            link_to(file.descriptor()).data());
  }
  return is_usable && file.obstacle_but_capabilities() == nullptr;
}

// `start` returns -1 and sets errno, or returns the error as posix_spawn does.
template <class Start>
int with_request(const Target& target, Strings environment, Start start) {
  if (!takes_request(target, environment)) return start(environment);

  const char* own = entry_for(environment, kPreloadVariable);
  auto* preload = static_cast<char*>(
      alloca(std::strlen(request().library.data()) + 16 + (own != nullptr ? std::strlen(own) : 0)));
  char* end = stpcpy(stpcpy(stpcpy(preload, kPreloadVariable), "="), request().library.data());
  if (own != nullptr) stpcpy(stpcpy(end, ":"), std::strchr(own, '=') + 1);

  std::size_t count = 0;
  while (environment != nullptr && environment[count] != nullptr) ++count;
  auto** extended = static_cast<const char**>(alloca((count + 3) * sizeof(char*)));
  for (std::size_t index = 0; index < count; ++index) {
    extended[index] = environment[index] == own ? preload : environment[index];
  }
  extended[count++] = own == nullptr ? preload : kPaddingEntry;
  extended[count++] = request().run_entry.data();
  extended[count] = nullptr;
  const int result = start(const_cast<Strings>(extended));
  // A command line that fills the kernel's limit leaves no room for the request.
  return (result == -1 ? errno : result) == E2BIG ? start(environment) : result;
}

// Calls start(argv), with `rest` just past the list's null pointer.
template <class Start>
int with_listed_arguments(const char* first, va_list& rest, Start start) {
  va_list counted;
  va_copy(counted, rest);
  std::size_t count = 0;
  for (const char* item = first; item != nullptr; item = va_arg(counted, const char*)) ++count;
  va_end(counted);
  auto** argv = static_cast<const char**>(alloca((count + 1) * sizeof(char*)));
  argv[0] = first;
  for (std::size_t index = 1; index <= count; ++index) argv[index] = va_arg(rest, const char*);
  return start(const_cast<Strings>(argv));
}

// In whichever kind of quotes makes it shorter.
std::string quoted(std::string_view text) {
  std::string in_single = "'";
  std::string in_double = "\"";
  for (const char letter : text) {
    in_single += letter == '\'' ? "'\\''" : std::string(1, letter);
    if (std::strchr("\"$`\\", letter) != nullptr) in_double += '\\';
    in_double += letter;
  }
  return in_single.size() <= in_double.size() ? in_single + "'" : in_double + "\"";
}

// glibc starts the shell of system and popen by itself, so that shell starts one that is boxed.
std::string in_boxed_shell(const char* command) {
  constexpr std::size_t kLongestArgument = 32 * 4096 - 1;  // Linux's MAX_ARG_STRLEN
  if (!takes_request({_PATH_BSHELL}, environ)) return command;
  const char* value = std::strchr(request().run_entry.data(), '=') + 1;
  std::string boxed =
      std::string("export ") + kRunVariable + "=" + quoted(value) + " ${LD_PRELOAD+" +
      kPaddingEntry + "} LD_PRELOAD=" + quoted(request().library.data()) +
      "\"${LD_PRELOAD+:$LD_PRELOAD}\"; exec " _PATH_BSHELL " -c " + quoted(command) + " sh";
  if (boxed.size() <= kLongestArgument) return boxed;
  if (base::roll.is_open()) {
    base::roll.note_program(base::RollKind::unheard,
                            link_to(ProgramFile(_PATH_BSHELL).descriptor()).data());
  }
  return command;
}

}  // namespace
}  // namespace privbox::preload

using namespace privbox::preload;

PRIVBOX_EXPORT int execve(const char* path, Strings argv, Strings envp) noexcept {
  return with_request({path}, envp, [&](Strings extended) {
    return PRIVBOX_NEXT(decltype(execve), execve)(path, argv, extended);
  });
}

PRIVBOX_EXPORT int execvpe(const char* file, Strings argv, Strings envp) noexcept {
  return with_request({file, true}, envp, [&](Strings extended) {
    return PRIVBOX_NEXT(decltype(execvpe), execvpe)(file, argv, extended);
  });
}

PRIVBOX_EXPORT int fexecve(int fd, Strings argv, Strings envp) noexcept {
  return with_request({"", false, fd}, envp, [&](Strings extended) {
    return PRIVBOX_NEXT(decltype(fexecve), fexecve)(fd, argv, extended);
  });
}

PRIVBOX_EXPORT int execveat(int fd, const char* path, Strings argv, Strings envp,
                            int flags) noexcept {
  return with_request({path, false, fd}, envp, [&](Strings extended) {
    return PRIVBOX_NEXT(decltype(execveat), execveat)(fd, path, argv, extended, flags);
  });
}

PRIVBOX_EXPORT int execv(const char* path, Strings argv) noexcept {
  return execve(path, argv, environ);
}

PRIVBOX_EXPORT int execvp(const char* file, Strings argv) noexcept {
  return execvpe(file, argv, environ);
}

#define PRIVBOX_LISTED_EXEC(name, call)                                                        \
  PRIVBOX_EXPORT int name(const char* path, const char* first, ...) noexcept {                 \
    va_list rest;                                                                              \
    va_start(rest, first);                                                                     \
    const int result = with_listed_arguments(first, rest, [&](Strings argv) { return call; }); \
    va_end(rest);                                                                              \
    return result;                                                                             \
  }

PRIVBOX_LISTED_EXEC(execl, execv(path, argv))
PRIVBOX_LISTED_EXEC(execlp, execvp(path, argv))
PRIVBOX_LISTED_EXEC(execle, execve(path, argv, va_arg(rest, Strings)))

#define PRIVBOX_SPAWN(name, is_searched)                                                           \
  PRIVBOX_EXPORT int name(pid_t* pid, const char* path, const posix_spawn_file_actions_t* actions, \
                          const posix_spawnattr_t* attributes, Strings argv, Strings envp) {       \
    return with_request({path, is_searched}, envp, [&](Strings extended) {                         \
      return PRIVBOX_NEXT(decltype(name), name)(pid, path, actions, attributes, argv, extended);   \
    });                                                                                            \
  }

PRIVBOX_SPAWN(posix_spawn, false)
PRIVBOX_SPAWN(posix_spawnp, true)

PRIVBOX_EXPORT int system(const char* command) {
  const std::string boxed = command != nullptr ? in_boxed_shell(command) : "";
  return PRIVBOX_NEXT(decltype(system), system)(command != nullptr ? boxed.c_str() : nullptr);
}

PRIVBOX_EXPORT FILE* popen(const char* command, const char* direction) {
  using Open = FILE*(const char*, const char*);
  return PRIVBOX_NEXT(Open, popen)(in_boxed_shell(command).c_str(), direction);
}
