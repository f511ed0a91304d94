// SPDX-License-Identifier: MIT
// A domain's calls to its parent. It can reach only what the parent has added for it, and chooses
// nothing but the packet's bytes.
#pragma once

#include "../core/access.hpp"
#include "run.hpp"

namespace privbox::monitor {

inline const CallbackRecord* find_callback(const Domain& domain, u64 name) {
  const u32 count = domain.callback_count;
  for (u32 index = 0; index < count; ++index) {
    if (domain.callbacks[index].name == name) return &domain.callbacks[index];
  }
  return nullptr;
}

inline i64 add_callback(Monitor& monitor, const Domain& parent, const request::AddCallback& asked,
                        Error& error) {
  const Locked locked(monitor.lock);
  Domain* domain = monitor.domains.find_child(parent, asked.domain);
  if (domain == nullptr || asked.size > kMaxPacket) {
    return fail(error, Cause::invalid, "only a domain's maker can give it a callback, of 2 KiB");
  }
  if (find_callback(*domain, asked.name) != nullptr) return request::AddCallback::kTaken;
  if (domain->callback_count == kMaxCallbacks) {
    return fail(error, Cause::out_of_memory, "a domain can have 128 callbacks");
  }
  domain->callbacks[domain->callback_count] = {asked.name, asked.size, asked.entry, asked.object};
  ++domain->callback_count;
  return 0;
}

// False unless the callback has run to its end.
inline bool call_back(Monitor& monitor, Thread& thread, const Domain& caller,
                      const request::CallBack& asked) {
  const CallbackRecord* callback = find_callback(caller, asked.name);
  alignas(64) char packet[kMaxPacket];
  if (callback == nullptr || !copy_in(thread, caller, packet, asked.packet, callback->size)) {
    return false;
  }
  Frame frame(*caller.parent, caller.parent->id);
  run_in(monitor, thread, frame, callback->entry, packet, callback->size, callback->object);
  return frame.end == Frame::End::returned && frame.value == 0 &&
         copy_out(thread, caller, asked.packet, packet, callback->size);
}

}  // namespace privbox::monitor
