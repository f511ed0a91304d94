// SPDX-License-Identifier: MIT
// Runs code under its own protection keys, behind system call filters. docs/domain.md is the
// reference.
#pragma once

#if !defined(__linux__) || !defined(__x86_64__) || defined(__ILP32__)
#error "Privbox needs Linux on x86-64."
#endif

// The program may have macros of these names.
#pragma push_macro("check")
#pragma push_macro("max")
#pragma push_macro("min")
#undef check
#undef max
#undef min

#include <cstddef>
#include <new>
#include <type_traits>
#include <utility>

#include "../../domain/protocol/callback.hpp"
#include "../../domain/protocol/result.hpp"
#include "../../domain/protocol/system_call.hpp"

// With privbox::compiled, the monitor comes from the library instead.
#ifndef PRIVBOX_COMPILED
#include "../../domain/services.hpp"
#endif

struct privbox_domain;

namespace privbox {

// Every member can be used from many threads at once, and by code in a domain, whose domains are
// then its children.
class domain {
  using Services = monitor::Services<>;

 public:
  using Access = monitor::Access;
  using Cause = monitor::Cause;
  using Error = monitor::Error;
  using Interception = monitor::Interception;
  using Options = monitor::Options;
  using SystemCall = monitor::SystemCall;
  template <class T>
  using Result = monitor::Result<T>;
  template <class T>
  using Foreign = monitor::Foreign<T>;

  static constexpr long kAnyCall = monitor::kAnyCall;

  // Memory under a key of its own, which its maker can share with its domains. It starts as zeros.
  class Shared {
   public:
    static Result<Shared> create(std::size_t size) {
      Error error;
      monitor::u64 address = 0;
      const monitor::i64 id =
          monitor::ask(monitor::request::MakeShared{size, monitor::address_of(&address)}, &error);
      if (id < 0) return error;
      return Shared(id, monitor::pointer_to<void>(address), size);
    }

    Shared(Shared&& other) noexcept
        : id_(std::exchange(other.id_, 0)), data_(other.data_), size_(other.size_) {}
    Shared& operator=(Shared other) noexcept {
      std::swap(id_, other.id_);
      data_ = other.data_;
      size_ = other.size_;
      return *this;
    }
    ~Shared() {
      if (id_ != 0) monitor::ask(monitor::request::DropShared{id_});
    }

    void* data() const { return data_; }
    std::size_t size() const { return size_; }

   private:
    friend domain;
    Shared(monitor::u64 id, void* data, std::size_t size) : id_(id), data_(data), size_(size) {}

    monitor::u64 id_;
    void* data_;
    std::size_t size_;
  };

  // A function in a domain. It fails once the domain is gone.
  template <class Signature>
  class Gate {
    static_assert(std::is_function_v<Signature> && !std::is_function_v<Signature>,
                  "A gate takes a function type with fixed parameters, as in gate<int(char*)>. For "
                  "one with `...`, write the parameters that this call has.");
  };

  template <class Returned, class... Parameters>
  class Gate<Returned(Parameters...)> {
   public:
    Result<Returned> operator()(Parameters... arguments) const {
      return monitor::call_in(domain_, function_, arguments...);
    }

   private:
    friend domain;
    Gate(monitor::u64 id, monitor::u64 function)
        : domain_(id), function_(monitor::pointer_to<Returned(Parameters...)>(function)) {}

    monitor::u64 domain_;
    Returned (*function_)(Parameters...);
  };

  static Result<domain> create(const Options& options = {}) {
    Error error;
    const monitor::i64 id =
        monitor::ask(monitor::request::Create{monitor::address_of(&options)}, &error);
    if (id < 0) return error;
    return domain(id);
  }

  domain(domain&& other) noexcept
      : id_(std::exchange(other.id_, 0)), kept_(std::exchange(other.kept_, {})) {}
  domain& operator=(domain other) noexcept {
    std::swap(id_, other.id_);
    std::swap(kept_, other.kept_);
    return *this;
  }

  // Stops whatever runs in it or in its children, and frees their memory, descriptors and keys.
  ~domain() {
    if (id_ != 0 && monitor::ask(monitor::request::Destroy{id_}) == 0) kept_.destroy_all();
  }

  // As std::invoke, in the domain, on copies of the callable and the arguments.
  template <class Callable, class... Arguments>
  auto call(Callable callable, Arguments... arguments) const {
    return monitor::call_in(id_, callable, arguments...);
  }

  // As dlopen, in the domain. Its constructors run there too.
  Result<void> load(const char* library) const {
    Error error;
    if (!Services::load_library(id_, library, error)) return error;
    return {};
  }

