// SPDX-License-Identifier: MIT
// The runtime's stacks, one for each thread. A stack with a guard page is two mappings, as many as
// the thread has already, and a process may have only 65,530. So most threads of a process that has
// thousands get theirs from slabs, with a guard only where the kernel has one that is no mapping.
#pragma once

#include <unistd.h>

#include <boost/context/protected_fixedsize_stack.hpp>
#include <csignal>

#include "../../common/vector.hpp"

namespace privbox::jit {

struct RuntimeStack {
  boost::context::stack_context pages;  // with the guard
  bool is_in_slab = false;
};

// Needs the runtime's lock.
class RuntimeStacks {
 public:
  RuntimeStack take() {
    if (mapped_apart_ < kMostMappedApart) {
      const RuntimeStack stack{boost::context::protected_fixedsize_stack(size_ - kPage).allocate()};
      ++mapped_apart_;
      return stack;
    }
    RuntimeStack stack{{}, true};
    stack.pages.size = size_;
    stack.pages.sp = pointer_to<void>(spare_ != 0 ? take_spare() : cut_from_slab());
    return stack;
  }

  // In the child of a fork it may be one that the parent took.
  void give(RuntimeStack stack) {
    if (!stack.is_in_slab) {
      mapped_apart_ = std::max(mapped_apart_, 1U) - 1;
      return boost::context::protected_fixedsize_stack(stack.pages.size).deallocate(stack.pages);
    }
    const u64 top = address_of(stack.pages.sp);
    system_call(SYS_madvise, top - size_, size_, MADV_DONTNEED);
    link_of(top) = std::exchange(spare_, top);
  }

  // In the child. Another thread of the parent may have been changing these.
  void note_fork() { mapped_apart_ = spare_ = uncut_ = slab_end_ = 0; }

 private:
  static constexpr u32 kMostMappedApart = 1024;
  static constexpr u64 kStacksInSlab = 256;

  // Holds a frame for each signal, should all come at once, or a handler that has no stub.
  static u64 usable_size() {
    constexpr u64 kHandling = 1536;
    const u64 frames = NSIG * (sysconf(_SC_MINSIGSTKSZ) + kHandling);
    return std::max(64 * kPage, round_up(frames, kPage) + 4 * kPage);
  }

  static u64& link_of(u64 top) { return *pointer_to<u64>(top - kPage); }

  u64 take_spare() { return std::exchange(spare_, std::exchange(link_of(spare_), 0)); }

  u64 cut_from_slab() {
    constexpr int kInstallGuard = 102;  // MADV_GUARD_INSTALL, since Linux 6.13
    if (uncut_ == slab_end_) {
      const u64 slab = OwnPages::map(kStacksInSlab * size_);
      if (slab == 0) run_out_of_memory();
      system_call(SYS_madvise, slab, kStacksInSlab * size_, MADV_NOHUGEPAGE);
      protect_pages(slab, kPage, PROT_NONE);
      uncut_ = slab;
      slab_end_ = slab + kStacksInSlab * size_;
    }
    system_call(SYS_madvise, uncut_, kPage, kInstallGuard);
    return uncut_ += size_;
  }

  u64 size_ = usable_size() + kPage;
  u32 mapped_apart_ = 0;
  u64 spare_ = 0;  // the top of the first in a list
  u64 uncut_ = 0;
  u64 slab_end_ = 0;
};

}  // namespace privbox::jit
