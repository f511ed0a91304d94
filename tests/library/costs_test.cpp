// SPDX-License-Identifier: MIT
// What ordinary programs do must not cost a side exit, a translation or a mapping each time.
#include <dlfcn.h>
#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <fstream>
#include <iterator>
#include <vector>

#include "../../jit/discover/instruction.hpp"
#include "support.hpp"

extern "C" {
int call_through_slot();
int call_through_stub();
int gives_two();
int call_indexed(long base, int index);
extern int (*read_only_slot)();
extern const char stub_page[];
extern const char constant_pages[];
long run_by_children();
}

asm(R"(
.text
call_through_slot:
  call *read_only_slot(%rip)
  ret
call_through_stub:
  call stub_page
  ret
call_indexed:
  mov %esi, %eax
  call *(%rdi, %rax)
  ret
gives_one:
  mov $1, %eax
  ret
gives_two:
  mov $2, %eax
  ret
run_by_children:
  xor %eax, %eax
  .rept 8
  lea 1f(%rip), %rcx
  jmp *%rcx
1:inc %rax
  .endr
  ret
.section stub_text, "ax", @progbits
.p2align 12
stub_page:
  jmp *read_only_slot(%rip)
.p2align 12
.section .data.rel.ro, "aw"
.p2align 12
read_only_slot:
  .quad gives_one
.p2align 12
.section .rodata
.p2align 12
constant_pages:
  .fill 16 * 4096, 1, 1
.text
)");

namespace {

constexpr long kPage = 4096;

std::uint64_t translated() { return privbox::stats().translated_bytes; }

template <class Body>
void in_child(Body body) {
  EXPECT_EQ(0, status_of([&] { return body(), testing::Test::HasFailure(); }));
}

int flip_bits() {
  std::array<long, 4> words{};
  int were_set = 0;
  for (long number = -128; number < 128; ++number) {
    asm volatile(R"(
      lock bts %q1, (%2); adc $0, %0
      bt %k1, (%2); adc $0, %0
      lock btr %w1, (%2); adc $0, %0
      btc %q1, (%2); adc $0, %0)"
                 : "+&r"(were_set)
                 : "r"(number), "r"(&words[2])
                 : "memory");
  }
  return is_boxed() && std::ranges::count(words, -1) == 4 ? were_set : -1;
}

TEST(Costs, BitStringsStayInTheBox) {
  EXPECT_EQ(privbox::boxed<flip_bits>(), 512);
  EXPECT_LT(side_exits_of(privbox::boxed<flip_bits>), 256U);
}

// As a compressor's window does once it has moved on by more than its own address.
long sum_from_negative_base(const unsigned char* low, int count) {
  const long base = reinterpret_cast<long>(low) - INT32_MAX;
  long sum = 0;
  while (count-- > 0) {
    asm volatile("mov %k2, %%eax; movzbl (%1, %%rax), %%eax; add %%rax, %0"
                 : "+r"(sum)
                 : "r"(base), "r"(INT32_MAX)
                 : "rax", "memory");
  }
  return is_boxed() ? sum : -1;
}

void* low_page() {
  return mmap(nullptr, kPage, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_32BIT, -1,
              0);
}

TEST(Costs, ABranchThroughANegativeBaseStaysInTheBox) {
  auto* slot = new (low_page()) decltype(&gives_two)(gives_two);
  privbox::invoke([slot] {
    EXPECT_EQ(call_indexed(reinterpret_cast<long>(slot) - INT32_MAX, INT32_MAX), 2);
    EXPECT_TRUE(is_boxed());
  });
}

TEST(Costs, ANegativeBaseWithAValidAddressSoonStaysInTheBox) {
  in_child([] {
    auto* low = static_cast<unsigned char*>(low_page());
    *low = 3;
    const auto sum = [low] {
      EXPECT_EQ(privbox::boxed<sum_from_negative_base>(low, 20000), 60000);
    };
    const std::uint64_t exits = side_exits_of(sum);
    EXPECT_GT(exits, 100U);
    EXPECT_LT(exits, 5000U);
  });
}

