// SPDX-License-Identifier: MIT
// A host with SYSCALL instructions of its own. Each test starts its own monitor, in a new process.
#include <dlfcn.h>

#include "support.hpp"

namespace {

using AnyCall = long(long, long, long, long, long);
using Protect = long(void*, long, int);

void* open_library(const char* name) {
  return dlopen(std::filesystem::path(PLUGIN).replace_filename(name).c_str(), RTLD_NOW);
}

template <class Function>
Function* find(void* library, const char* name) {
  return reinterpret_cast<Function*>(dlsym(library, name));
}

// Returns the number of the first thing that goes wrong, or 0.
int try_calls(const domain& one, void* library) {
  if (library == nullptr) return 1;
  auto* any_call = find<AnyCall>(library, "any_call");
  void* page = mmap(nullptr, 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  constexpr int kAll = PROT_READ | PROT_WRITE | PROT_EXEC;
  if (any_call(SYS_mprotect, reinterpret_cast<long>(page), 4096, kAll, 0) != -EACCES) return 2;
  if (find<Protect>(library, "protect")(page, 4096, kAll) != -EACCES) return 3;
  if (find<Protect>(library, "protect_with_vectors")(page, 4096, PROT_READ | PROT_EXEC) != 0)
    return 4;
  if (find<long()>(library, "harmless")() != getpid()) return 5;
  if (any_call(SYS_getpid, 0, 0, 0, 0) != getpid()) return 6;

  const int given = *one.share(2);
  if (any_call(SYS_close, given, 0, 0, 0) != 0 || system_call(SYS_dup2, 2, given) != given)
    return 7;
  if (call_from(one, SYS_dup, given) != -EBADF) return 8;

  long action[4] = {reinterpret_cast<long>(&pause)};
  if (any_call(SYS_rt_sigaction, SIGUSR2, reinterpret_cast<long>(action), 0, 8) != 0) return 9;
  system_call(SYS_rt_sigaction, SIGUSR2, 0, action, 8);
  if ((action[1] & SA_ONSTACK) == 0) return 10;

  // The same code once more, as a JIT would have it.
  void* code = reinterpret_cast<void*>(reinterpret_cast<long>(any_call) & -4096);
  if (mprotect(code, 4096, PROT_READ | PROT_EXEC) != 0) return 11;
  return any_call(SYS_mprotect, reinterpret_cast<long>(page), 4096, kAll, 0) != -EACCES ? 12 : 0;
}

// This process has no monitor yet when the statement of a death test runs.
class OwnCalls : public testing::Test {
 protected:
  void SetUp() override {
    GTEST_FLAG_SET(death_test_style, "threadsafe");
    if (in_child([] { return why_no_domains() != nullptr; }) != 0) {
      GTEST_SKIP() << "this machine cannot have domains";
    }
  }
};

TEST_F(OwnCalls, AreHookedInCodeThatIsThereFirst) {
  const auto run = [] {
    void* library = open_library("libdomain_own_calls.so");
    _exit(domain::interception() == domain::Interception::none ? try_calls(make(), library) : 99);
  };
  EXPECT_EXIT(run(), testing::ExitedWithCode(0), "");
}

TEST_F(OwnCalls, AreHookedInCodeThatComesLater) {
  const auto run = [] {
    const domain one = make();
    _exit(try_calls(one, open_library("libdomain_own_calls.so")));
  };
  EXPECT_EXIT(run(), testing::ExitedWithCode(0), "");
}

TEST_F(OwnCalls, ThatCannotBeHookedKeepTheMonitorFromStarting) {
  const auto run = [] {
    open_library("libdomain_unhookable.so");
    make();
  };
  EXPECT_DEATH(run(), "cannot hook. Make it with syscall.*libdomain_unhookable.so");
}

TEST_F(OwnCalls, ThatCannotBeHookedKeepTheirCodeFromLoading) {
  const auto run = [] {
    const domain one = make();
    _exit(open_library("libdomain_unhookable.so") == nullptr ? 0 : 1);
  };
  EXPECT_EXIT(run(), testing::ExitedWithCode(0), "cannot hook");
}

// Nothing shows that these bytes are no table.
TEST_F(OwnCalls, ThatMayBeDataAreRefusedAndNotRewritten) {
  const auto run = [] {
    static constexpr volatile unsigned char kCode[] = {0xb8, SYS_close, 0, 0, 0, 0x0f, 0x05, 0xc3};
    const domain one = make();
    auto* page = static_cast<unsigned char*>(
        mmap(nullptr, 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    std::copy(std::begin(kCode), std::end(kCode), page);
    _exit(mprotect(page, 4096, PROT_READ | PROT_EXEC) != 0 && *page == 0xb8 ? 0 : 1);
  };
  EXPECT_EXIT(run(), testing::ExitedWithCode(0), "cannot hook");
}

}  // namespace
