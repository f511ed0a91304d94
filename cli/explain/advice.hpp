// SPDX-License-Identifier: MIT
// Why a side exit happens, and what to do about it.
#pragma once

#include <algorithm>
#include <array>
#include <string_view>

namespace privbox::cli {

struct Advice {
  std::string_view kind;
  std::string_view mnemonic;  // a prefix of it; the first row that matches holds
  std::string_view reason;
  std::string_view remedy;
};

inline constexpr const char* kSavedState =
    "the vector state is saved or restored, as the loader does to bind a function lazily";
inline constexpr const char* kBindNow = "link with -Wl,-z,now, or set LD_BIND_NOW=1";

inline constexpr auto kAdvice = std::to_array<Advice>({
    {"finished", "", "the boxed call is over", "if it is frequent, box the loop and not its body"},
    {"outside", "", "privbox::outside was called, or `privbox run` saw the system calls grow rare",
     "if it is frequent, do more work in each privbox::outside"},
    {"instruction", "xsave", kSavedState, kBindNow},
    {"instruction", "xrstor", kSavedState, kBindNow},
    {"instruction", "fxsave", kSavedState, kBindNow},
    {"instruction", "fxrstor", kSavedState, kBindNow},
    {"instruction", "cpuid", "cpuid is not allowed in ring 0", "ask once, and keep the answer"},
    {"instruction", "", "the instruction is not on the verifier's allowlist, so it runs in ring 3",
     "move it out of the loop, or put the code around it in one privbox::outside"},
    {"system_call", "",
     "clone, fork, vfork, rt_sigreturn and arch_prctl are not made through the gate",
     "keep threads and processes in a pool"},
    {"address", "", "a pointer has bit 63 set, so the access is made in ring 3",
     "fix the pointer, or take its tag off first"},
    {"flags", "", "a call passes a value in the flags, so the code was translated again",
     "none needed: it happens once"},
    {"relink", "", "much code ran that was not optimised yet",
     "none needed: these end once the hot code has been optimised"},
    {"debugger", "", "a debugger may have set breakpoints, so the code was checked for them",
     "none needed: these end when it detaches"},
    {"untranslated", "", "the code was reached for the first time, and was translated then",
     "none needed; tag the function with PRIVBOX_MARKER to translate it at start-up"},
    {"foreign", "",
     "code that was made or patched at run time, or a restartable sequence, runs natively",
     "turn the program's own JIT off, or call that code in one privbox::outside"},
    {"signal", "", "a signal handler ran", "take frequent signals through signalfd or timerfd"},
});

inline const Advice& advice_for(std::string_view kind, std::string_view mnemonic) {
  static constexpr Advice kUnknown = {"", "", "this version of privbox does not know the kind",
                                      "use the version that the program was built with"};
  const auto* found = std::ranges::find_if(kAdvice, [&](const Advice& advice) {
    return advice.kind == kind && mnemonic.starts_with(advice.mnemonic);
  });
  return found != kAdvice.end() ? *found : kUnknown;
}

}  // namespace privbox::cli
