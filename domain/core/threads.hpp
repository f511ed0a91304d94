// SPDX-License-Identifier: MIT
// The threads' slots in the arena.
#pragma once

#include <new>

#include "thread.hpp"

namespace privbox::monitor {

class Threads {
 public:
  u32 count() const { return count_; }

  template <class Visit>
  void for_each(Visit visit) const {
    for (u32 index = 0; index < count_; ++index) {
      if (at(index).tid != 0) visit(at(index));
    }
  }

  // Needs the lock. Null if there is none left.
  Thread* claim_slot() {
    u32 index = 0;
    while (index < count_ && at(index).tid != 0) ++index;
    if (index == kMaxThreads) return nullptr;
    const u64 slot = anchor.arena + index * kSlotSize;
    const bool fresh = index == count_;
    if (fresh && !(tag(slot, kSlotHead, kReadWrite, anchor.keys.monitor) &&
                   tag(slot + kSlotStack, kSlotSignalStack + kSignalStackSize - kSlotStack,
                       kReadWrite, anchor.keys.monitor) &&
                   tag(slot + kSlotFrozen, kFrozenSize, kReadWrite, anchor.keys.arguments))) {
      return nullptr;
    }
    if (!fresh) std::memset(pointer_to<void>(slot + kSlotFrozen), 0, at(index).frozen);
    auto* thread = new (pointer_to<void>(slot)) Thread{};
    thread->index = index;
    thread->serial = ++serial_;
    thread->tid = -1;
    thread->real_mask = kUnknownMask;
    thread->view = &anchor.views[index];
    thread->view->rights = anchor.host_rights;
    thread->view->selector = kAllowCalls;
    thread->frame = &thread->base;
    thread->context = &thread->base.context;
    pointer_to<u64>(slot + kSlotFs)[0] = pointer_to<u64>(slot + kSlotFs)[2] = slot + kSlotFs;
    if (fresh) ++count_;
    return thread;
  }

 private:
  static Thread& at(u32 index) { return *pointer_to<Thread>(anchor.arena + index * kSlotSize); }

  std::atomic<u32> count_ = 0;  // of the slots that were ever used
  u64 serial_ = 0;
};

}  // namespace privbox::monitor
