// SPDX-License-Identifier: MIT
// Keeps secrets, and the code that uses them, in ring 2. docs/vault.md is the reference.
#pragma once

#include <cerrno>
#include <cstdio>
#include <exception>
#include <span>
#include <type_traits>
#include <utility>

#include "vault.h"

namespace privbox::vault {

using Program = privbox_vault_program;

// A vault could not be created, or a privcall could not be made.
class Error : public std::exception {
 public:
  Error(int code, const char* text) : code_(code) {
    for (std::size_t at = 0; at + 1 < sizeof text_ && text[at] != '\0'; ++at) text_[at] = text[at];
  }

  // An errno value.
  int code() const noexcept { return code_; }
  const char* what() const noexcept override { return text_; }

 private:
  int code_;
  char text_[384]{};
};

namespace detail {

[[noreturn]] inline void fail([[maybe_unused]] long code, const char* text) {
#ifdef __cpp_exceptions
  throw Error(static_cast<int>(code), text);
#else
  std::fprintf(stderr, "privbox: %s\n", text);
  std::terminate();
#endif
}

template <class T>
inline constexpr bool kIsNumber = std::is_arithmetic_v<T> || std::is_enum_v<T>;

// Means the same on both sides, and has no padding through which the vault's stack could leak.
template <class T>
inline constexpr bool kIsPlainData =
    !std::is_pointer_v<T> && !std::is_member_pointer_v<T> && !requires {
  typename T::pointer;
}
&&(std::has_unique_object_representations_v<T> || std::is_same_v<T, float> ||
   std::is_same_v<T, double>);

template <class T>
inline constexpr bool kIsPlainData<const T> = kIsPlainData<T>;

template <class T>
constexpr bool hides_pointer_or_bool();

// Between braces, this initialises any member: the member's first number, if it has parts.
template <std::size_t>
struct AnyScalar {
  template <class T, class = std::enable_if_t<std::is_scalar_v<T>>>
  operator T() const;
};

// Initialises only a member that is a pointer or a bool, or holds one, or an array of such.
struct PointerOrBool {
  template <class T,
            class = std::enable_if_t<std::is_pointer_v<T> || std::is_member_pointer_v<T> ||
                                     std::is_same_v<T, bool> || hides_pointer_or_bool<T>()>>
  operator T() const;
};

#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wmissing-braces"
#pragma GCC diagnostic ignored "-Wmissing-field-initializers"
template <class T, std::size_t... kPassed>
constexpr bool search_members(std::index_sequence<kPassed...> /*passed*/) {
  constexpr bool kFound = requires { T{{AnyScalar<kPassed>{}}..., PointerOrBool{}}; };
  constexpr bool kHasMore = requires { T{{AnyScalar<kPassed>{}}..., {AnyScalar<0>{}}}; };
  if constexpr (kFound || !kHasMore) {
    return kFound;
  } else {
    return search_members<T>(std::make_index_sequence<sizeof...(kPassed) + 1>());
  }
}
#pragma GCC diagnostic pop

// Ring 3 chooses every bit, so it could aim such a member at any secret. C++20 can look into a
// struct only by trying to initialise it.
template <class T>
constexpr bool hides_pointer_or_bool() {
  if constexpr (std::is_class_v<T> && std::is_aggregate_v<T>) {
    return search_members<T>(std::index_sequence<>());
  } else {
    return false;
  }
}

template <class T>
struct Inspected {
  static_assert(!hides_pointer_or_bool<std::remove_const_t<T>>(),
                "Ring 3 chooses every bit of a privcall's struct, so it may hold no pointer and no "
                "bool. Use an integer, or pass a std::span beside it.");
};

// How a parameter crosses: a number in a word, other data by its address, a span by two words.
template <class T>
struct Wire : Inspected<T> {
  static_assert(kIsPlainData<T>,
                "A privcall takes numbers, structs without padding or pointers, and std::span of "
                "those. For a pointer or a string, write std::span<const T> or std::span<T>.");
  static constexpr bool kByValue = kIsNumber<T> && sizeof(T) <= sizeof(uint64_t);
  static constexpr int kWords = 1;

