// SPDX-License-Identifier: MIT
// What the monitor does for each request through the gate. Every address in one is the asker's
// word, and is used with the asker's keys.
#pragma once

#include "filters.hpp"

namespace privbox::monitor {

// A vault's gate is in the LDT, and takes a far call from any code in the process.
inline bool has_vault() {
  u32 rights = 0;
  bool present = false;
  asm volatile("lar %k2, %0" : "+r"(rights), "=@ccz"(present) : "r"(7));
  return present && (rights & 0x1f00) == 0x0c00;
}

inline i64 refuse_vault(Error& error) {
  return fail(error, Cause::unsupported,
              "this process has a vault, which code in a domain could call. Keep them in "
              "separate processes");
}

inline i64 explain(const Frame& frame, Error& error) {
  const int code = static_cast<int>(frame.value);
  if (frame.end == Frame::End::fault) {
    const char* name = sigabbrev_np(code);
    fail(error, Cause::fault, "the domain stopped with SIG", name != nullptr ? name : "RT", " at ",
         Hex{frame.context.regs[REG_RIP]}, ", for address ", Hex{frame.fault_address});
    error.address = pointer_to<void>(frame.fault_address);
  } else if (frame.end == Frame::End::exit) {
    fail(error, Cause::exited, "the domain called exit with status ", code);
  } else if (code == ENOMEM) {
    return fail(error, Cause::out_of_memory, "there is no stack left for a call into the domain");
  } else {
    return fail(error, Cause::ended,
                "the domain has ended: it was destroyed, or a thread or handler of its own failed");
  }
  error.code = code;
  return -1;
}

inline i64 answer_call(Thread& thread, const Frame& caller, const Request& asked, Error& error) {
  Domain* child = find_child(*caller.domain, asked.domain);
  alignas(64) char packet[kMaxPacket];
  if (child == nullptr) return fail(error, Cause::invalid, "only a domain's maker can call it");
  if (asked.c > kMaxPacket || !copy_in(thread, *caller.domain, packet, asked.b, asked.c)) {
    return fail(error, Cause::invalid, "the arguments of the call cannot be read");
  }
  if (has_vault()) return refuse_vault(error);
  Frame frame(*child, asked.domain);
  frame.loading = asked.d != 0;
  const u64 mask = thread.mask;
  run_in(thread, frame, asked.a, packet, asked.c);
  thread.mask = mask;
  if (child->program) end_program(thread, frame);
  if (frame.end != Frame::End::returned) return explain(frame, error);
  copy_out(thread, *caller.domain, asked.b, packet, asked.c);
  return 0;
}

inline i64 answer_create(Thread& thread, Domain& parent, const Request& asked, Error& error) {
  u8 raw[sizeof(Options)];
  char folder[kMaxPath];
  if (!copy_in(thread, parent, raw, asked.a, sizeof raw)) {
    return fail(error, Cause::invalid, "the options cannot be read");
  }
  for (const u64 flag : {offsetof(Options, parent_files), offsetof(Options, network),
                         offsetof(Options, standard_streams)}) {
    raw[flag] = raw[flag] != 0 ? 1 : 0;
  }
  auto options = peek<Options>(address_of(raw));
  if (options.folder != nullptr) {
    if (copy_text_in(thread, parent, folder, address_of(options.folder), sizeof folder) < 0) {
      return fail(error, Cause::invalid, "the folder's name is too long, or cannot be read");
    }
    options.folder = folder;
  }
  return has_vault() ? refuse_vault(error) : create_domain(parent, options, error);
}

inline i64 give_descriptor(const Domain& parent, const Request& asked, Error& error) {
  const int descriptor = static_cast<int>(asked.a);
  Pins pins(parent);
  const Locked locked(big_lock());
  const Domain* child = find_child(parent, asked.domain);
  if (child == nullptr) return fail(error, Cause::invalid, "only a domain's maker can give it one");
  Descriptor copy(pins.add(descriptor) ? system_call(SYS_fcntl, descriptor, F_DUPFD_CLOEXEC, 3)
                                       : -EBADF);
  if (copy.get() >= 0 && is_kernel_window(copy.get())) copy.reset(-EACCES);
  const i64 given = descriptors::adopt(*child, copy.release());
  if (given >= 0) return given;
  return fail(error, Cause::invalid,
              "cannot share the descriptor: ", strerrordesc_np(static_cast<int>(-given)));
}

inline i64 answer_copy(Thread& thread, const Domain& own, const Request& asked) {
  const Domain* child = find_child(own, asked.domain);
  if (child == nullptr) return -EINVAL;
  const bool inwards = asked.d != 0;
  return copy_between(thread, inwards ? *child : own, asked.a, inwards ? own : *child, asked.b,
                      asked.c)
             ? 0
             : -EFAULT;
}

// Those of a filter return -errno, and leave the error alone.
inline i64 answer_filter(Thread& thread, const Frame& frame, Op op, const Request& asked) {
  if (frame.filtering == nullptr) return -EPERM;
  Call& call = frame.filtering->call;
  switch (op) {
    case Op::proceed: return proceed(thread, *frame.domain, *frame.filtering, asked.a);
    case Op::freeze: return freeze_for_filter(thread, *frame.domain, call, asked);
    case Op::stage: return stage_for_filter(thread, *frame.domain, call, asked);
    case Op::write_back:
      return copy_between(thread, call.domain(), asked.a, *frame.domain, asked.b, asked.c)
                 ? 0
                 : -EFAULT;
    default: return -EINVAL;
  }
}

// Ends all that runs for a request of the host's. The frame that made it takes over from this one.
inline i64 abandon(Frame& frame, u64 request) {
  if (!frame.domain->is_host()) return -EPERM;
  Frame* asker = frame.outer;
  while (asker != nullptr && !(asker->domain->is_host() && asker->context.regs[REG_RSI] == request))
    asker = asker->outer;
  if (asker == nullptr) return 0;
  asker->context = frame.context;
  for (Frame* inner = &frame; inner != asker; inner = inner->outer)
    inner->finish(Frame::End::dead, 0);
  return 0;
}

inline i64 answer(Thread& thread, Frame& frame, Op op, const Request& asked, Error& error) {
  Domain& own = *frame.domain;
  Domain* child = find_child(own, asked.domain);
  switch (op) {
    case Op::create: return answer_create(thread, own, asked, error);
    case Op::destroy: {
      const i64 result = child != nullptr ? destroy_domain(thread, *child, asked.domain) : 0;
      const Locked locked(big_lock());
      update_passing_calls();
      return result;
    }
    case Op::call: return answer_call(thread, frame, asked, error);
    case Op::home: {
      const Domain* domain = asked.domain == 0 ? &own : child;
      if (domain == nullptr) return 0;
      return static_cast<i64>(asked.a != 0 ? domain->heap_size : domain->home);
    }
    case Op::copy: return answer_copy(thread, own, asked);
    case Op::make_shared: {
      u64 address = 0;
      const i64 id = make_shared(own, asked.a, address, error);
      copy_out(thread, own, asked.b, &address, sizeof address);
      return id;
    }
    case Op::drop_shared: return drop_shared(own, asked.a);
    case Op::give_descriptor: return give_descriptor(own, asked, error);
    case Op::grant:
    case Op::add_filter: {
      const i64 result =
          op == Op::grant
              ? grant(own, asked.domain, asked.a, static_cast<Access>(asked.b), error)
              : add_filter(own, asked.domain, {static_cast<i64>(asked.a), asked.b, asked.c}, error);
      if (result == 0 && child != nullptr) settle(thread, *child);
      return result;
    }
    case Op::skip_clone: frame.skip_clone = asked.a != 0; return 0;
    case Op::abandon: return abandon(frame, asked.a);
    case Op::run_thread:
      if (!own.is_host()) return -EPERM;
      run_thread(thread, *pointer_to<Birth>(asked.a));
      return 0;
    default: return answer_filter(thread, frame, op, asked);
  }
}

inline i64 answer_request(Thread& thread, Frame& frame, Op op, u64 address) {
  Request asked;
  // A confined program has no business here, and its process no host to run a filter's errands.
  if (frame.domain->program) return -EPERM;
  if (!copy_in(thread, *frame.domain, &asked, address, sizeof asked)) return -EFAULT;
  Error error;
  error.text[0] = '\0';
  const i64 result = answer(thread, frame, op, asked, error);
  if (error.text[0] != '\0') {
    // The rest of it is old stack.
    const u64 size = offsetof(Error, text) + std::strlen(error.text) + 1;
    copy_out(thread, *frame.domain, address_of(asked.error), &error, size);
  }
  return result;
}

}  // namespace privbox::monitor
