// SPDX-License-Identifier: MIT
// How the monitor acts for a domain: with that domain's keys, so that the CPU does the checking.
#pragma once

#include <algorithm>

#include "gates.hpp"
#include "thread.hpp"

namespace privbox::monitor {

// A key is reused only when no View has it, so publish first and then look again.
inline void take_rights(Thread& thread, const Domain& domain, u32 cleared = 0, u32 set = 0) {
  for (;;) {
    const u32 rights = (domain.rights & ~cleared) | set;
    if (thread.view->rights.load(std::memory_order_relaxed) == rights) return;
    thread.view->rights = rights;
  }
}

inline bool touches_arena(u64 address, u64 size) {
  return address >= kUserEnd || size >= kUserEnd ||
         (address < anchor.arena + kArenaSize && address + size > anchor.arena);
}

inline bool touches(u64 address, u64 size, const void* object, u64 object_size) {
  return address < address_of(object) + object_size && address + size > address_of(object);
}

// The monitor's key is on the arena, and on the one mapping that follows it.
inline bool touches_monitor(u64 address, u64 size) {
  return touches_arena(address, size) ||
         touches(address, size, pointer_to<void>(anchor.arena + kArenaSize), kStateSize);
}

// Returns how many bytes it copied. `theirs` is whichever of the two ends the domain named.
inline u64 copy_as(Thread& thread, const Domain& domain, u64 to, u64 from, u64 size, u64 theirs) {
  if (size == 0) return 0;
  if (touches_monitor(theirs, size)) return 0;
  take_rights(thread, domain, both_bits(anchor.keys.monitor) | both_bits(anchor.keys.arguments));
  return size - borrow_copy(&thread, to, from, size);
}

inline bool copy_in(Thread& thread, const Domain& domain, void* to, u64 from, u64 size) {
  return copy_as(thread, domain, address_of(to), from, size, from) == size;
}

inline bool copy_out(Thread& thread, const Domain& domain, u64 to, const void* from, u64 size) {
  return copy_as(thread, domain, to, address_of(from), size, to) == size;
}

inline bool copy_between(Thread& thread, const Domain& writer, u64 to, const Domain& reader,
                         u64 from, u64 size) {
  char piece[kPage];
  for (u64 done = 0; done < size; done += sizeof piece) {
    const u64 part = std::min(sizeof piece, size - done);
    if (!copy_in(thread, reader, piece, from + done, part) ||
        !copy_out(thread, writer, to + done, piece, part)) {
      return false;
    }
  }
  return true;
}

// Returns the length, or -errno.
inline i64 copy_text_in(Thread& thread, const Domain& domain, char* to, u64 from, u64 capacity) {
  for (u64 done = 0; done < capacity;) {
    const u64 piece = std::min({capacity - done, kPage - (from + done) % kPage, done + 128});
    if (!copy_in(thread, domain, to + done, from + done, piece)) return -EFAULT;
    if (const auto* end = static_cast<char*>(std::memchr(to + done, 0, piece))) {
      // What lay behind the text is nobody else's business.
      const u64 length = end - to;
      std::memset(to + length, 0, done + piece - length);
      return static_cast<i64>(length);
    }
    done += piece;
  }
  return -ENAMETOOLONG;
}

// For the host's own requests, which run on its stack.
class Raised {
 public:
  Raised() { set_rights(0); }
  Raised(const Raised&) = delete;
  ~Raised() { set_rights(anchor.host_rights); }

 private:
  SignalsBlocked blocked_;
};

}  // namespace privbox::monitor
