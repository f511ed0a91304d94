// SPDX-License-Identifier: MIT
// What exec would say of a file, found out while the caller can still be told. The launcher reads
// the files again, so nothing rests on this but the error.
#pragma once

#include "../../../base/file_start.hpp"
#include "../../protocol/program_file.hpp"
#include "files.hpp"

namespace privbox::monitor {

inline constexpr int kMaxScripts = 5;  // in a chain of interpreters

// Returns a descriptor, or -errno.
inline i64 open_to_run(Confinement& confinement, const char* path) {
  struct stat status {};
  if (const i64 error = system_call(SYS_stat, path, &status)) return error;
  if (!S_ISREG(status.st_mode)) return -EACCES;
  if (const i64 error = system_call(SYS_faccessat2, AT_FDCWD, path, X_OK, AT_EACCESS)) return error;
  const i64 file = system_call(SYS_open, path, O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY);
  if (file == -EACCES) report_if_denied(confinement, AT_FDCWD, path, false, false);
  return file;
}

inline i64 check_elf(Confinement& confinement, int file) {
  const ElfFile elf(file);
  if (!is_runnable(file, elf)) return -ENOEXEC;
  const auto segment = elf.segment_of_type(PT_INTERP);
  if (!segment) return 0;
  ElfFile::Name path;
  if (!read_interpreter(elf, *segment, path)) return -ENOEXEC;
  const Temporary loader(confinement.holds, open_to_run(confinement, path.data()));
  if (loader.get() < 0) return loader.get();
  return is_runnable(loader.get(), ElfFile(loader.get())) ? 0 : -ELIBBAD;
}

// Returns 0, or -errno.
inline i64 check_runnable(Confinement& confinement, const char* path, int scripts = 0) {
  Temporary file(confinement.holds, open_to_run(confinement, path));
  if (file.get() < 0) return file.get();
  if (scripts > kMaxScripts) return -ELOOP;
  FileStart start(file.get());
  const char* argument = nullptr;
  if (!start.read_script_line(path, argument)) return check_elf(confinement, file.get());
  file.reset(-EBADF);
  return check_runnable(confinement, path, scripts + 1);
}

}  // namespace privbox::monitor
