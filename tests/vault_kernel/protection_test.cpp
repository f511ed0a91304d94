// SPDX-License-Identifier: MIT
// What keeps speculation from a box and a vault. test_protection.py boots the CPU for each test.
#include <sys/prctl.h>

#include <thread>

#include "support.hpp"

namespace vault_test {
namespace {

constexpr uint64_t some_twin = 0x100000000;

bool process_has_barriers() {
  return read_file("/proc/self/privbox").find("predictors_apart: 1\n") != std::string::npos;
}

bool thread_is_apart() {
  return prctl(PR_GET_SPECULATION_CTRL, PR_SPEC_INDIRECT_BRANCH, 0, 0, 0) ==
         (PR_SPEC_PRCTL | PR_SPEC_FORCE_DISABLE);
}

// In a thread that is older than the box or the vault, and so inherits nothing from its maker.
void expect_protection(bool apart, const std::function<void()>& make,
                       const std::function<void()>& run) {
  ASSERT_FALSE(process_has_barriers());
  std::atomic<bool> made = false;
  std::thread older([&] {
    made.wait(false);
    run();
    EXPECT_EQ(thread_is_apart(), apart);
  });
  make();
  EXPECT_EQ(process_has_barriers(), apart);
  made = true;
  made.notify_one();
  older.join();
  EXPECT_EQ(in_child([=] { EXPECT_EQ(process_has_barriers(), apart); }), 0);
}

void expect_both(bool apart) {
  const auto box = [=] {
    uint32_t entry = 0;
    expect_protection(
        apart, [&] { entry = Box().add(nothing); },
        [&] { EXPECT_EQ(Box::run(entry).r15, ring0_cs); });
  };
  const auto vault = [=] {
    expect_protection(apart, open_vault, [] {
      ASSERT_EQ(attach(), 0);
      EXPECT_EQ(ask(Call::ring), 2);
    });
  };
  EXPECT_EQ(in_child(box), 0);
  EXPECT_EQ(in_child(vault), 0);
}

TEST(Predictors, DISABLED_AreApart) { expect_both(true); }

TEST(Predictors, DISABLED_AreShared) { expect_both(false); }

VAULT_TEST(Predictors, DISABLED_CannotBeParted) {
  for (const Result& result : {create(some_twin), create_vault(fixture_image())}) {
    EXPECT_EQ(result.error, EOPNOTSUPP);
    std::puts(result.reason.c_str());
  }
  std::fflush(stdout);
}

VAULT_TEST(Meltdown, DISABLED_RefusesAVaultWithoutPti) {
  const Result result = create_vault(fixture_image());
  EXPECT_EQ(result.error, EOPNOTSUPP);
  EXPECT_TRUE(result.reason.ends_with("boot with pti=on")) << result.reason;
}

// The host looks for the secret in the page tables of this ring 3.
VAULT_TEST(Meltdown, DISABLED_SpinsAfterAPrivcall) {
  open_vault();
  ASSERT_TRUE(vault_keeps_secret());
  std::printf("secret at %#llx\n", status().window + FIXTURE_SECRET);
  std::fflush(stdout);
  asm volatile("mov $0x5eed5eed, %%ebx; 1: jmp 1b" : : : "rbx");
}

}  // namespace
}  // namespace vault_test
