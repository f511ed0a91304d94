// SPDX-License-Identifier: MIT
// What exec would say of a file, found out while the caller can still be told. The launcher reads
// the files again, so nothing rests on this but the error.
#pragma once

#include "../../../base/elf_file.hpp"
#include "../../../base/file_start.hpp"
#include "../../inside/elf.hpp"
#include "files.hpp"

namespace privbox::monitor {

inline constexpr int kMaxScripts = 5;  // in a chain of interpreters

// Returns a descriptor, or -errno.
inline i64 open_to_run(const char* path) {
  struct stat status {};
  if (const i64 error = system_call(SYS_stat, path, &status)) return error;
  if (!S_ISREG(status.st_mode)) return -EACCES;
  if (const i64 error = system_call(SYS_faccessat2, AT_FDCWD, path, X_OK, AT_EACCESS)) return error;
  const i64 file = system_call(SYS_open, path, O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY);
  if (file == -EACCES) report_if_denied(AT_FDCWD, path, false, false);
  return file;
}

inline i64 check_elf(int file, const Elf64_Ehdr& header) {
  if (!inside::is_runnable(header)) return -ENOEXEC;
  Elf64_Phdr segments[inside::kMaxHeaders];
  const i64 size = header.e_phnum * static_cast<i64>(sizeof(Elf64_Phdr));
  if (size == 0 || system_call(SYS_pread64, file, segments, size, header.e_phoff) != size)
    return -ENOEXEC;
  for (const Elf64_Phdr& segment : std::span(segments, header.e_phnum)) {
    if (segment.p_type != PT_INTERP) continue;
    char path[sizeof inside::Elf::interpreter] = {};
    if (segment.p_filesz >= sizeof path) return -ENOEXEC;
    system_call(SYS_pread64, file, path, segment.p_filesz, segment.p_offset);
    const Temporary loader(open_to_run(path));
    if (loader.get() < 0) return loader.get();
    return inside::is_runnable(ElfFile(loader.get()).header()) ? 0 : -ELIBBAD;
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
  if (!start.read_script_line(path, argument))
    return check_elf(file.get(), ElfFile(file.get()).header());
  file.reset(-EBADF);
  return check_runnable(path, scripts + 1);
}

}  // namespace privbox::monitor
