// SPDX-License-Identifier: MIT
// How memory becomes executable: as a private copy that was scanned where no domain could touch it,
// so that no file and no second mapping can change it. Only a file that no domain can write is
// scanned in place. Needs the lock.
#pragma once

#include <sys/stat.h>

#include "../gates.hpp"
#include "rewrite.hpp"
#include "sections.hpp"

namespace privbox::monitor {

// `seam` has two bytes from each side of the address.
inline bool is_unsafe_seam(const u8* seam, u64 address) {
  return find_unsafe(seam, 4) != 4 && !is_in_gate_code(address);
}

class NewCode {
 public:
  // The copy is executable for a moment before it moves, so it lies between two guards.
  NewCode(Regions& regions, u64 address, u64 size, int key)
      : address_(address), size_(size), key_(key), stubs_(regions, key) {
    constexpr u64 kLargest = u64{1} << 30;
    guard_ = size <= kLargest ? reserve(size + 2 * kPage) : 0;
    if (guard_ == 0 || !tag(guard_ + kPage, size, kReadWrite, 0)) return;
    copy_ = guard_ + kPage;
    system_call(SYS_madvise, copy_, size, MADV_POPULATE_WRITE);
  }
  NewCode(const NewCode&) = delete;
  ~NewCode() {
    if (guard_ == 0) return;
    system_call(SYS_munmap, guard_, installed_ ? kPage : size_ + 2 * kPage);
    if (installed_) system_call(SYS_munmap, copy_ + size_, kPage);
  }

  u8* bytes() const { return pointer_to<u8>(copy_); }
  Stubs& stubs() { return stubs_; }
  // Where the last install() found something that it could not remove.
  u64 refused_at() const { return refused_at_; }

  // These three return 0, or -errno.
  i64 read_file(int descriptor, u64 offset) {
    if (copy_ == 0) return -ENOMEM;
    file_ = descriptor;
    offset_ = offset;
    for (u64 done = 0; descriptor >= 0 && done < size_;) {
      const i64 count =
          system_call(SYS_pread64, descriptor, copy_ + done, size_ - done, offset + done);
      if (count == 0) break;
      if (count < 0 && count != -EINTR) return count;
      done += std::max<i64>(count, 0);
    }
    return 0;
  }

  i64 read_in_place() { return copy_ != 0 && read_memory(bytes(), address_, size_) ? 0 : -ENOMEM; }

  // It is a part of `whole`, which is in place and has this file from `offset` on.
  void lies_in(Range whole, int descriptor, u64 offset) {
    whole_ = whole;
    file_ = descriptor;
    offset_ = offset + (address_ - whole.start);
  }

  // For code whose maker may read it back.
  void forbid_rewrites() { may_rewrite_ = false; }

  // Puts it in place of what is at the address. Other threads see the old code or the new.
  i64 install() {
    if (!clean()) return -EACCES;
    if (!stubs_.seal() || !tag(copy_, size_, PROT_READ | PROT_EXEC, key_)) return -ENOMEM;
    const i64 moved =
        system_call(SYS_mremap, copy_, size_, size_, MREMAP_MAYMOVE | MREMAP_FIXED, address_);
    if (moved < 0) give_up("the kernel failed to replace a mapping");
    installed_ = true;
    return 0;
  }

 private:
  // A page of the host may hold the gates, and they stay as they are.
  u64 next_unsafe(u64 at) const {
    at = find_unsafe(bytes(), size_, at);
    while (at < size_ && is_in_gate_code(address_ + at)) {
      at = find_unsafe(bytes(), size_, at + 1);
    }
    return at;
  }

  bool remove(Rewriter& rewriter, u64 at) const {
    const Code own = whole_.empty() ? Code{{address_, address_ + size_}, bytes()}
                                    : Code{whole_, pointer_to<u8>(whole_.start)};
    if (file_ >= 0) return rewriter.remove(at, own, Functions(file_, offset_ + at, address_ + at));
    const HostSegment segment(address_ + at);
    return rewriter.remove(at, (segment.flags & PF_X) != 0 ? segment.code() : own,
                           Functions(segment));
  }

  bool clean() {
    Rewriter rewriter(bytes(), size_, address_, stubs_);
    u64 rewrites = 0;
    // A rewrite touches nothing more than one instruction before the sequence.
    for (u64 at = next_unsafe(0); at < size_; at = next_unsafe(at - std::min<u64>(at, 32))) {
      refused_at_ = address_ + at;
      if (!may_rewrite_ || ++rewrites > size_ / kUnsafeSize || !remove(rewriter, at)) return false;
    }
    if (rewrites != 0 && next_unsafe(0) != size_) return false;
    u8 seam[4];
    std::memcpy(seam + 2, bytes(), 2);
    refused_at_ = address_;
    if (read_memory(seam, address_ - 2, 2) && is_unsafe_seam(seam, address_)) return false;
    std::memcpy(seam, bytes() + size_ - 2, 2);
    refused_at_ = address_ + size_;
    return !read_memory(seam + 2, refused_at_, 2) || !is_unsafe_seam(seam, refused_at_);
  }