long run_xtest() {
  long flags = 0;
  long kept = 0;
  asm volatile("mov $127, %%eax; add $1, %%al; stc; xtest; mov %%rax, %1; lahf; seto %%al"
               : "=&a"(flags), "=r"(kept));
  return is_boxed() && kept == 128 ? flags : -1;
}

// No transaction is open, so the answer is known on a CPU that has none, too.
TEST(Costs, XtestStaysInTheBox) {
  in_child([] {
    privbox::jit::cpu_has_transactions = true;
    // Through a pointer, or start-up would have translated it already.
    const auto flags_after_xtest = [] { return privbox::invoke(hidden(&run_xtest)); };
    EXPECT_EQ(flags_after_xtest(), 0x4200);
    if (!optimises_at_once()) {
      EXPECT_EQ(side_exits_of(flags_after_xtest), 0U);
    }
  });
}

int call_in(void* library, const char* name) {
  int own_ring = -1;
  const int answer = reinterpret_cast<int (*)(int*)>(dlsym(library, name))(&own_ring);
  return own_ring == ring() ? answer : -1;
}

// How many of the turns made the box grow.
template <class Turn>
int growths_in(int turns, Turn turn) {
  int growths = 0;
  for (int count = 0; count < turns && !testing::Test::HasFailure(); ++count) {
    const std::uint64_t before = translated();
    turn(count);
    growths += translated() != before ? 1 : 0;
  }
  EXPECT_TRUE(is_boxed());
  return growths;
}

// The host makes enough turns to use up the thunks, if each took new ones.
TEST(Costs, PlugInsThatComeBackAreNotTranslatedAgain) {
  const int turns = wants_ring_0() ? 60 : 4000;
  const auto turn = [](int count) {
    void* library = dlopen(count % 2 == 0 ? PLUGIN_1 : PLUGIN_2, RTLD_NOW);
    EXPECT_EQ(call_in(library, "answer"), 1 + count % 2);
    dlclose(library);
  };
  in_child([&] { EXPECT_LT(privbox::invoke([&] { return growths_in(turns, turn); }), 25); });
}

// The user's bytes and place stay the same, while its slot or the code behind it changes.
TEST(Costs, APlugInThatComesBackCallsWhatIsThereNow) {
  const auto turn = [](int count) {
    const int first = count % 2;
    const int global = count / 2 % 2;
    std::array<void*, 2> libraries{};
    for (const int place : {0, 1}) {
      libraries[place] = dlopen(place == first ? PLUGIN_1 : PLUGIN_2,
                                RTLD_NOW | (place == global ? RTLD_GLOBAL : RTLD_LOCAL));
    }
    void* user = dlopen(PLUGIN_USER, RTLD_NOW);
    EXPECT_EQ(call_in(user, "ask"), global == first ? 11 : 12) << count;
    for (void* library : {user, libraries[1], libraries[0]}) dlclose(library);
  };
  in_child([&] { EXPECT_LT(privbox::invoke([&] { return growths_in(48, turn); }), 30); });
}

TEST(Costs, ADlcloseThatUnloadsNothingDropsNothing) {
  in_child([] {
    void* library = dlopen(PLUGIN_1, RTLD_NOW);
    const auto turn = [library](int count) {
      EXPECT_EQ(call_in(library, "answer"), 1 + count);  // it counts its calls
      dlclose(dlopen(PLUGIN_1, RTLD_NOW));
    };
    EXPECT_LT(privbox::invoke([&] { return growths_in(40, turn); }), 20);
  });
}

TEST(Costs, PlugInsThatNeverComeBackDoNotFillTheBox) {
  if (wants_ring_0()) GTEST_SKIP() << "thousands of loads take too long under emulation";
  const auto turn = [](int /*count*/) {
    void* library = dlopen(PLUGIN_1, RTLD_NOW);
    Dl_info place{};
    dladdr(dlsym(library, "answer"), &place);
    EXPECT_EQ(call_in(library, "answer"), 1);
    dlclose(library);
    EXPECT_NE(mmap(place.dli_fbase, kPage, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), nullptr);
  };
  in_child([&] {
    privbox::invoke([&] {
      while (growths_in(50, turn) > 25) ASSERT_LT(translated(), 64U << 20);
    });
  });
}

