// SPDX-License-Identifier: MIT
// privbox::c: domains for C, over the C++ interface. The monitor is in domain/privbox_domain.cpp.
#define PRIVBOX_COMPILED

#include <privbox/domain.h>

#include <algorithm>
#include <map>
#include <mutex>
#include <privbox/domain.hpp>
#include <string>

using privbox::domain;
using privbox::base::address_of;
using privbox::base::pointer_to;
using privbox::base::u64;
namespace monitor = privbox::monitor;

struct privbox_domain {
  u64 id() const { return inside.id_; }

  domain inside;
  std::mutex lock{};
  std::map<std::string, u64, std::less<>> functions{};  // those that were found
};

struct privbox_shared {
  domain::Shared memory;
};

struct privbox_system_call {
  domain::SystemCall& call;
};

namespace {

thread_local domain::Error last_error;

int failed(const domain::Error& error) {
  last_error = error;
  switch (error.cause) {
    case domain::Cause::unsupported: return -EOPNOTSUPP;
    case domain::Cause::out_of_keys: return -ENOSPC;
    case domain::Cause::out_of_memory: return -ENOMEM;
    case domain::Cause::not_found: return -ENOENT;
    case domain::Cause::fault: return -EFAULT;
    case domain::Cause::exited: return -ECANCELED;
    case domain::Cause::ended: return -EOWNERDEAD;
    case domain::Cause::invalid: break;
  }
  return -EINVAL;
}

int status_of(const domain::Result<void>& result) { return result ? 0 : failed(result.error()); }

int copied(bool all) {
  return all ? 0
             : failed({domain::Cause::invalid, 0, nullptr,
                       "the domain cannot reach that memory, or its text is too long"});
}

template <class Handle, class Value>
int hand_over(Handle** made, domain::Result<Value> result) {
  *made = nullptr;
  if (!result) return failed(result.error());
  *made = new (std::nothrow) Handle{*std::move(result)};
  return *made != nullptr ? 0
                          : failed({domain::Cause::out_of_memory, 0, nullptr, "malloc has failed"});
}

// The lock is not held while the domain runs, which may call back.
u64 find_function(privbox_domain& in, const char* symbol, domain::Error& error) {
  {
    const std::lock_guard held(in.lock);
    const auto known = in.functions.find(std::string_view(symbol));
    if (known != in.functions.end()) return known->second;
  }
  const u64 function = monitor::Services<>::find_function(in.id(), symbol, error);
  const std::lock_guard held(in.lock);
  try {
    if (function != 0) in.functions.emplace(symbol, function);
  } catch (const std::bad_alloc&) {  // it is looked up again next time
  }
  return function;
}

}  // namespace

const char* privbox_domain_error() { return last_error.what(); }

int privbox_domain_error_code() { return last_error.code; }

int privbox_domain_create(privbox_domain** made, const privbox_domain_options* options) {
  const privbox_domain_options given = options != nullptr ? *options : privbox_domain_options{};
  domain::Options wanted{given.folder, given.parent_files != 0, given.network != 0,
                         given.standard_streams != 0};
  std::ranges::copy(given.owned_signals, wanted.owned_signals);
  if (given.heap_size != 0) wanted.heap_size = given.heap_size;
  if (given.stack_size != 0) wanted.stack_size = given.stack_size;
  return hand_over(made, domain::create(wanted));
}

void privbox_domain_destroy(privbox_domain* domain) { delete domain; }

int privbox_domain_load(privbox_domain* domain, const char* library) {
  return status_of(domain->inside.load(library));
}

void* privbox_domain_allocate(privbox_domain* domain, size_t size) {
  return domain->inside.allocate(size);
}

void privbox_domain_release(privbox_domain* domain, void* block) { domain->inside.release(block); }

int privbox_domain_read(privbox_domain* domain, void* to, privbox_domain_ptr theirs, size_t size) {
  return copied(domain->inside.read(to, pointer_to<void>(theirs.address), size));
}