  static void pack(uint64_t*& word, const T& value) {
    if constexpr (kByValue) {
      __builtin_memcpy(word++, &value, sizeof value);
    } else {
      *word++ = reinterpret_cast<uintptr_t>(&value);
    }
  }
};

template <class T>
struct Wire<std::span<T>> : Inspected<T> {
  static_assert(kIsPlainData<T> && !std::is_same_v<const T, const bool>,
                "A privcall's std::span holds numbers, or structs without padding or pointers.");
  static constexpr int kWords = 2;

  static void pack(uint64_t*& word, std::span<T> items) {
    *word++ = reinterpret_cast<uintptr_t>(items.data());
    *word++ = items.size();
  }
};

// Such a result shares a register with -errno. Any other is copied to an address in the last word.
template <class T>
inline constexpr bool kFitsRegister = kIsNumber<T> && sizeof(T) <= sizeof(uint32_t);
template <>
inline constexpr bool kFitsRegister<void> = true;

inline uint32_t call(unsigned number, const uint64_t* words) {
  const privbox_vault_outcome outcome = privbox_vault_call(number, words);
  if (outcome.error != 0) fail(outcome.error, privbox_vault_error());
  switch (outcome.value) {
    case -EFAULT: fail(EFAULT, "an argument of the privcall is not accessible memory");
    case -ENOMEM: fail(ENOMEM, "the privcall's arguments do not fit the vault's heap");
    case -ENOSYS: fail(ENOSYS, "the vault has no privcall with this number");
    case -ECANCELED: fail(ECANCELED, "the privcall ended with an exception");
    default: break;
  }
  if (outcome.value < 0) fail(-outcome.value, "the privcall failed");
  return static_cast<uint32_t>(outcome.value);
}

}  // namespace detail

// Gives the process its one vault.
inline void create(const Program& program) {
  if (const int error = privbox_vault_create(&program, 0))
    detail::fail(-error, privbox_vault_error());
}

// Runs the vault's code in ring 3, on any kernel, with no protection at all.
inline void create_unprotected_for_development(const Program& program) {
  if (const int error = privbox_vault_create(&program, PRIVBOX_VAULT_UNPROTECTED_FOR_DEVELOPMENT)) {
    detail::fail(-error, privbox_vault_error());
  }
}

// A privcall's number and type. Declare it in a header that both sides include; the vault defines
// it with PRIVCALL_BIND, and the program calls it like a function.
template <unsigned kNumber, class Signature>
struct Call;

template <unsigned kNumber, class Result, class... Parameters>
struct Call<kNumber, Result(Parameters...)> {
  static_assert(kNumber < PRIVCALL_LIMIT, "A privcall's number is from 0 to 1023.");
  static_assert(std::is_void_v<Result> || detail::kIsPlainData<Result>,
                "A privcall returns a number, or a struct without padding or pointers. For more, "
                "take a std::span<T> and fill it.");
  static_assert((detail::Wire<Parameters>::kWords + ... + !detail::kFitsRegister<Result>) <= 6,
                "A privcall has six words: two for each span, one for each other parameter, and "
                "one for a result above 32 bits. Put the numbers in a struct.");

  Result operator()(Parameters... arguments) const {
    uint64_t words[6]{};
    [[maybe_unused]] uint64_t* next = words;
    (detail::Wire<Parameters>::pack(next, arguments), ...);
    if constexpr (std::is_void_v<Result>) {
      detail::call(kNumber, words);
    } else {
      Result result{};
      if constexpr (!detail::kFitsRegister<Result>) words[5] = reinterpret_cast<uintptr_t>(&result);
      const uint32_t bits = detail::call(kNumber, words);
      if constexpr (detail::kFitsRegister<Result>) __builtin_memcpy(&result, &bits, sizeof result);
      return result;
    }
  }
};

}  // namespace privbox::vault
