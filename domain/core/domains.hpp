// SPDX-License-Identifier: MIT
// Who holds each key, a domain or a piece of shared memory, and the rights that follow from that.
#pragma once

#include "regions.hpp"
#include "signals/kick.hpp"
#include "threads.hpp"

namespace privbox::monitor {

// A handle is a key, and a serial number that no later holder of the key has.
inline int key_of(u64 id) { return static_cast<int>(id % kKeys); }

class Domains {
 public:
  Domains(Domain (&table)[kKeys], Lock& lock, Threads& threads, Regions& regions)
      : table_(table), lock_(lock), threads_(threads), regions_(regions) {}

  Domain& at(int key) { return table_[key]; }
  Domain& host() { return table_[0]; }

  Domain* find_child(const Domain& parent, u64 id) {
    Domain& domain = table_[key_of(id)];
    return id != 0 && domain.id == id && domain.parent == &parent ? &domain : nullptr;
  }

  // Needs the lock. A thread that still runs with rights to a key keeps it from being reused.
  int take_key(Error& error) {
    u32 usable = spare_keys_ & ~regions_.lost_keys();
    threads_.for_each([&](const Thread& thread) {
      const u32 rights = thread.view->rights;
      for (int key = 1; key < kKeys && (rights & no_access(0)) != 0; ++key) {
        if ((rights & no_access(key)) == 0) usable &= ~(1U << key);
      }
    });
    const i64 key = usable != 0 ? __builtin_ctz(usable) : system_call(SYS_pkey_alloc, 0, 0);
    if (key < 0) {
      return static_cast<int>(
          fail(error, Cause::out_of_keys,
               "no protection key is left: a process has 12 for its domains and "
               "their shared memory. Destroy one of them first"));
    }
    spare_keys_ &= ~(1U << key);
    return static_cast<int>(key);
  }

  // Needs the lock. A domain that has its key and all its fields comes to life.
  void open(Domain& domain) {
    domain.id = make_id(domain.key);
    update_rights();
    domain.dead = false;
  }

  // Needs the lock.
  void release_key(int key) {
    shares_[key] = {};
    table_[key].id = 0;
    for (Domain& domain : table_) domain.granted &= ~both_bits(key);
    update_rights();
    regions_.unmap_all(key);
    spare_keys_ |= 1U << key;
  }

  // From now on nothing runs in it or below it. Returns their keys.
  u32 end_family(Domain& domain, u64 id) {
    const Locked locked(lock_);
    if (domain.id != id || domain.is_host()) return 0;
    const u32 family = domain.family;
    for (Domain& member : table_) {
      if (member.id != 0 && domain.rules(member.key)) member.dead = true;
    }
    threads_.for_each([family](const Thread& thread) {
      if ((thread.inside & family) != 0) kick(thread.tid);
    });
    return family;
  }

  // Returns the id.
  i64 make_shared(Domain& owner, u64 size, u64& address, Error& error) {
    if (size == 0 || size >= kUserEnd)
      return fail(error, Cause::invalid, "no memory has that size");
    const Locked locked(lock_);
    const int key = take_key(error);
    if (key < 0) return -1;
    address = regions_.map_fixed(key, round_up(size, kPage), kPage);
    if (address == 0) {
      release_key(key);
      return fail(error, Cause::out_of_memory, "there is no room for the shared memory");
    }
    shares_[key] = {make_id(key), &owner};
    update_rights();
    return static_cast<i64>(shares_[key].id);
  }

  i64 drop_shared(const Domain& owner, u64 id) {
    const Locked locked(lock_);
    if (!owns_shared(owner, id)) return -EINVAL;
    release_key(key_of(id));
    return 0;
  }

  i64 grant(const Domain& owner, u64 child_id, u64 id, Access access, Error& error) {
    const Locked locked(lock_);
    Domain* child = find_child(owner, child_id);
    if (child == nullptr || !owns_shared(owner, id)) {
      return fail(error, Cause::invalid, "only the maker of both a domain and memory can share it");
    }
    child->granted &= ~both_bits(key_of(id));
    if (access == Access::read) child->granted |= no_access(key_of(id));
    if (access == Access::write) child->granted |= both_bits(key_of(id));
    update_rights();
    return 0;
  }

 private:
  struct Share {
    u64 id;
    Domain* owner;
  };

  u64 make_id(int key) { return ++serial_ * kKeys + key; }

  // Needs the lock. A domain has the keys of its descendants, and what they own.
  void update_rights() {
    u32 families[kKeys] = {};
    for (int key = 1; key < kKeys; ++key) {
      const Domain* owner = shares_[key].owner;
      if (table_[key].id != 0) owner = &table_[key];
      for (; owner != nullptr; owner = owner->parent) families[owner->key] |= 1U << key;
    }
    for (int key = 1; key < kKeys; ++key) {
      Domain& domain = table_[key];
      if (domain.id == 0) continue;
      u32 cleared = domain.granted | no_access(anchor.keys.constants);
      for (int other = 1; other < kKeys; ++other) {
        if ((families[key] >> other & 1) != 0) cleared |= both_bits(other);
      }
      domain.family = families[key];
      domain.rights = ~cleared;
    }
  }

  // Needs the lock.
  bool owns_shared(const Domain& domain, u64 id) {
    return id != 0 && shares_[key_of(id)].id == id && shares_[key_of(id)].owner == &domain;
  }

  Domain (&table_)[kKeys];  // by key
  Lock& lock_;
  Threads& threads_;
  Regions& regions_;
  Share shares_[kKeys] = {};
  u32 spare_keys_ = 0;  // allocated, and unused now
  u64 serial_ = 0;
};

}  // namespace privbox::monitor
