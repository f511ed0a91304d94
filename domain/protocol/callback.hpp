// SPDX-License-Identifier: MIT
// A call out of a domain, to its parent. A stub with the callback's signature runs in the domain
// and sends its arguments through the gate. The parent gets them with the types that it declared.
#pragma once

#include "kept.hpp"
#include "result.hpp"

namespace privbox::monitor {

template <class T>
class Foreign;

template <class T>
struct AsReceived {
  using Type = T;
  static T from(u64, const T& value) { return value; }
};

// The domain chooses every bit.
template <>
struct AsReceived<bool> {
  using Type = bool;
  static bool from(u64, const bool& value) {
    return *reinterpret_cast<const unsigned char*>(&value) != 0;
  }
};

template <class T>
struct AsReceived<T*> {
  using Type = Foreign<T>;
  static Foreign<T> from(u64 domain, T* value) { return {domain, value}; }
};

// What a value of a domain's becomes for its parent.
template <class T>
using Received = typename AsReceived<std::remove_cv_t<T>>::Type;

// A pointer that a domain chose. It is followed only with that domain's rights.
template <class T>
class Foreign {
 public:
  Foreign(u64 domain, T* pointer) : domain_(domain), pointer_(pointer) {}

  explicit operator bool() const { return pointer_ != nullptr; }

  // To compare, or to give back to the domain.
  T* unchecked() const { return pointer_; }

  [[nodiscard]] bool read(void* to, u64 size) const {
    return ask(request::Read{domain_, address_of(to), address_of(pointer_), size}) == 0;
  }
  [[nodiscard]] bool write(const void* from, u64 size) const {
    return ask(request::Write{domain_, address_of(pointer_), address_of(from), size}) == 0;
  }

  // False, with an empty text, unless all of it fits.
  [[nodiscard]] bool read_text(char* to, u64 capacity) const {
    for (u64 done = 0; done < capacity;) {
      const u64 from = address_of(pointer_) + done;
      const u64 in_page = kPage - from % kPage;
      const u64 piece = in_page < capacity - done ? in_page : capacity - done;
      if (ask(request::Read{domain_, address_of(to + done), from, piece}) != 0) break;
      for (const u64 stop = done + piece; done < stop; ++done) {
        if (to[done] == '\0') return true;
      }
    }
    if (capacity != 0) to[0] = '\0';
    return false;
  }

  // A copy of an element. One that is a pointer is Foreign too.
  template <class Element = std::remove_cv_t<T>>
  Result<Received<Element>> at(u64 index) const {
    static_assert(std::is_trivially_copyable_v<Element>, "Only bytes can be copied from a domain.");
    constexpr u64 kSize = sizeof(Element);  // NOLINT(bugprone-sizeof-expression): as said
    alignas(Element) unsigned char bytes[kSize];
    const u64 from = address_of(pointer_) + index * kSize;
    if (ask(request::Read{domain_, address_of(bytes), from, kSize}) != 0) {
      return Error{Cause::invalid, 0, pointer_to<void>(from),
                   "the domain gave a pointer to memory that it cannot read"};
    }
    return AsReceived<Element>::from(domain_, *std::launder(reinterpret_cast<Element*>(bytes)));
  }

 private:
  u64 domain_;
  T* pointer_;
};

// In a domain, this returns only with a result.
template <class Tag = void>
void call_parent(u64 name, void* packet) {
  if (Services<Tag>::is_in_domain() && ask(request::CallBack{name, address_of(packet)}) == 0)
    return;
  Services<Tag>::abort_with({Cause::invalid, 0, nullptr, "only its domain can call a callback"});
}

template <u64 kIndex, class T>
struct Argument {
  T value;
};

template <class Signature, class Indices = void>
struct Callback {
  static_assert(std::is_function_v<Signature> && !std::is_function_v<Signature>,
                "A callback takes a function type with fixed parameters, or a pointer to one, as "
                "in callback<int(const char*)>.");
};

template <class Returned, class... Parameters>
struct Callback<Returned(Parameters...), void>
    : Callback<Returned(Parameters...), std::index_sequence_for<Parameters...>> {};

template <class Returned, class... Parameters, std::size_t... kIndices>
struct Callback<Returned(Parameters...), std::index_sequence<kIndices...>> {
  static_assert((std::is_trivially_copyable_v<Parameters> && ...) &&
                    !(std::is_reference_v<Parameters> || ...) && !std::is_reference_v<Returned> &&
                    (std::is_void_v<Returned> || std::is_trivially_copyable_v<Returned>),
                "A callback gets and returns copies of bytes. Declare a reference as a pointer.");

