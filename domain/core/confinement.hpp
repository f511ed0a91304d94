// SPDX-License-Identifier: MIT
// What the monitor keeps for `privbox confine`. In any other process it is empty.
#pragma once

#include <sys/stat.h>

#include <span>

#include "../../base/objects.hpp"
#include "mapped_files.hpp"
#include "thread.hpp"

namespace privbox::monitor {

struct FileVersion {
  FileId file;
  u64 changed;  // in nanoseconds

  static FileVersion of(const struct stat& status) {
    return {{status.st_dev, status.st_ino},
            word(status.st_ctim.tv_sec) * 1000000000 + word(status.st_ctim.tv_nsec)};
  }

  bool operator==(const FileVersion&) const = default;
};

// What the first launcher found in its own glibc, as offsets of pages in the file. Zeros if nothing
// is known.
struct ScannedFile {
  FileVersion version;
  Range code;
  Range unsafe;  // the rest of the code has no sequence

  // What is left to scan of `mapped`, which has the file from `offset` on.
  Range unknown_in(Range mapped, u64 offset) const {
    if (offset != code.start || mapped.size() != code.size()) return mapped;
    return {mapped.start + (unsafe.start - offset), mapped.start + (unsafe.end - offset)};
  }
};

struct Policy {
  static constexpr u64 kLogSlots = 4096;

  // Real paths, each after a `w` or an `r`.
  std::span<const char* const> roots;
  // The arguments with which the launcher enters the monitor again, before the program's.
  std::span<const char* const> launcher;
  const char* program;
  std::array<FileId, 3> streams;  // what the program was started with
  u64 clock_size;
  ScannedFile libc;
  // When the first launcher started, in nanoseconds, if it had none of root's powers. Else 0.
  u64 unprivileged_since;
  // Hashes of what has been logged, shared by every process. To spoil them spoils only the log.
  // Null with --quiet.
  std::atomic<u64>* logged;
};

// While the monitor relies on a descriptor, no thread of the program closes or replaces it. Zeros
// are an empty one.
class Holds {
 public:
  void hold(const Thread& thread, int descriptor) {
    const Locked locked(lock_);
    while (closing_ != 0) system_call(SYS_sched_yield);
    held_[thread.index] = descriptor < 0 ? 0 : static_cast<u32>(descriptor) + 1;
    used_ = std::max(used_, thread.index + 1);
    ++holding_;
  }

  void release(const Thread& thread) {
    held_[thread.index] = 0;
    --holding_;
  }

  template <class Close>
  i64 while_none_held(u32 first, u32 last, Close close) {
    const auto is_among = [=](u32 entry) { return entry > first && entry - 1 <= last; };
    for (;; system_call(SYS_sched_yield)) {
      const Locked locked(lock_);
      if (holding_ != 0 && std::any_of(held_, held_ + used_, is_among)) continue;
      ++closing_;
      break;
    }
    const i64 result = close();
    --closing_;
    return result;
  }

 private:
  Lock lock_;
  std::atomic<u32> closing_;
  std::atomic<u32> holding_;
  u32 used_;
  std::atomic<u32> held_[kMaxThreads];  // by thread: the descriptor plus one
};

struct Confinement {
  const Policy policy;
  Holds& holds;
  int log_descriptor;  // of the policy's log, kept for the next exec
};

}  // namespace privbox::monitor
