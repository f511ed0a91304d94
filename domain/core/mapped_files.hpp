// SPDX-License-Identifier: MIT
// The files that the host has mapped. To write one is to write the host's code or its constants.
#pragma once

#include <algorithm>

#include "keys.hpp"

namespace privbox::monitor {

struct FileId {
  u64 device;
  u64 inode;

  bool operator==(const FileId&) const = default;
};

// Zeros are an empty one.
class MappedFiles {
 public:
  bool has(FileId file) const {
    const FileId* end = files_ + count_;
    return std::find(files_, end, file) != end;
  }

  // Needs the lock. False if there is no room.
  bool add(FileId file) {
    if (has(file)) return true;
    if (count_ == kMost) return false;
    files_[count_] = file;
    ++count_;
    return true;
  }

 private:
  static constexpr u32 kMost = 4096;

  std::atomic<u32> count_;
  FileId files_[kMost];
};

}  // namespace privbox::monitor