  using Pointer = Returned (*)(Parameters...);
  using Stored = std::conditional_t<std::is_void_v<Returned>, char, Returned>;

  struct Packet : Argument<kIndices, Parameters>... {
    // NOLINTNEXTLINE(bugprone-sizeof-expression): a result may be a pointer
    alignas(Stored) unsigned char result[sizeof(Stored)];
  };
  static_assert(sizeof(Packet) <= kMaxPacket, "A callback's arguments and result can have 2 KiB.");
  static_assert(alignof(Packet) <= 64, "A callback's arguments can be aligned to 64 bytes.");

  template <class Callable>
  static Result<Pointer> add(u64 domain, KeptList& kept, Callable callable) {
    static_assert(std::is_invocable_r_v<Returned, Callable&, Received<Parameters>...>,
                  "The callable does not fit the callback's type. For each T* it gets a "
                  "privbox::domain::Foreign<T>: write that, or auto.");
    Error error;
    auto* stored = Kept<Closure<Callable>>::make({domain, std::move(callable)}, error);
    if (stored == nullptr) return error;
    const Pointer added = add_any<Callable>(domain, address_of(&stored->value), error,
                                            std::make_index_sequence<kStubs>());
    kept.keep_if(added != nullptr, stored);
    if (added == nullptr) return error;
    return added;
  }

 private:
  // A function pointer carries nothing but its address, so each use of a Callable needs a stub.
  static constexpr std::size_t kStubs = 16;

  template <class Callable>
  struct Closure {
    u64 domain;
    Callable callable;
  };

  // Runs in the domain.
  template <class Callable, std::size_t kStub>
  static Returned stub(Parameters... arguments) {
    Packet packet{{arguments}..., {}};
    call_parent(address_of(&stub<Callable, kStub>), &packet);
    if constexpr (!std::is_void_v<Returned>) {
      return *std::launder(reinterpret_cast<Returned*>(packet.result));
    }
  }

  template <class Callable, std::size_t... kEach>
  static Pointer add_any(u64 domain, u64 closure, Error& error, std::index_sequence<kEach...>) {
    for (const Pointer each : {&stub<Callable, kEach>...}) {
      const i64 result = ask(request::AddCallback{domain, address_of(each), sizeof(Packet),
                                                  address_of(&run<Callable>), closure},
                             &error);
      if (result != request::AddCallback::kTaken) return result == 0 ? each : nullptr;
    }
    error = {Cause::out_of_memory, 0, nullptr,
             "a domain can have 16 callbacks with the same signature and type of callable. Wrap "
             "the next in a lambda of its own"};
    return nullptr;
  }

  // Runs in the parent.
  template <class Callable>
  static i64 run(void* raw, void* object) {
    auto& packet = *static_cast<Packet*>(raw);
    auto& closure = *static_cast<Closure<Callable>*>(object);
    const auto call = [&]() -> decltype(auto) {
      return closure.callable(AsReceived<Parameters>::from(
          closure.domain, static_cast<Argument<kIndices, Parameters>&>(packet).value)...);
    };
    return unless_thrown(-1, [&]() -> i64 {
      if constexpr (std::is_void_v<Returned>) {
        static_cast<void>(call());
      } else {
        new (packet.result) Returned(call());
      }
      return 0;
    });
  }
};

}  // namespace privbox::monitor
