// SPDX-License-Identifier: MIT
// Runs a function in a box. docs/library.md is the reference.
#pragma once

#if !defined(__linux__) || !defined(__x86_64__) || defined(__ILP32__)
#error "Privbox needs Linux on x86-64."
#endif

#include <functional>
#include <type_traits>
#include <utility>

#include "marker.h"

#ifdef PRIVBOX_MODULE
#include "../../jit/runtime/interface/module_scopes.hpp"
#else
#include "../../jit/runtime/interface/scopes.hpp"
#include "../../jit/runtime/interface/turns.hpp"
#endif

// With privbox::compiled, the runtime comes from the library instead.
#ifndef PRIVBOX_COMPILED
#if __cplusplus < 202002L
#error "Privbox's runtime needs C++20. From C++17, link privbox::compiled."
#endif
#ifndef __cpp_exceptions
#error "Privbox's runtime needs exceptions. Link privbox::compiled in place of privbox::privbox."
#endif
// Qt and X11 define these.
#pragma push_macro("emit")
#pragma push_macro("signals")
#pragma push_macro("slots")
#pragma push_macro("Bool")
#undef emit
#undef signals
#undef slots
#undef Bool
#include "../../jit/runtime/start/services_impl.hpp"
#pragma pop_macro("Bool")
#pragma pop_macro("slots")
#pragma pop_macro("signals")
#pragma pop_macro("emit")
#endif

namespace privbox {

namespace detail {

// Naming this in a function makes start-up translate the body. Exported, it would keep a shared
// library from being unloaded.
template <class Body>
[[gnu::visibility("hidden")]] inline const bool translated =
    jit::prepare_or_end(jit::address_of(&jit::run_boxed<Body>));

template <class Body>
decltype(auto) run(Body body) {
  static_cast<void>(&translated<Body>);
  return jit::run_boxed(body);
}

template <auto kFunction, class Signature = decltype(kFunction)>
struct Tagged {
  static_assert(!std::is_member_pointer_v<Signature>,
                "privbox::boxed takes a free or static function. For a member, write "
                "privbox::invoke([&] { return object.member(arguments); }).");
  static_assert(std::is_member_pointer_v<Signature>,
                "privbox::boxed takes a function with fixed parameters. For a lambda, a function "
                "object or a function with `...`, write privbox::invoke(callable, arguments...).");
  static int call(...);
};

template <auto kFunction, class Result, class... Parameters>
struct TaggedFunction {
  static_assert(!std::is_same_v<std::integral_constant<decltype(kFunction), kFunction>,
                                std::integral_constant<decltype(kFunction), nullptr>>,
                "privbox::boxed takes a function, not a null pointer. For one chosen at run time, "
                "write privbox::invoke(pointer, arguments...).");
  static_assert((std::is_move_constructible_v<Parameters> && ...),
                "privbox::boxed has to move each parameter on. For one that cannot be moved, write "
                "privbox::invoke([&] { return function(Type{...}); }).");

  static Result call(Parameters... arguments) {
    return run([&]() -> Result { return kFunction(std::forward<Parameters>(arguments)...); });
  }
};

template <auto kFunction, class Result, class... Parameters>
struct Tagged<kFunction, Result (*)(Parameters...)>
    : TaggedFunction<kFunction, Result, Parameters...> {};

template <auto kFunction, class Result, class... Parameters>
struct Tagged<kFunction, Result (*)(Parameters...) noexcept> {
  static Result call(Parameters... arguments) noexcept {
    return TaggedFunction<kFunction, Result, Parameters...>::call(
        std::forward<Parameters>(arguments)...);
  }
};

}  // namespace detail

// A function with the signature of kFunction that runs it in the box.
template <auto kFunction>
inline constexpr auto& boxed = detail::Tagged<kFunction>::call;

// As std::invoke, in the box.
template <class Callable, class... Arguments>
decltype(auto) invoke(Callable&& callable, Arguments&&... arguments) {
  static_assert(std::is_invocable_v<Callable, Arguments...>,
                "privbox::invoke cannot call its first argument with the others. Write "
                "privbox::invoke(callable, arguments...), with arguments that the callable takes.");
  return detail::run([&]() -> decltype(auto) {
    return std::invoke(std::forward<Callable>(callable), std::forward<Arguments>(arguments)...);
  });
}

// As std::invoke, natively. A thread that was boxed goes back into the box afterwards.
template <class Callable, class... Arguments>
decltype(auto) outside(Callable&& callable, Arguments&&... arguments) {
  static_assert(std::is_invocable_v<Callable, Arguments...>,
                "privbox::outside takes the work, not its result. Write "
                "privbox::outside([&] { return work(); }).");
  return jit::run_natively<jit::kLeaveOutside>([&]() -> decltype(auto) {
    return std::invoke(std::forward<Callable>(callable), std::forward<Arguments>(arguments)...);
  });
}

// Whether the caller is running as translated code.
[[gnu::always_inline]] inline bool inside() { return jit::in_box(); }

using jit::Mode;
using jit::Stats;

// How boxed functions run in this process now: off, user or kernel.
inline Mode mode() {
  return jit::run_natively([] { return jit::current_mode(); });
}

// Of the whole process so far.
inline Stats stats() {
  return jit::run_natively([] { return jit::current_statistics(); });
}

// Saves all the code translated so far, for `privbox verify`. Returns 0 or -errno: -ENODATA if the
// process has no box.
inline int save_image(const char* path) {
  return jit::run_natively([path] { return jit::save_images(path); });
}

}  // namespace privbox
