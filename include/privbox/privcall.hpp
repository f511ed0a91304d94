// SPDX-License-Identifier: MIT
// For C++ code inside a vault. docs/vault.md is the reference.
#pragma once

#include <cstdlib>
#include <cstring>
#include <tuple>

#include "privcall.h"
#include "vault.hpp"

// PRIVCALL_BIND(call, function) makes a function, or a lambda without captures, serve a
// privbox::vault::Call. It sees copies of the arguments, in the vault's own memory.
#define PRIVCALL_BIND(call, ...) PRIVCALL_BIND_NUMBERED(__COUNTER__, call, __VA_ARGS__)

#define PRIVCALL_BIND_NUMBERED(...) PRIVCALL_BIND_AS(__VA_ARGS__)
#define PRIVCALL_BIND_AS(id, call, ...)                                        \
  static long privcall_##id(const uint64_t* privcall_words) noexcept {         \
    return ::privbox::vault::detail::serve(call, __VA_ARGS__, privcall_words); \
  }                                                                            \
  PRIVCALL_REGISTER(id, ::privbox::vault::detail::number_of(call), privcall_##id)

namespace privbox::vault::detail {

// Each argument is read from ring 3 once, before the function runs.
template <class T>
class Argument {
 public:
  int copy_in(const uint64_t*& word) {
    const uint64_t bits = *word++;
    if constexpr (std::is_same_v<T, bool>) {
      value_ = bits != 0;
    } else if constexpr (Wire<T>::kByValue) {
      std::memcpy(&value_, &bits, sizeof value_);
    } else {
      return privbox_copy_in(&value_, {bits}, sizeof value_);
    }
    return 0;
  }

  const T& get() const { return value_; }
  int copy_out() const { return 0; }

 private:
  T value_{};
};

template <class T>
class Argument<std::span<T>> {
 public:
  Argument() = default;
  Argument(const Argument&) = delete;
  Argument& operator=(const Argument&) = delete;
  ~Argument() {
    if (bytes_ != small_) std::free(bytes_);
  }

  // A span that is written is copied in as well, so that what stays unwritten leaks nothing.
  int copy_in(const uint64_t*& word) {
    origin_ = {*word++};
    if (__builtin_mul_overflow(*word++, sizeof(T), &size_)) return -ENOMEM;
    if (size_ > sizeof small_) bytes_ = std::aligned_alloc(alignof(T), size_);
    if (bytes_ == nullptr) return -ENOMEM;
    return size_ != 0 ? privbox_copy_in(bytes_, origin_, size_) : 0;
  }

  std::span<T> get() const { return {static_cast<T*>(bytes_), size_ / sizeof(T)}; }

  int copy_out() const {
    return std::is_const_v<T> || size_ == 0 ? 0 : privbox_copy_out(origin_, bytes_, size_);
  }

 private:
  alignas(T) unsigned char small_[256];
  void* bytes_ = small_;
  std::size_t size_ = 0;
  privbox_user_ptr origin_{};
};

template <class Result, class Function, class... Arguments>
long run(const Function& function, const uint64_t* words, Arguments&... arguments) {
  [[maybe_unused]] const uint64_t* next = words;
  int error = 0;
  if (!(((error = arguments.copy_in(next)) == 0) && ...)) return error;
  uint32_t bits = 0;
  if constexpr (std::is_void_v<Result>) {
    function(arguments.get()...);
  } else {
    const Result result = function(arguments.get()...);
    if constexpr (kFitsRegister<Result>) {
      std::memcpy(&bits, &result, sizeof result);
    } else {
      error = privbox_copy_out({words[5]}, &result, sizeof result);
    }
  }
  if (error != 0 || !(((error = arguments.copy_out()) == 0) && ...)) return error;
  return bits;
}

template <unsigned kNumber, class Result, class... Parameters, class Function>
long serve(Call<kNumber, Result(Parameters...)> /*call*/, const Function& function,
           const uint64_t* words) noexcept {
  static_assert(std::is_invocable_r_v<Result, Function, Parameters...>,
                "PRIVCALL_BIND needs a function with the parameters and the result of the Call.");
  std::tuple<Argument<Parameters>...> arguments;
  const auto body = [&](auto&... each) { return run<Result>(function, words, each...); };
#ifdef __cpp_exceptions
  // What the exception says stays inside, since it may quote a secret.
  try {
    return std::apply(body, arguments);
  } catch (...) {
    return -ECANCELED;
  }
#else
  return std::apply(body, arguments);
#endif
}

template <unsigned kNumber, class Signature>
constexpr unsigned number_of(Call<kNumber, Signature> /*call*/) {
  return kNumber;
}

}  // namespace privbox::vault::detail
