// SPDX-License-Identifier: MIT
// A value or an error, and the call that makes one. Code in a domain cannot throw, so nothing here
// does.
#pragma once

#include <new>
#include <type_traits>
#include <utility>

#include "ask.hpp"

namespace privbox::monitor {

class ResultBase {
 public:
  explicit operator bool() const { return has_value_; }
  // Only if there is no value.
  const Error& error() const { return error_; }

 protected:
  ResultBase() : has_value_(true) {}
  explicit ResultBase(const Error& error) : has_value_(false), error_(error) {}

  void require_value() const {
    if (!has_value_) Services<>::abort_with(error_);
  }

 private:
  bool has_value_;
  union {
    Error error_;
  };
};

// To take the value of a failure prints the error and aborts.
template <class T>
class [[nodiscard]] Result : public ResultBase {
 public:
  Result(T given) : value_(std::move(given)) {}
  Result(const Error& error) : ResultBase(error) {}
  Result(const Result&) requires std::is_trivially_copyable_v<T>
  = default;
  Result& operator=(const Result&) requires std::is_trivially_copyable_v<T>
  = default;
  Result(Result&&) noexcept requires std::is_trivially_copyable_v<T>
  = default;
  Result(Result&& other) noexcept : ResultBase(other) {
    if (*this) new (&value_) T(std::move(other.value_));
  }
  ~Result() {
    if (*this) value_.~T();
  }

  T& value() & { return require_value(), value_; }
  const T& value() const& { return require_value(), value_; }
  T value() && { return require_value(), std::move(value_); }
  T& operator*() & { return value(); }
  const T& operator*() const& { return value(); }
  T operator*() && { return std::move(*this).value(); }
  T* operator->() { return &value(); }
  const T* operator->() const { return &value(); }
  T value_or(T other) const { return *this ? value_ : other; }

 private:
  union {
    T value_;
  };
};

template <>
class [[nodiscard]] Result<void> : public ResultBase {
 public:
  Result() = default;
  Result(const Error& error) : ResultBase(error) {}

  void value() const { require_value(); }
};

template <class Signature>
struct StripNoexcept {
  using Type = Signature;
};

template <class Returned, class... Parameters>
struct StripNoexcept<Returned(Parameters...) noexcept> {
  using Type = Returned(Parameters...);
};

template <class Signature>
using WithoutNoexcept = typename StripNoexcept<Signature>::Type;

// The body goes in, and its result comes back in the same place.
template <class Body, class Returned>
i64 run_packet(void* packet, void*) {
  Body body = *static_cast<Body*>(packet);
  if constexpr (std::is_void_v<Returned>) {
    body();
  } else {
    new (packet) Returned(body());
  }
  return 0;
}

template <class Callable, class... Arguments>
auto call_in(u64 domain, const Callable& callable, const Arguments&... arguments) {
  static_assert(std::is_invocable_v<Callable&, Arguments&...>,
                "A domain's call cannot call its first argument with the others.");
  using Returned = std::invoke_result_t<Callable&, Arguments&...>;
  static_assert(
      std::is_trivially_copyable_v<Callable> && (std::is_trivially_copyable_v<Arguments> && ...) &&
          (std::is_void_v<Returned> || std::is_trivially_copyable_v<Returned>),
      "A domain gets and returns copies of bytes, and cannot follow a std::string or the like into "
      "the caller's heap. Put the data in domain.allocate() or a Shared, and pass a pointer.");
  const auto bind = [&] {
    return [own = callable, arguments...]() mutable { return own(arguments...); };
  };
  using Body = decltype(bind());
  using Stored = std::conditional_t<std::is_void_v<Returned>, char, Returned>;
  // NOLINTNEXTLINE(bugprone-sizeof-expression): a result may be a pointer
  constexpr u64 kSize = sizeof(Body) > sizeof(Stored) ? sizeof(Body) : sizeof(Stored);
  static_assert(kSize <= kMaxPacket && alignof(Body) <= 64 && alignof(Stored) <= 64,
                "A call into a domain carries 2 KiB each way. Put more in domain.allocate() or a "
                "Shared, and pass a pointer.");
  // Cleared, so that no old stack travels in the padding.
  alignas(64) unsigned char packet[kSize] = {};
  asm volatile("" : : "r"(packet) : "memory");
  new (packet) Body(bind());
  Error error;
  if (ask(request::Run{domain, address_of(&run_packet<Body, Returned>), address_of(packet), kSize},
          &error) < 0) {
    return Result<Returned>(error);
  }
  if constexpr (std::is_void_v<Returned>) {
    return Result<void>();
  } else if constexpr (std::is_same_v<Returned, bool>) {
    return Result<bool>(packet[0] != 0);
  } else {
    return Result<Returned>(*std::launder(reinterpret_cast<Returned*>(packet)));
  }
}

}  // namespace privbox::monitor
