// SPDX-License-Identifier: MIT
// Whether a program can take a preloaded library, from its file. This also runs in the child of a
// vfork, so it allocates nothing and leaves errno alone.
#pragma once

#include <elf.h>
#include <fcntl.h>
#include <sys/stat.h>

#include <optional>
#include <string_view>

#include "../../base/system.hpp"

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
inline std::array<char, 32> link_to(int fd) {
  std::array<char, 32> link;
  std::snprintf(link.data(), link.size(), "/proc/self/fd/%d", fd);
  return link;
}

// A file that is missing, unreadable or of no known kind has no obstacle: exec will judge it.
class ProgramFile {
 public:
  // Follows a script to its interpreter, as the kernel does.
  explicit ProgramFile(const char* path, int directory = AT_FDCWD) {
    constexpr int kMaxInterpreters = 4;
    open(directory, path);
    for (int depth = 0; depth < kMaxInterpreters; ++depth) {
      Text line = read_at<Text>(0);
      if (line[0] != '#' || line[1] != '!') break;
      line.back() = '\0';
      char* interpreter = &line[2] + std::strspn(&line[2], " \t");
      interpreter[std::strcspn(interpreter, " \t\n")] = '\0';
      open(AT_FDCWD, interpreter);
    }
    header_ = read_at<Elf64_Ehdr>(0);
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
    if (header_.e_ident[EI_CLASS] != ELFCLASS64) return &kNarrow;
    if (header_.e_machine != EM_X86_64) return &kOtherCpu;
    const auto interpreter = segment([](const Elf64_Phdr& it) { return it.p_type == PT_INTERP; });
    if (!interpreter) return &kStatic;
    const ProgramFile loader(text_at(interpreter->p_offset).data());
    if (loader.is_elf() && !loader.has_name("GLIBC_2.35")) return &kOtherLibc;
    const std::optional<u64> first = dynamic(DT_NEEDED);
    return first && names_address_sanitizer(text_at(names() + *first).data()) ? &kSanitized
                                                                              : nullptr;
  }

  // Then nothing calls its main through glibc.
  bool has_own_start() const { return is_elf() && !has_name("__libc_start_main"); }

 private:
  using Text = std::array<char, 256>;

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

  bool is_elf() const { return std::memcmp(header_.e_ident, ELFMAG, SELFMAG) == 0; }

  // What the file lacks is zero.
  template <class Record>
  Record read_at(u64 offset) const {
    Record record{};
    if (fd_ >= 0) system_call(SYS_pread64, fd_, address_of(&record), sizeof record, offset);
    return record;
  }

  Text text_at(u64 offset) const {
    Text text = read_at<Text>(offset);
    text.back() = '\0';
    return text;
  }

  // Records are read a few at a time, since this comes before each exec.
  template <class Record, class Matches>
  std::optional<Record> find(u64 offset, u64 count, Matches matches) const {
    std::array<Record, 512 / sizeof(Record)> some{};
    for (u64 index = 0; index < std::min<u64>(count, 0xffff); ++index) {
      if (index % some.size() == 0) some = read_at<decltype(some)>(offset + index * sizeof(Record));
      if (matches(some[index % some.size()])) return some[index % some.size()];
    }
    return std::nullopt;
  }

  template <class Matches>
  std::optional<Elf64_Phdr> segment(Matches matches) const {
    return find<Elf64_Phdr>(header_.e_phoff, header_.e_phnum, matches);
  }

  std::optional<u64> dynamic(i64 tag) const {
    const auto table = segment([](const Elf64_Phdr& it) { return it.p_type == PT_DYNAMIC; });
    if (!table) return std::nullopt;
    const auto entry = find<Elf64_Dyn>(table->p_offset, table->p_filesz / sizeof(Elf64_Dyn),
                                       [tag](const Elf64_Dyn& it) { return it.d_tag == tag; });
    return entry ? std::optional(entry->d_un.d_val) : std::nullopt;
  }

  // Where the file has its dynamic names: those of symbols, versions and libraries.
  u64 names() const {
    const u64 address = dynamic(DT_STRTAB).value_or(0);
    const auto holder = segment([address](const Elf64_Phdr& it) {
      return it.p_type == PT_LOAD && address - it.p_vaddr < it.p_filesz;
    });
    return holder ? holder->p_offset + address - holder->p_vaddr : 0;
  }

  bool has_name(std::string_view name) const {
    constexpr u64 kMostBytes = 1 << 28;
    const u64 start = names();
    const u64 size = std::min(dynamic(DT_STRSZ).value_or(0), kMostBytes);
    using Piece = std::array<char, 1024>;
    for (u64 done = 0; done < size; done += sizeof(Piece) - name.size()) {
      const auto piece = read_at<Piece>(start + done);
      const std::string_view text(piece.data(), std::min(sizeof piece, size - done));
      if (text.find(name) != std::string_view::npos) return true;
    }
    return false;
  }

  i64 fd_ = -1;
  mode_t mode_ = 0;
  Elf64_Ehdr header_{};
};

}  // namespace privbox::preload
