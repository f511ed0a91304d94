// SPDX-License-Identifier: MIT
// What the monitor does for each request through the gate. Every address in one is the asker's
// word, and is used with the asker's keys.
#pragma once

#include "callbacks.hpp"
#include "filters.hpp"
#include "lifetime.hpp"
#include "vault.hpp"

namespace privbox::monitor {

inline i64 explain(const Frame& frame, Error& error) {
  const int code = static_cast<int>(frame.value);
  if (frame.end == Frame::End::fault) {
    const char* name = sigabbrev_np(code);
    fail(error, Cause::fault, "the domain stopped with SIG", name != nullptr ? name : "RT", " at ",
         Hex{frame.context.regs[REG_RIP]}, ", for address ", Hex{frame.fault_address});
    error.address = pointer_to<void>(frame.fault_address);
  } else if (frame.end == Frame::End::no_callback) {
    fail(error, Cause::fault, "the domain stopped at the callback ", Hex{frame.fault_address},
         ", which failed, was nested too deeply, or was not given to this domain");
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

// For those who ask: one thread, in one frame.
class Answers {
 public:
  Answers(Monitor& monitor, Thread& thread, Frame& frame)
      : monitor_(monitor), thread_(thread), frame_(frame), asker_(*frame.domain) {}

  i64 to(Op op, u64 letter) {
    using namespace request;
    // A confined program has no business here, and its process no host to run a filter's errands.
    if (asker_.program) return -EPERM;
    switch (op) {
      case Op::create: return open<Create>(letter);
      case Op::destroy: return open<Destroy>(letter);
      case Op::run: return open<Run>(letter);
      case Op::find_home: return open<FindHome>(letter);
      case Op::measure_heap: return open<MeasureHeap>(letter);
      case Op::read: return open<Read>(letter);
      case Op::write: return open<Write>(letter);
      case Op::make_shared: return open<MakeShared>(letter);
      case Op::drop_shared: return open<DropShared>(letter);
      case Op::grant: return open<Grant>(letter);
      case Op::give_descriptor: return open<GiveDescriptor>(letter);
      case Op::add_filter: return open<AddFilter>(letter);
      case Op::add_callback: return open<AddCallback>(letter);
      case Op::call_back: return asker_.is_host() ? -EPERM : open<CallBack>(letter);
      case Op::proceed: return open_in_filter<Proceed>(letter);
      case Op::freeze_bytes: return open_in_filter<FreezeBytes>(letter);
      case Op::freeze_text: return open_in_filter<FreezeText>(letter);
      case Op::stage: return open_in_filter<Stage>(letter);
      case Op::write_back: return open_in_filter<WriteBack>(letter);
      case Op::skip_clone: return open<SkipClone>(letter);
      case Op::run_thread: return open_in_host<RunThread>(letter);
      case Op::abandon: return open_in_host<Abandon>(letter);
      default: return -EINVAL;
    }
  }

 private:
  // Out of line, so that a nested call has only its own request's buffers on the stack.
  template <class Request>
  [[gnu::noinline]] i64 open(u64 address) {
    Letter<Request> letter{};
    if (!copy_in(thread_, asker_, &letter, address, sizeof letter)) return -EFAULT;
    error_.text[0] = '\0';
    const i64 result = answer(letter.request);
    if (error_.text[0] != '\0') {
      // The rest of it is old stack.
      const u64 size = offsetof(Error, text) + std::strlen(error_.text) + 1;
      copy_out(thread_, asker_, letter.error, &error_, size);
    }
    return result;
  }

  template <class Request>
  i64 open_in_filter(u64 address) {
    return frame_.filtering != nullptr ? open<Request>(address) : -EPERM;
  }

  template <class Request>
  i64 open_in_host(u64 address) {
    return asker_.is_host() ? open<Request>(address) : -EPERM;
  }

  Domain* find_child(u64 id) const { return monitor_.domains.find_child(asker_, id); }
  const Domain* find_self_or_child(u64 id) const { return id == 0 ? &asker_ : find_child(id); }
  Call& filtered_call() const { return frame_.filtering->call; }

  i64 copy(const Domain* writer, u64 to, const Domain* reader, u64 from, u64 size) const {
    if (writer == nullptr || reader == nullptr) return -EINVAL;
    return copy_between(thread_, *writer, to, *reader, from, size) ? 0 : -EFAULT;
  }

  // Passes on the result of a change to a child, once each of its threads has seen it.
  i64 settled(i64 result, u64 id) const {
    const Domain* child = find_child(id);
    if (result == 0 && child != nullptr)
      settle(monitor_.threads, monitor_.interceptor, thread_, *child);
    return result;
  }

  i64 answer(const request::Create& asked) {
    u8 raw[sizeof(Options)];
    char folder[kMaxPath];
    if (!copy_in(thread_, asker_, raw, asked.options, sizeof raw)) {
      return fail(error_, Cause::invalid, "the options cannot be read");
    }
    for (const u64 flag : {offsetof(Options, parent_files), offsetof(Options, network),
                           offsetof(Options, standard_streams)}) {
      raw[flag] = raw[flag] != 0 ? 1 : 0;
    }
    auto options = peek<Options>(address_of(raw));
    if (options.folder != nullptr) {
      if (copy_text_in(thread_, asker_, folder, address_of(options.folder), sizeof folder) < 0) {
        return fail(error_, Cause::invalid, "the folder's name is too long, or cannot be read");
      }
      options.folder = folder;
    }
    if (is_vault_open(monitor_)) return refuse_vault(error_);
    return create_domain(monitor_, asker_, options, error_);
  }

  i64 answer(const request::Destroy& asked) {
    Domain* child = find_child(asked.domain);
    const i64 result =
        child != nullptr ? destroy_domain(monitor_, thread_, *child, asked.domain) : 0;
    const Locked locked(monitor_.lock);
    update_passing_calls(monitor_.interceptor, monitor_.domains);
    return result;
  }

  i64 answer(const request::Run& asked) {
    Domain* child = find_child(asked.domain);
    alignas(64) char packet[kMaxPacket];
    if (child == nullptr) return fail(error_, Cause::invalid, "only a domain's maker can call it");
    if (asked.size > kMaxPacket || !copy_in(thread_, asker_, packet, asked.packet, asked.size)) {
      return fail(error_, Cause::invalid, "the arguments of the call cannot be read");
    }
    if (is_vault_open(monitor_)) return refuse_vault(error_);
    Frame frame(*child, asked.domain);
    frame.loading = asked.purpose == request::Run::Purpose::load;
    const u64 mask = thread_.mask;
    run_in(monitor_, thread_, frame, asked.entry, packet, asked.size);
    thread_.mask = mask;
    if (child->program) end_program(thread_, frame);
    if (frame.end != Frame::End::returned) return explain(frame, error_);
    copy_out(thread_, asker_, asked.packet, packet, asked.size);
    return 0;
  }

  i64 answer(const request::FindHome& asked) const {
    const Domain* domain = find_self_or_child(asked.domain);
    return domain != nullptr ? static_cast<i64>(domain->home) : 0;
  }

  i64 answer(const request::MeasureHeap& asked) const {
    const Domain* domain = find_self_or_child(asked.domain);
    return domain != nullptr ? static_cast<i64>(domain->heap_size) : 0;
  }

  i64 answer(const request::Read& asked) const {
    return copy(&asker_, asked.to, find_child(asked.domain), asked.theirs, asked.size);
  }

  i64 answer(const request::Write& asked) const {
    return copy(find_child(asked.domain), asked.theirs, &asker_, asked.from, asked.size);
  }

  i64 answer(const request::MakeShared& asked) {
    u64 address = 0;
    const i64 id = monitor_.domains.make_shared(asker_, asked.size, address, error_);
    copy_out(thread_, asker_, asked.address_to, &address, sizeof address);
    return id;
  }

  i64 answer(const request::DropShared& asked) {
    return monitor_.domains.drop_shared(asker_, asked.memory);
  }

  i64 answer(const request::Grant& asked) {
    return settled(monitor_.domains.grant(asker_, asked.domain, asked.memory, asked.access, error_),
                   asked.domain);
  }

  i64 answer(const request::GiveDescriptor& asked) {
    Pins pins(monitor_.descriptors, asker_);
    const Locked locked(monitor_.lock);
    const Domain* child = find_child(asked.domain);
    if (child == nullptr)
      return fail(error_, Cause::invalid, "only a domain's maker can give it one");
    Descriptor duplicate(pins.add(asked.descriptor)
                             ? system_call(SYS_fcntl, asked.descriptor, F_DUPFD_CLOEXEC, 3)
                             : -EBADF);
    if (duplicate.get() >= 0 && is_kernel_window(duplicate.get())) duplicate.reset(-EACCES);
    const i64 given = monitor_.descriptors.adopt(*child, duplicate.release());
    if (given >= 0) return given;
    return fail(error_, Cause::invalid, "cannot share the descriptor: ", error_text(given));
  }

  i64 answer(const request::AddFilter& asked) {
    const Filter filter{asked.number, asked.entry, asked.object};
    return settled(add_filter(monitor_, asker_, asked.domain, filter, error_), asked.domain);
  }

  i64 answer(const request::AddCallback& asked) {
    return add_callback(monitor_, asker_, asked, error_);
  }

  // The caller has no way to go on without a result. A jump out of the callback has ended it.
  i64 answer(const request::CallBack& asked) {
    if (!call_back(monitor_, thread_, asker_, asked) && frame_.end == Frame::End::running) {
      frame_.finish(Frame::End::no_callback, SIGABRT);
      frame_.fault_address = asked.name;
    }
    return 0;
  }

  i64 answer(const request::Proceed& asked) {
    return proceed(thread_, asker_, *frame_.filtering, asked.packet);
  }

  // Passes on the address of a frozen copy, once the filter has a copy of that.
  i64 shown(i64 frozen, u64 to, u64 size) const {
    return copy_out(thread_, asker_, to, pointer_to<void>(frozen), size) ? frozen : -EFAULT;
  }

  i64 answer(const request::FreezeBytes& asked) {
    const i64 frozen = filtered_call().freeze(asked.theirs, asked.size);
    return frozen < 0 ? frozen : shown(frozen, asked.to, asked.size);
  }

  i64 answer(const request::FreezeText& asked) {
    const i64 frozen = filtered_call().freeze_text(asked.theirs);
    return frozen < 0 ? frozen : shown(frozen, asked.to, std::strlen(pointer_to<char>(frozen)) + 1);
  }

  i64 answer(const request::Stage& asked) {
    char* room = filtered_call().make_room(asked.size);
    if (room == nullptr) return -E2BIG;
    return copy_in(thread_, asker_, room, asked.from, asked.size) ? static_cast<i64>(word(room))
                                                                  : -EFAULT;
  }

  i64 answer(const request::WriteBack& asked) const {
    return copy(&filtered_call().domain(), asked.theirs, &asker_, asked.from, asked.size);
  }

  i64 answer(const request::SkipClone&) {
    frame_.skip_clone = true;
    return 0;
  }

  i64 answer(const request::RunThread& asked) {
    run_thread(monitor_, thread_, *pointer_to<Birth>(asked.birth));
    return 0;
  }

  // Ends all that runs for that letter. The frame that sent it takes over from this one.
  i64 answer(const request::Abandon& asked) {
    const auto sent_it = [&](const Frame& frame) {
      return frame.domain->is_host() && frame.context.regs[REG_RSI] == asked.letter;
    };
    Frame* sender = frame_.outer;
    while (sender != nullptr && !sent_it(*sender)) sender = sender->outer;
    if (sender == nullptr) return 0;
    sender->context = frame_.context;
    for (Frame* inner = &frame_; inner != sender; inner = inner->outer) {
      inner->finish(Frame::End::dead, 0);
    }
    return 0;
  }

  Monitor& monitor_;
  Thread& thread_;
  Frame& frame_;
  Domain& asker_;
  Error error_;
};

}  // namespace privbox::monitor
