// SPDX-License-Identifier: MIT
// Whether a program can take a preloaded library, from its file. This also runs in the child of a
// vfork, so it allocates nothing and leaves errno alone.
#pragma once

#include <fcntl.h>
#include <sys/stat.h>

#include <optional>
#include <string_view>

#include "../../base/elf_file.hpp"
#include "../../base/file_start.hpp"

namespace privbox::preload {

using base::address_of;
using base::i64;
using base::system_call;
using base::u64;

struct Obstacle {
  const char* cause;
  const char* remedy;
};

inline constexpr const char* kUseUnprivileged =
    "The loader preloads nothing into such a program. Run an unprivileged copy, or build it with "
    "privbox.h.";
inline constexpr Obstacle kSetuid{"it is setuid", kUseUnprivileged};
inline constexpr Obstacle kSetgid{"it is setgid", kUseUnprivileged};
inline constexpr Obstacle kCapabilities{"it has file capabilities", kUseUnprivileged};
inline constexpr Obstacle kNarrow{"it is a 32-bit program", "Use an x86-64 build of it."};
inline constexpr Obstacle kOtherCpu{"it is for another CPU", "Use an x86-64 build."};
inline constexpr Obstacle kStatic{"it is statically linked",
                                  "Use a dynamically linked build of it."};
inline constexpr Obstacle kOtherLibc{"its C library is not glibc 2.35 or later",
                                     "Use a build of it for this system's glibc."};
// Its runtime ends the process unless it is the first library.
inline constexpr Obstacle kSanitized{"it is built with AddressSanitizer",
                                     "Use a build of it without the sanitizer."};

inline bool names_address_sanitizer(std::string_view libraries) {
  return libraries.find("libasan.so") != std::string_view::npos ||
         libraries.find("libclang_rt.asan") != std::string_view::npos;
}

// A path to what a descriptor names.
inline base::Text<32> link_to(int fd) { return base::Text<32>("/proc/self/fd/", fd); }

// A file that is missing, unreadable or of no known kind has no obstacle: exec will judge it.
class ProgramFile {
 public:
  // Follows a script to its interpreter, as the kernel does.
  explicit ProgramFile(const char* path, int directory = AT_FDCWD) {
    constexpr int kMaxInterpreters = 4;
    open(directory, path);
    for (int depth = 0; depth < kMaxInterpreters; ++depth) {
      base::FileStart start(fd_);
      const char* interpreter = nullptr;
      const char* argument = nullptr;
      if (!start.read_script_line(interpreter, argument)) break;
      open(AT_FDCWD, interpreter);
    }
    elf_ = base::ElfFile(fd_);
  }
  ProgramFile(const ProgramFile&) = delete;
  ~ProgramFile() { close(); }

  // Negative if it cannot be read.
  int descriptor() const { return static_cast<int>(fd_); }

  // Null if there is none.
  const Obstacle* obstacle() const {
    if (const Obstacle* found = obstacle_but_capabilities()) return found;
    const bool has_capabilities =
        is_elf() && system_call(SYS_fgetxattr, fd_, address_of("security.capability"), 0, 0) > 0;
    return has_capabilities && system_call(SYS_getuid) != 0 ? &kCapabilities : nullptr;
  }

  // This makes only calls that the loader makes too, so a filter that lets a program start has
  // them.
  const Obstacle* obstacle_but_capabilities() const {
    if ((mode_ & S_ISUID) != 0) return &kSetuid;
    if ((mode_ & (S_ISGID | S_IXGRP)) == (S_ISGID | S_IXGRP)) return &kSetgid;
    if (!is_elf()) return nullptr;
    if (elf_.header().e_ident[EI_CLASS] != ELFCLASS64) return &kNarrow;
    if (elf_.header().e_machine != EM_X86_64) return &kOtherCpu;
    const auto interpreter = elf_.segment_of_type(PT_INTERP);
    if (!interpreter) return &kStatic;
    const ProgramFile loader(elf_.name_at(interpreter->p_offset).data());
    if (loader.is_elf() && !loader.has_name("GLIBC_2.35")) return &kOtherLibc;
    const std::optional<u64> first = elf_.dynamic(DT_NEEDED);
    return first && names_address_sanitizer(elf_.name_at(names() + *first).data()) ? &kSanitized
                                                                                   : nullptr;
  }

  // Then nothing calls its main through glibc.
  bool has_own_start() const { return is_elf() && !has_name("__libc_start_main"); }

 private:
  // To open a device or a pipe could block, or change something.
  void open(int directory, const char* path) {
    close();
    struct stat status {};
    system_call(SYS_newfstatat, directory, address_of(path), address_of(&status), 0);
    mode_ = S_ISREG(status.st_mode) ? status.st_mode : 0;
    fd_ = mode_ != 0 ? system_call(SYS_openat, directory, address_of(path), O_RDONLY | O_CLOEXEC)
                     : -1;
  }

  void close() const {
    if (fd_ >= 0) system_call(SYS_close, fd_);
  }

  bool is_elf() const { return elf_.is_elf(); }

  // Where the file has its dynamic names: those of symbols, versions and libraries.
  u64 names() const { return elf_.offset_of(elf_.dynamic(DT_STRTAB).value_or(0)); }

  bool has_name(std::string_view name) const {
    constexpr u64 kMostBytes = 1 << 28;
    const u64 start = names();
    const u64 size = std::min(elf_.dynamic(DT_STRSZ).value_or(0), kMostBytes);
    using Piece = std::array<char, 1024>;
    for (u64 done = 0; done < size; done += sizeof(Piece) - name.size()) {
      const auto piece = elf_.read<Piece>(start + done);
      const std::string_view text(piece.data(), std::min(sizeof piece, size - done));
      if (text.find(name) != std::string_view::npos) return true;
    }
    return false;
  }

  i64 fd_ = -1;
  mode_t mode_ = 0;
  base::ElfFile elf_;
};

}  // namespace privbox::preload
