// SPDX-License-Identifier: MIT
// How the monitor acts for a domain: with that domain's keys, so that the CPU does the checking.
#pragma once

#include <algorithm>

#include "gates.hpp"

namespace privbox::monitor {

inline constexpr u64 kUnknownMask = ~u64{0};

constexpr u64 signal_bit(int number) { return u64{1} << (number - 1); }

// The kernel ends a process that has one of these blocked when it occurs.
inline constexpr u64 kTraps = signal_bit(SIGSEGV) | signal_bit(SIGBUS) | signal_bit(SIGILL) |
                              signal_bit(SIGFPE) | signal_bit(SIGTRAP) | signal_bit(SIGSYS);

inline void set_real_mask(Thread& thread, u64 mask) {
  if (thread.real_mask == mask && mask != kUnknownMask) return;
  thread.real_mask = mask;
  system_call(SYS_rt_sigprocmask, SIG_SETMASK, &mask, 0, sizeof mask);
}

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
inline constexpr u64 kStateSize = u64{16} << 20;

inline bool touches_monitor(u64 address, u64 size) {
  return touches_arena(address, size) ||
         touches(address, size, pointer_to<void>(anchor.arena + kArenaSize), kStateSize);
}

// Returns how many bytes it copied. `theirs` is whichever of the two ends the domain named.
inline u64 copy_as(Thread& thread, const Domain& domain, u64 to, u64 from, u64 size, u64 theirs) {
  if (size == 0) return 0;
  if (PRIVBOX_DOMAIN_PROTECTS(caller_rights)) {
    if (touches_monitor(theirs, size)) return 0;
    take_rights(thread, domain, both_bits(the().key) | both_bits(the().argument_key));
  } else {
    thread.view->rights = 0;
  }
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

// A system call on its way through the filters and the rules.
struct Call : CallPacket {
  Thread& thread;
  Frame& frame;  // the caller's
  u64 floor;     // where its frozen arguments start

  Domain& domain() const { return *frame.domain; }
  u64& operator[](int index) { return arguments[index]; }
  int integer(int index) const { return static_cast<int>(arguments[index]); }
  u64 frozen_start() const { return thread.slot() + kSlotFrozen + floor; }
  u64 frozen_end() const { return thread.slot() + kSlotFrozen + thread.frozen; }

  bool is_frozen(u64 address, u64 size = 1) const {
    return address >= frozen_start() && address < frozen_end() && size <= frozen_end() - address;
  }

  // Zeroed room that the kernel can read and no domain can change, or null.
  char* make_room(u64 size) {
    if (size > kFrozenSize - thread.frozen) return nullptr;
    char* room = pointer_to<char>(frozen_end());
    thread.frozen += round_up(size, 8);
    return room;
  }

  // Returns the address of the copy, or -errno.
  i64 stage(const void* data, u64 size) {
    char* room = make_room(size);
    if (room == nullptr) return -E2BIG;
    std::memcpy(room, data, size);
    return static_cast<i64>(address_of(room));
  }

  // Both return the address of a copy of what the caller can read at `address`, or -errno.
  i64 freeze(u64 address, u64 size) {
    if (is_frozen(address, size)) return static_cast<i64>(address);
    char* room = make_room(size);
    if (room == nullptr) return -E2BIG;
    return copy_in(thread, domain(), room, address, size) ? static_cast<i64>(address_of(room))
                                                          : -EFAULT;
  }

  i64 freeze_text(u64 address, u64 limit = kMaxPath) {
    if (is_frozen(address)) {
      const u64 size = std::min(limit, frozen_end() - address);
      const bool ends = std::memchr(pointer_to<char>(address), 0, size) != nullptr;
      return ends ? static_cast<i64>(address) : -ENAMETOOLONG;
    }
    const u64 before = thread.frozen;
    const u64 capacity = std::min(limit, kFrozenSize - before);
    char* room = make_room(capacity);
    const i64 length = copy_text_in(thread, domain(), room, address, capacity);
    if (length < 0) return length;
    thread.frozen = before + round_up(length + 1, 8);
    return static_cast<i64>(address_of(room));
  }

  bool read(u64 address, void* to, u64 size) {
    if (!is_frozen(address, size)) return copy_in(thread, domain(), to, address, size);
    std::memmove(to, pointer_to<void>(address), size);
    return true;
  }

  template <class T>
  bool read(u64 address, T& value) {
    return read(address, &value, sizeof value);
  }

  template <class T>
  bool write(u64 address, const T& value) {
    return copy_out(thread, domain(), address, &value, sizeof value);
  }

  void thaw() {
    if (thread.frozen == floor) return;
    std::memset(pointer_to<char>(frozen_start()), 0, thread.frozen - floor);
    thread.frozen = floor;
  }

  enum class Copies { readable, writable };

  // Makes the call with the caller's keys.
  i64 impersonate(Copies copies = Copies::readable) {
    u32 cleared = the().untrusted_mark();
    if (thread.frozen != floor) {
      for (const u64 argument : arguments) {
        if (argument - anchor.arena >= kArenaSize) continue;
        if (!is_frozen(argument)) return -EFAULT;
        cleared |= copies == Copies::writable ? both_bits(the().argument_key)
                                              : no_access(the().argument_key);
      }
    }
    take_rights(thread, domain(), cleared);
    return borrow_call(&thread, this);
  }
};

// The monitor's loop, in loop.hpp. Runs `entry(packet, object)` in a domain or in the host, on this
// thread. `frame` comes with its domain, and says afterwards how it ended.
inline void run_in(Thread& thread, Frame& frame, u64 entry, void* packet, u64 size, u64 object = 0);
inline void serve(Thread& thread, Frame& frame);

// For the host's own requests, which run on its stack.
class Raised {
 public:
  Raised() {
    const u64 all = ~u64{0};
    system_call(SYS_rt_sigprocmask, SIG_SETMASK, &all, &mask_, sizeof all);
    set_rights(0);
  }
  Raised(const Raised&) = delete;
  ~Raised() {
    set_rights(anchor.host_rights);
    system_call(SYS_rt_sigprocmask, SIG_SETMASK, &mask_, 0, sizeof mask_);
  }

 private:
  u64 mask_ = 0;
};

}  // namespace privbox::monitor