void allow_writes(const void* page, int more = 0) {
  ASSERT_EQ(mprotect(const_cast<void*>(page), kPage, PROT_READ | PROT_WRITE | more), 0);
}

TEST(Costs, PagesThatNoTranslationHasReadChangeForNothing) {
  const auto turn = [](int count) { allow_writes(constant_pages + kPage * count); };
  in_child([&] { EXPECT_LT(privbox::invoke([&] { return growths_in(16, turn); }), 8); });
}

TEST(Costs, ASlotOrAStubThatATranslationHasReadIsNoticedToChange) {
  for (int (*const caller)() : {call_through_slot, call_through_stub}) {
    in_child([caller] {
      privbox::invoke([caller] {
        EXPECT_EQ(caller(), 1);
        allow_writes(&read_only_slot);
        read_only_slot = gives_two;
        EXPECT_EQ(caller(), 2);
      });
    });
  }
  in_child([] {
    privbox::invoke([] {
      EXPECT_EQ(call_through_stub(), 1);
      allow_writes(stub_page, PROT_EXEC);
      std::ranges::copy(std::array{0xb8, 3, 0, 0, 0, 0xc3}, hidden(const_cast<char*>(stub_page)));
      EXPECT_EQ(call_through_stub(), 3);
    });
  });
}

long count_mappings() {
  std::ifstream maps("/proc/self/maps");
  return std::count(std::istreambuf_iterator<char>(maps), {}, '\n');
}

// A process runs out of mappings before it runs out of anything else that a thread needs.
TEST(Costs, ThousandsOfThreadsTakeNoMoreMappingsThanNatively) {
  static std::atomic<int> boxed;
  static std::array<int, 2> ends;
  const auto start = [](std::vector<pthread_t>& threads, int count) {
    pthread_attr_t small;
    pthread_attr_init(&small);
    pthread_attr_setstacksize(&small, 16 * kPage);
    const auto wait_in_box = [](void* unused) {
      privbox::invoke([] {
        boxed += is_boxed() ? 1 : 1 << 16;
        char byte = 0;
        EXPECT_EQ(read(ends[0], &byte, 1), 0);
      });
      return unused;
    };
    const long before = count_mappings();
    while (count-- != 0) {
      ASSERT_EQ(pthread_create(&threads.emplace_back(), &small, wait_in_box, nullptr), 0);
    }
    while (boxed < std::ssize(threads)) usleep(1000);
    EXPECT_EQ(boxed, std::ssize(threads));
    if (threads.size() > 1024) {
      EXPECT_LT(count_mappings() - before, 2 * 300 + 50);
    }
  };
  in_child([&] {
    // The second round takes the stacks that the first gave back.
    for (int round = 0; round < (wants_ring_0() ? 1 : 2); ++round) {
      std::vector<pthread_t> threads;
      boxed = 0;
      ASSERT_EQ(pipe(ends.data()), 0);
      start(threads, 1024);
      start(threads, 300);
      close(ends[1]);
      for (const pthread_t thread : threads) pthread_join(thread, nullptr);
    }
  });
}

// As an exit status.
int pages_translated_by_child(long (*work)()) {
  return WEXITSTATUS(status_of([work] {
    const std::uint64_t before = translated();
    const bool is_right = work() == 8 && is_boxed();
    return is_right ? std::min<int>(static_cast<int>((translated() - before) / kPage), 200) : 255;
  }));
}

TEST(Costs, AChildKeepsItsParentsTranslations) {
  if (optimises_at_once()) GTEST_SKIP() << "each child optimises for itself";
  in_child([] {
    privbox::invoke([] {
      EXPECT_EQ(run_by_children(), 8);
      EXPECT_LT(pages_translated_by_child(hidden(&run_by_children)), 8);
    });
  });
}

TEST(Costs, WhatEachChildNeedsIsTranslatedOnceForAll) {
  if (optimises_at_once()) GTEST_SKIP() << "each child optimises for itself";
  in_child([] {
    privbox::invoke([] {
      std::array<int, 8> pages{};
      for (int& count : pages) count = pages_translated_by_child(hidden(&run_by_children));
      EXPECT_GE(pages.front(), 8);
      EXPECT_EQ(pages.back(), 0);
    });
  });
}

}  // namespace