int privbox_domain_read_text(privbox_domain* domain, char* to, privbox_domain_ptr theirs,
                             size_t capacity) {
  return copied(domain->inside.foreign(pointer_to<char>(theirs.address)).read_text(to, capacity));
}

int privbox_domain_write(privbox_domain* domain, privbox_domain_ptr theirs, const void* from,
                         size_t size) {
  return copied(domain->inside.write(pointer_to<void>(theirs.address), from, size));
}

int privbox_domain_share_descriptor(privbox_domain* domain, int descriptor) {
  const auto given = domain->inside.share(descriptor);
  return given ? *given : failed(given.error());
}

int privbox_shared_create(privbox_shared** made, size_t size) {
  return hand_over(made, domain::Shared::create(size));
}

void* privbox_shared_data(const privbox_shared* memory) { return memory->memory.data(); }

void privbox_shared_destroy(privbox_shared* memory) { delete memory; }

static_assert(PRIVBOX_ACCESS_READ == static_cast<int>(domain::Access::read) &&
              PRIVBOX_ACCESS_WRITE == static_cast<int>(domain::Access::write) &&
              PRIVBOX_ANY_CALL == domain::kAnyCall);

int privbox_domain_share(privbox_domain* domain, const privbox_shared* memory,
                         privbox_access access) {
  return status_of(domain->inside.share(memory->memory, static_cast<monitor::Access>(access)));
}

int privbox_domain_filter(privbox_domain* domain, long number,
                          long (*filter)(privbox_system_call*, void*), void* context) {
  return status_of(domain->inside.filter(number, [filter, context](monitor::SystemCall& call) {
    privbox_system_call handle{call};
    return filter(&handle, context);
  }));
}

long privbox_call_number(const privbox_system_call* call) { return call->call.number(); }

long privbox_call_argument(const privbox_system_call* call, int index) {
  return call->call.argument(index);
}

void privbox_call_set(privbox_system_call* call, int index, long value) {
  call->call.set(index, value);
}

const char* privbox_call_text(privbox_system_call* call, int index) {
  return call->call.text(index);
}

int privbox_call_read(privbox_system_call* call, int index, void* to, size_t size) {
  return call->call.read(index, to, size) ? 0 : -EFAULT;
}

int privbox_call_write(privbox_system_call* call, int index, const void* data, size_t size) {
  return call->call.write(index, data, size) ? 0 : -EFAULT;
}

const void* privbox_call_stage(privbox_system_call* call, const void* data, size_t size) {
  return call->call.stage(data, size);
}

long privbox_call_proceed(privbox_system_call* call) { return call->call.proceed(); }

long privbox_call_impersonate(privbox_system_call* call, long number, const long arguments[6]) {
  return call->call.impersonate(number, arguments[0], arguments[1], arguments[2], arguments[3],
                                arguments[4], arguments[5]);
}

int privbox_domain_call(privbox_domain* domain, const char* symbol, long (*in_domain)(void*, void*),
                        void* packet, size_t size) {
  monitor::Error error;
  const u64 function = find_function(*domain, symbol, error);
  if (function == 0) return failed(error);
  std::memcpy(packet, &function, sizeof function);
  const monitor::request::Run run{domain->id(), address_of(in_domain), address_of(packet), size};
  return monitor::ask(run, &error) == 0 ? 0 : failed(error);
}

int privbox_domain_add_callback(privbox_domain* domain, void (*name)(), size_t size,
                                long (*in_host)(void*, void*), void* context) {
  using monitor::request::AddCallback;
  monitor::Error error{monitor::Cause::invalid, 0, nullptr, "the domain has that callback already"};
  const AddCallback add{domain->id(), address_of(name), size, address_of(in_host),
                        address_of(context)};
  return monitor::ask(add, &error) == 0 ? 0 : failed(error);
}

// Runs in the domain.
void privbox_domain_call_back(void (*name)(), void* packet) {
  monitor::call_parent(address_of(name), packet);
}
