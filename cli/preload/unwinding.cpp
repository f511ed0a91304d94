// SPDX-License-Identifier: MIT
// A preloaded library has a C++ runtime of its own, but the program's exceptions and cancellations
// pass through its frames too. The program's unwinder need not be GCC's, so these go to the
// program's runtime where it has one. The linker's --wrap sends them here.
#include <dlfcn.h>
#include <unwind.h>

#include "next.hpp"

using Personality = _Unwind_Reason_Code(int, _Unwind_Action, _Unwind_Exception_Class,
                                        _Unwind_Exception*, _Unwind_Context*);
using Resume = void(_Unwind_Exception*);

Personality own_personality asm("__real___gxx_personality_v0");
Personality either_personality asm("__wrap___gxx_personality_v0");
Resume own_resume asm("__real__Unwind_Resume");
Resume either_resume asm("__wrap__Unwind_Resume");

namespace {

constinit Personality* program_personality = nullptr;
constinit Resume* program_resume = nullptr;
constinit thread_local bool program_unwinds [[gnu::tls_model("initial-exec")]] = false;

[[gnu::constructor]] void find_program_runtime() {
  using privbox::preload::find_next;
  program_personality = reinterpret_cast<Personality*>(find_next("__gxx_personality_v0"));
  program_resume = reinterpret_cast<Resume*>(find_next("_Unwind_Resume"));
  find_next("abort");  // A lookup that succeeds takes dlerror's message away.
  // Our copy can serve the libgcc_s that glibc loads for a cancellation, once it has filled in its
  // table of registers.
  _Unwind_Backtrace([](_Unwind_Context*, void*) { return _URC_END_OF_STACK; }, nullptr);
}

bool is_own_code(void* address) {
  dl_find_object own{};
  _dl_find_object(reinterpret_cast<void*>(&is_own_code), &own);
  return address >= own.dlfo_map_start && address < own.dlfo_map_end;
}

}  // namespace

_Unwind_Reason_Code either_personality(int version, _Unwind_Action actions,
                                       _Unwind_Exception_Class kind, _Unwind_Exception* exception,
                                       _Unwind_Context* context) {
  program_unwinds = program_personality != nullptr && program_resume != nullptr &&
                    !is_own_code(__builtin_return_address(0));
  return (program_unwinds ? program_personality : own_personality)(version, actions, kind,
                                                                   exception, context);
}

void either_resume(_Unwind_Exception* exception) {
  (program_unwinds ? program_resume : own_resume)(exception);
}
