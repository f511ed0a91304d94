// SPDX-License-Identifier: MIT
// What each thread that enters a box needs: the runtime's stack, and a place in the counts.
#pragma once

#include <boost/intrusive/list.hpp>

#include "../../common/address_map.hpp"
#include "../../common/context.hpp"
#include "../../common/verifier.hpp"
#include "../../discover/code_source.hpp"
#include "../auto/ledger.hpp"
#include "stacks.hpp"

namespace privbox::jit {

struct Counts {
  u64 gate_calls = 0;
  u64 side_exits = 0;

  void add(const Context& thread) {
    gate_calls += __atomic_load_n(&thread.gate_calls, __ATOMIC_RELAXED);
    side_exits += __atomic_load_n(&thread.side_exits, __ATOMIC_RELAXED);
  }
};

// Lies in the last page of the thread's runtime stack, above the room for xsave.
struct Thread
    : boost::intrusive::list_base_hook<boost::intrusive::link_mode<boost::intrusive::normal_link>> {
  static constexpr u64 kOffsetInPage = 0xb00;

  Context* owner = &context;
  RuntimeStack stack;
  Ledger ledger;

  // Null before the calling thread's first entry.
  static Thread* current() {
    return context.floor == 0 ? nullptr : pointer_to<Thread>(context.floor + 8 + kOffsetInPage);
  }

  static Thread& create(RuntimeStacks& stacks) {
    const RuntimeStack stack = stacks.take();
    context.base = address_of(&context) + kContextBias;
    context.floor = address_of(stack.pages.sp) - 2 * kPage + PRIVBOX_STACK_FLOOR;
    Thread* thread = new (current()) Thread;
    thread->stack = stack;
    return *thread;
  }

  static void destroy_current(RuntimeStacks& stacks) {
    const RuntimeStack stack = current()->stack;
    context.floor = 0;
    context.generation = 0;
    stacks.give(stack);
  }

  static bool is_on_runtime_stack(u64 address) {
    return context.floor != 0 &&
           context.floor + 8 - address < current()->stack.pages.size - 2 * kPage;
  }
};

static_assert(Thread::kOffsetInPage + sizeof(Thread) <= kPage);

class Threads {
 public:
  void add(Thread& thread) {
    context.gate_calls = 0;
    context.side_exits = 0;
    context.recent_calls = 0;
    thread.ledger.clear();
    live_.push_back(thread);
  }

  // The thread is gone even if this runs out of memory.
  void remove(Thread& thread) {
    ended_.add(*thread.owner);
    live_.erase(live_.iterator_to(thread));
    add_accounts(thread, ended_accounts_);
  }

  void mark_stale() {
    for (const Thread& thread : live_) __atomic_store_n(&thread.owner->stale, 1, __ATOMIC_RELAXED);
  }

  Counts total() const {
    Counts counts = ended_;
    for (const Thread& thread : live_) counts.add(*thread.owner);
    return counts;
  }

  // By site. Another thread's may be changing meanwhile.
  AddressMap<Account> accounts() const {
    AddressMap<Account> sums = ended_accounts_;
    for (const Thread& thread : live_) add_accounts(thread, sums);
    return sums;
  }

 private:
  static void add_accounts(const Thread& thread, AddressMap<Account>& sums) {
    for (const Account& account : thread.ledger.accounts()) {
      Account& sum = sums[account.site];
      sum.saved += account.saved;
      sum.spent += account.spent;
      sum.rests += account.rests;
    }
  }

  AddressMap<Account> ended_accounts_;
  boost::intrusive::list<Thread> live_;
  Counts ended_;
};

}  // namespace privbox::jit