  // A function of a library that was loaded, or of the domain's own C library.
  template <class Signature>
  auto gate(const char* name) const -> Result<Gate<monitor::WithoutNoexcept<Signature>>> {
    Error error;
    const monitor::u64 function = Services::find_function(id_, name, error);
    if (function == 0) return error;
    return Gate<monitor::WithoutNoexcept<Signature>>(id_, function);
  }

  // A function pointer for this domain's code, which runs the callable with the caller's rights.
  // Signature is a function type or a pointer to one. The callable gets a Foreign<T> for each T*.
  template <class Signature, class Callable>
  auto callback(Callable callable) {
    using Function = monitor::WithoutNoexcept<std::remove_pointer_t<Signature>>;
    return monitor::Callback<Function>::add(id_, kept_, std::move(callable));
  }

  // Room in the domain's heap, not cleared. Null if there is none.
  template <class T = std::byte>
  T* allocate(std::size_t count = 1) const {
    return id_ != 0 ? allocate_in<T>(id_, count) : nullptr;
  }
  void release(void* block) const {
    if (id_ != 0) Services::release(id_, block);
  }

  // The same for code in a domain, from that domain's heap.
  template <class T = std::byte>
  static T* allocate_here(std::size_t count = 1) {
    return inside() ? allocate_in<T>(0, count) : nullptr;
  }
  static void release_here(void* block) {
    if (inside()) Services::release(0, block);
  }

  // For a pointer that came from the domain: these copy only what the domain itself could reach.
  [[nodiscard]] bool read(void* to, const void* theirs, std::size_t size) const {
    return monitor::ask(monitor::request::Read{id_, monitor::address_of(to),
                                               monitor::address_of(theirs), size}) == 0;
  }
  [[nodiscard]] bool write(void* theirs, const void* from, std::size_t size) const {
    return monitor::ask(monitor::request::Write{id_, monitor::address_of(theirs),
                                                monitor::address_of(from), size}) == 0;
  }

  template <class T>
  Foreign<T> foreign(T* theirs) const {
    return {id_, theirs};
  }

  // Access::none takes it away again. The change holds for every thread on return.
  Result<void> share(const Shared& memory, Access access) const {
    return carry_out(monitor::request::Grant{id_, memory.id_, access});
  }

  // Gives the domain a duplicate, and returns that one's number.
  Result<int> share(int descriptor) const {
    Error error;
    const monitor::i64 given =
        monitor::ask(monitor::request::GiveDescriptor{id_, descriptor}, &error);
    if (given < 0) return error;
    return static_cast<int>(given);
  }

  // Has `long filter(SystemCall&)` decide this call, or kAnyCall, for the domain and its children.
  // It runs on the calling thread, with the rights of the code that installs it.
  template <class Filter>
  Result<void> filter(long number, Filter filter) {
    static_assert(std::is_invocable_r_v<long, Filter&, SystemCall&>,
                  "A filter takes a privbox::domain::SystemCall& and returns its result: write "
                  "[](auto& call) -> long { return call.proceed(); }.");
    Error error;
    auto* stored = monitor::Kept<Filter>::make(std::move(filter), error);
    if (stored == nullptr) return error;
    Result<void> added = carry_out(monitor::request::AddFilter{
        id_, number, monitor::address_of(&monitor::enter_filter<Filter>),
        monitor::address_of(__builtin_addressof(stored->value))});
    kept_.keep_if(static_cast<bool>(added), stored);
    return added;
  }

  // Whether the caller is running in a domain.
  static bool inside() { return Services::is_in_domain(); }

  // How this process's domains are intercepted: `none` before the first is made.
  static Interception interception() { return Services::interception(); }

 private:
  friend ::privbox_domain;  // the C interface

  explicit domain(monitor::u64 id) : id_(id) {}

  template <class T>
  static T* allocate_in(monitor::u64 id, std::size_t count) {
    static_assert(alignof(T) <= 16, "A domain's heap aligns to 16 bytes. Allocate bytes instead.");
    if (count > ~std::size_t{0} / sizeof(T)) return nullptr;
    return static_cast<T*>(Services::allocate(id, count * sizeof(T)));
  }

  template <class Request>
  static Result<void> carry_out(const Request& request) {
    Error error;
    if (monitor::ask(request, &error) < 0) return error;
    return {};
  }

  monitor::u64 id_;
  monitor::KeptList kept_;
};

}  // namespace privbox

#pragma pop_macro("min")
#pragma pop_macro("max")
#pragma pop_macro("check")
