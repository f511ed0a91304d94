// SPDX-License-Identifier: MIT
// What exec would say of a file, found out while the caller can still be told. The launcher reads
// the files again, so nothing rests on this but the error.
#pragma once

#include "../inside/elf.hpp"
#include "confined_files.hpp"

namespace privbox::monitor {

inline constexpr int kMaxScripts = 5;  // in a chain of interpreters

// The start of a file, as much as Linux looks at.
class FileStart {
 public:
  explicit FileStart(int file) { sys(SYS_pread64, file, bytes_, kSize, 0); }

  Elf64_Ehdr header() const { return peek<Elf64_Ehdr>(address_of(bytes_)); }

  // Splits a #! line in place. False if there is none, or it names no whole interpreter.
  bool read_script_line(const char*& interpreter, const char*& argument) {
    if (std::memcmp(bytes_, "#!", 2) != 0) return false;
    char* name = bytes_ + 2 + std::strspn(bytes_ + 2, " \t");
    char* name_end = name + std::strcspn(name, " \t\n");
    if (name == name_end || name_end == bytes_ + kSize) return false;
    char* end = std::min(name + std::strcspn(name, "\n"), bytes_ + kSize - 1);
    while (end[-1] == ' ' || end[-1] == '\t') --end;
    *end = '\0';
    interpreter = name;
    argument = name_end + std::strspn(name_end, " \t");
    *name_end = '\0';
    return true;
  }

 private:
  static constexpr u64 kSize = 256;

  char bytes_[kSize + 1] = {};
};

// Returns a descriptor, or -errno.
inline i64 open_to_run(const char* path) {
  struct stat status {};
  if (const i64 error = sys(SYS_stat, path, &status)) return error;
  if (!S_ISREG(status.st_mode)) return -EACCES;
  if (const i64 error = sys(SYS_faccessat2, AT_FDCWD, path, X_OK, AT_EACCESS)) return error;
  const i64 file = sys(SYS_open, path, O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY);
  if (file == -EACCES) report_if_denied(AT_FDCWD, path, false, false);
  return file;
}

inline i64 check_elf(int file, const Elf64_Ehdr& header) {
  if (!inside::is_runnable(header)) return -ENOEXEC;
  Elf64_Phdr segments[inside::kMaxHeaders];
  const i64 size = header.e_phnum * static_cast<i64>(sizeof(Elf64_Phdr));
  if (size == 0 || sys(SYS_pread64, file, segments, size, header.e_phoff) != size) return -ENOEXEC;
  for (const Elf64_Phdr& segment : std::span(segments, header.e_phnum)) {
    if (segment.p_type != PT_INTERP) continue;
    char path[sizeof inside::Elf::interpreter] = {};
    if (segment.p_filesz >= sizeof path) return -ENOEXEC;
    sys(SYS_pread64, file, path, segment.p_filesz, segment.p_offset);
    const Temporary loader(open_to_run(path));
    if (loader.get() < 0) return loader.get();
    return inside::is_runnable(FileStart(loader.get()).header()) ? 0 : -ELIBBAD;
  }
  return 0;
}

// Returns 0, or -errno.
inline i64 check_runnable(const char* path, int scripts = 0) {
  Temporary file(open_to_run(path));
  if (file.get() < 0) return file.get();
  if (scripts > kMaxScripts) return -ELOOP;
  FileStart start(file.get());
  const char* argument = nullptr;
  if (!start.read_script_line(path, argument)) return check_elf(file.get(), start.header());
  file.reset(-EBADF);
  return check_runnable(path, scripts + 1);
}

}  // namespace privbox::monitor