  u64 address_;
  u64 size_;
  int key_;
  int file_ = -1;
  u64 offset_ = 0;
  Range whole_;
  bool may_rewrite_ = true;
  u64 guard_ = 0;
  u64 copy_ = 0;
  bool installed_ = false;
  u64 refused_at_ = 0;
  Stubs stubs_;
};

// Changes a few bytes of the host's code, which `edit(copy, stubs)` gets.
template <class Edit>
bool patch(Regions& regions, u64 address, u64 size, int key, Edit edit) {
  NewCode pages(regions, page_of(address), round_up(address + size, kPage) - page_of(address), key);
  return pages.read_in_place() == 0 && edit(pages.bytes() + address % kPage, pages.stubs()) &&
         pages.install() == 0;
}

inline constexpr u8 kCallOpcode = 0xe8;
inline constexpr u8 kJumpOpcode = 0xe9;

// Puts a branch to what `write(stub)` makes over the host's instructions in `room`.
template <class Write>
bool divert(Regions& regions, Range room, int key, Write write, u8 opcode = kJumpOpcode) {
  return patch(regions, room.start, room.size(), key, [&](u8* copy, Stubs& stubs) {
    const u64 stub = stubs.add(room.start, write);
    std::memset(copy, 0x90, room.size());
    copy[0] = opcode;
    store32(copy + 1, stub - (room.start + kJumpSize));
    return stub != 0;
  });
}

inline constexpr int kInPlace = -2;  // for a descriptor, where -1 gives zeros

// How an attempt to make code has ended.
struct Loaded {
  i64 error = 0;       // or -errno
  u64 refused_at = 0;  // the address of what could change keys
};

// As mmap does with PROT_EXEC, over memory that the caller has reserved.
inline Loaded load_code(Regions& regions, Range range, int key, int descriptor, u64 offset = 0) {
  NewCode code(regions, range.start, range.size(), key);
  const i64 read =
      descriptor == kInPlace ? code.read_in_place() : code.read_file(descriptor, offset);
  if (read != 0) return {read};
  const i64 error = code.install();
  return {error, error == -EACCES ? code.refused_at() : 0};
}

// The pages that a rewrite of the sequence at `address` may need.
inline Range pages_around(u64 address, Range within) {
  constexpr u64 kMargin = 1024;
  return {std::max(within.start, page_of(address - std::min(address, kMargin))),
          std::min(within.end, round_up(address + kMargin, kPage))};
}

// For readable pages that no domain can change: replaces only those that have a sequence.
// `describe(code)` may tell each NewCode more.
template <class Describe>
Loaded clean_in_place(Regions& regions, Range range, int key, Describe describe) {
  const u8* code = pointer_to<u8>(range.start);
  const u64 size = range.size();
  for (u64 at = find_unsafe(code, size); at < size; at = find_unsafe(code, size, at + 1)) {
    if (is_in_gate_code(range.start + at)) continue;
    const Range part = pages_around(range.start + at, range);
    NewCode pages(regions, part.start, part.size(), key);
    describe(pages);
    if (const i64 error = pages.read_in_place()) return {error};
    if (const i64 error = pages.install())
      return {error, error == -EACCES ? pages.refused_at() : 0};
  }
  return {};
}

// Makes code of a read-only mapping of a file that no domain can change. Outside `unknown`, an
// earlier scan of the file found nothing.
inline Loaded adopt_code(Regions& regions, Range range, Range unknown, int key, int descriptor,
                         u64 offset) {
  // This fails where a read would raise SIGBUS.
  if (system_call(SYS_madvise, unknown.start, unknown.size(), MADV_POPULATE_READ) != 0)
    return load_code(regions, range, key, descriptor, offset);
  const Loaded cleaned = clean_in_place(
      regions, unknown, key, [&](NewCode& pages) { pages.lies_in(range, descriptor, offset); });
  if (cleaned.error != 0) return cleaned;
  for (const u64 border : {range.start, range.end}) {
    u8 seam[4];
    if (read_memory(seam, border - 2, sizeof seam) && is_unsafe_seam(seam, border))
      return {-EACCES, border};
  }
  return {tag(range.start, range.size(), PROT_READ | PROT_EXEC, key) ? 0 : -ENOMEM};
}

}  // namespace privbox::monitor
