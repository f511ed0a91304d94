// SPDX-License-Identifier: MIT
// Creating a vault, calling it, its doors and its faults.
#include <asm/ldt.h>
#include <asm/prctl.h>
#include <cpuid.h>
#include <fcntl.h>
#include <grp.h>
#include <sys/prctl.h>
#include <sys/ptrace.h>
#include <xmmintrin.h>

#include <ctime>
#include <thread>

#include "support.hpp"

namespace vault_test {
namespace {

constexpr uint64_t page = PRIVBOX_VAULT_PAGE;
constexpr uint32_t divide_error = 0, invalid_opcode = 6, page_fault = 14;

VAULT_TEST(Create, ReportsItsState) {
  EXPECT_EQ(status().abi_version, PRIVBOX_VAULT_ABI_VERSION);
  EXPECT_EQ(status().state, PRIVBOX_VAULT_ABSENT);
  EXPECT_EQ(attach(), -ENOENT);
  open_vault();
  EXPECT_EQ(attach(), 0);
  EXPECT_EQ(status().state, PRIVBOX_VAULT_READY);
  EXPECT_EQ(status().threads, 1);
  EXPECT_EQ(status().resident_bytes, page);
  EXPECT_EQ(control(ARCH_PRIVBOX_VAULT_ATTACH, 1), -EINVAL);
  EXPECT_EQ(control(ARCH_PRIVBOX_VAULT_STATUS, 0), -EFAULT);
  EXPECT_EQ(control(0x701f, 0), -EINVAL);
}

VAULT_TEST(Create, OnlyOnce) {
  open_vault();
  EXPECT_EQ(create_vault(fixture_image()).error, EEXIST);
  EXPECT_TRUE(vault_keeps_secret());
}

VAULT_TEST(Create, SaysWhyNotAndCanBeTriedAgain) {
  EXPECT_EQ(create_vault(fixture_image(), 2).error, EPROTO);
  EXPECT_EQ(create_vault(fixture_image(), PRIVBOX_VAULT_ABI_VERSION, 1).error, EINVAL);
  EXPECT_EQ(create_vault(Bytes(7)).reason, "the image is shorter than its header");
  EXPECT_EQ(control(ARCH_PRIVBOX_VAULT_CREATE, 0), -EFAULT);
  privbox_vault_create_args args{PRIVBOX_VAULT_ABI_VERSION, 0, 8, page, 0, 0, {}};
  EXPECT_EQ(control(ARCH_PRIVBOX_VAULT_CREATE, address(&args)), -EFAULT);
  Bytes huge = fixture_image();
  header_of(huge).zero_size = PRIVBOX_VAULT_ROOMS;
  EXPECT_EQ(create_vault(huge).error, E2BIG);

  const Result load = create_vault(Image{{0xf3, 0x0f, 0x1e, 0xfa, 0x48, 0x8b, 0x07}}.bytes());
  EXPECT_EQ(load.error, ENOEXEC);
  EXPECT_EQ(load.offset, 4);
  EXPECT_EQ(load.reason, "a memory operand lacks the prefixes gs and addr32");
  open_vault();
}

VAULT_TEST(Create, NeedsTheGrant) {
  const Sysctl group("privbox_vault_group", "4242");
  EXPECT_EQ(in_child([] {
              become_nobody();
              const Result result = create_vault(fixture_image());
              EXPECT_EQ(result.error, EPERM);
              EXPECT_NE(result.reason.find("kernel.privbox_vault_group"), std::string::npos);
              ASSERT_EQ(unshare(CLONE_NEWUSER), 0);
              EXPECT_EQ(create_vault(fixture_image()).error, EPERM);
            }),
            0);
  EXPECT_EQ(in_child([] {
              ASSERT_EQ(setgid(4242), 0);
              ASSERT_EQ(setuid(65534), 0);
              open_vault();
            }),
            0);
  const Sysctl off("privbox_enabled", "0");
  EXPECT_EQ(create_vault(fixture_image()).error, EPERM);
}

VAULT_TEST(Create, IsRefusedAfterATracerWithoutTheGroup) {
  const Sysctl group("privbox_vault_group", "4242");
  auto* step = shared<std::atomic<int>>();
  const pid_t member = spawn([&] {
    const gid_t granted = 4242;
    ASSERT_EQ(setgroups(1, &granted) | setgid(65534) | setuid(65534), 0);
    prctl(PR_SET_DUMPABLE, 1);
    *step = 1;
    wait_until([&] { return *step == 2; });
    const Result result = create_vault(fixture_image());
    EXPECT_EQ(result.error, EPERM);
    EXPECT_NE(result.reason.find("has traced it"), std::string::npos);
  });
  wait_until([&] { return *step == 1; });
  EXPECT_EQ(in_child([&] {
              become_nobody();
              EXPECT_EQ(ptrace(PTRACE_SEIZE, member, 0, 0), 0);
            }),
            0);
  *step = 2;
  EXPECT_EQ(finish(member), 0);
}

VAULT_TEST(Lockdown, DISABLED_RefusesAVault) {
  EXPECT_EQ(create_vault(fixture_image()).reason, "the kernel is locked down");
}

VAULT_TEST(OldCpu, DISABLED_RefusesAVault) {
  EXPECT_EQ(create_vault(fixture_image()).error, EOPNOTSUPP);
}

long write_ldt_entry(unsigned entry) {
  user_desc descriptor{};
  descriptor.entry_number = entry;
  descriptor.limit = 0xfff;
  descriptor.seg_32bit = 1;
  return static_cast<int>(syscall(SYS_modify_ldt, 1, &descriptor, sizeof descriptor));
}

VAULT_TEST(Create, DoesNotShareTheLdt) {
  EXPECT_EQ(in_child([] {
              EXPECT_EQ(write_ldt_entry(9), 0);
              EXPECT_EQ(create_vault(fixture_image()).error, EBUSY);
            }),
            0);
  open_vault();
  for (const unsigned entry : {0, 1, 2, 9}) EXPECT_EQ(write_ldt_entry(entry), -EBUSY);
  EXPECT_EQ(in_child([] { EXPECT_EQ(write_ldt_entry(1), -EBUSY); }), 0);
  EXPECT_TRUE(vault_keeps_secret());
}

VAULT_TEST(Privcall, RunsInRing2WithItsArguments) {
  open_vault();
  EXPECT_EQ(ask(Call::ring), 2);
  EXPECT_EQ(ask(Call::digits, 1, 2, 3, 4, 5, 6), 123456);
}

VAULT_TEST(Privcall, ABadNumberIsAnError) {
  open_vault();
  for (const uint64_t number : {static_cast<uint64_t>(Call::end), 1UL << 32, ~0UL}) {
    const Answer answer = privcall(static_cast<Call>(number));
    EXPECT_EQ(answer.status, ENOSYS);
    EXPECT_EQ(answer.value, 0);
  }
  EXPECT_TRUE(vault_keeps_secret());
}

VAULT_TEST(Privcall, SeesItsImage) {
  open_vault();
  EXPECT_EQ(ask(Call::peek, FIXTURE_CONSTANTS), constant_word);
  EXPECT_EQ(ask(Call::peek, FIXTURE_DATA), data_word);
  EXPECT_EQ(ask(Call::peek, FIXTURE_ZEROS + FIXTURE_ZERO_SIZE - 8), 0);
  EXPECT_EQ(ask(Call::peek, PRIVBOX_VAULT_FACTS + offsetof(privbox_vault_facts, xcr0)) & 3, 3);
}

VAULT_TEST(Privcall, AnyAddressIsInTheWindow) {
  open_vault();
  for (const uint64_t top : {0x7fffUL, 0x80000000UL, 0xffff8880UL, 0xffffffffUL}) {
    EXPECT_EQ(ask(Call::peek, top << 32 | FIXTURE_DATA), data_word);
  }
}

void expect_scrubbed(uint64_t fault, uint64_t expected_status) {
  open_vault();
  const uint64_t flags = 0x202 | flag_df | flag_ac | flag_nt;
  Registers r{.rax = static_cast<uint64_t>(Call::litter),
              .rcx = 1,
              .rdx = 2,
              .rbx = 3,
              .rbp = 4,
              .rsi = 5,
              .rdi = fault,
              .r8 = 8,
              .r9 = 9,
              .r12 = 12,
              .r13 = 13,
              .r14 = 14,
              .r15 = 15,
              .flags = flags};
  XsaveArea after;
  const uint16_t x87_control = 0x27f;
  uint64_t gs = 0;
  ASSERT_EQ(control(ARCH_SET_GS, 0x1234000), 0);
  _mm_setcsr(0x9fc0);
  asm volatile("fldcw %0" : : "m"(x87_control));
  privcall_with(&r, &after);

  EXPECT_EQ(r.rdx, expected_status);
  EXPECT_EQ(r.rax | r.rcx | r.rsi | r.rdi | r.r8 | r.r9 | r.r10 | r.r11, 0);
  EXPECT_EQ((std::array{r.rbx, r.rbp, r.r12, r.r13, r.r14, r.r15}),
            (std::array<uint64_t, 6>{3, 4, 12, 13, 14, 15}));
  EXPECT_EQ(r.flags, flags);
  EXPECT_FALSE(shows_secret(after));
  const auto& legacy = reinterpret_cast<const _libc_fpstate&>(after);
  EXPECT_EQ(legacy.cwd, x87_control);
  EXPECT_EQ(legacy.ftw, 0);
  EXPECT_EQ(_mm_getcsr(), 0x9fc0);
  ASSERT_EQ(control(ARCH_GET_GS, address(&gs)), 0);
  EXPECT_EQ(gs, 0x1234000);
}

VAULT_TEST(Privcall, ScrubsItsRegisters) { expect_scrubbed(0, 0); }
VAULT_TEST(Privcall, ScrubsItsRegistersAfterAFault) { expect_scrubbed(1, EFAULT); }

// The way in keeps no vector register, so what ring 3 put there stands for what the vault would.
TEST(Privcall, ScrubsTheRegistersOfAvx512) {
  if (!__builtin_cpu_supports("avx512f")) GTEST_SKIP() << "this CPU has no AVX-512";
  test_in_child([] {
    open_vault();
    ASSERT_EQ(ask(Call::ring), 2);
    auto value = static_cast<uint64_t>(Call::ring);
    std::array<uint64_t, 17> left{1};
    asm volatile(R"(
        vpternlogd $255, %%zmm1, %%zmm1, %%zmm1; vmovdqa64 %%zmm1, %%zmm31; kxnorw %%k7, %%k7, %%k7
        sub $128, %%rsp; lcall *fixture_gate(%%rip); add $128, %%rsp
        vmovdqu64 %%zmm1, (%%rbx); vmovdqu64 %%zmm31, 64(%%rbx); kmovw %%k7, 128(%%rbx))"
                 : "+a"(value)
                 : "b"(left.data())
                 : "rcx", "rdx", "rsi", "rdi", "r8", "r9", "r10", "r11", "xmm1", "memory");
    EXPECT_EQ(value, 2);
    EXPECT_EQ(left, decltype(left){});
  });
}

VAULT_TEST(Privcall, Ring3CannotSetItsArithmetic) {
  open_vault();
  const uint16_t x87_control = 0xc7f;
  _mm_setcsr(0xffc0);
  asm volatile("fldcw %0; fld1" : : "m"(x87_control));
  EXPECT_EQ(ask(Call::controls), 0x0000'037f'00001f80);
}

VAULT_TEST(Privcall, NeedsNoStackOfRing3) {
  open_vault();
  auto value = static_cast<uint64_t>(Call::ring);
  asm volatile("mov %%rsp, %%rbx; xor %%esp, %%esp; lcall *fixture_gate(%%rip); mov %%rbx, %%rsp"
               : "+a"(value)
               :
               : "rbx", "rcx", "rdx", "rsi", "rdi", "r8", "r9", "r10", "r11", "memory");
  EXPECT_EQ(value, 2);
}

VAULT_TEST(Privcall, WithoutAttachingIsASignal) {
  open_vault();
  const int ended = in_child([] { std::thread([] { privcall(Call::ring); }).join(); });
  EXPECT_TRUE(WTERMSIG(ended) == SIGSEGV || WTERMSIG(ended) == SIGBUS) << ended;
}

VAULT_TEST(Copy, MovesBytesBothWaysThroughFaults) {
  open_vault();
  const size_t size = 5 * page + 3;
  Bytes from(size);
  for (size_t i = 0; i < size; i++) from[i] = i % 251;
  auto* to = static_cast<uint8_t*>(map_pages(6));
  EXPECT_EQ(ask(Call::copy_in, FIXTURE_ZEROS + 1, address(from.data()), size), 0);
  EXPECT_EQ(ask(Call::copy_out, address(to), FIXTURE_ZEROS + 1, size), 0);
  EXPECT_EQ(Bytes(to, to + size), from);
  EXPECT_EQ(ask(Call::copy_in, FIXTURE_ZEROS + 1, address(map_pages(1)), 8), 0);
  EXPECT_EQ(ask(Call::peek, FIXTURE_ZEROS + 1), 0);
  EXPECT_EQ(ask(Call::copy_in, 0, 0, 0), 0);
}

VAULT_TEST(Copy, ABadPointerIsAnError) {
  open_vault();
  const uint64_t good = address(map_pages(2));
  ASSERT_EQ(munmap(reinterpret_cast<void*>(good + page), page), 0);
  const std::vector<std::pair<uint64_t, uint64_t>> ranges{
      {0, 8},           {good + page - 4, 8},    {status().window + FIXTURE_SECRET, 8},
      {1UL << 62, 8},   {0xfffffe0000000000, 8}, {0xffffffffff600000, 8},
      {good, ~0UL - 8}, {good, 1UL << 63},       {address(map_pages(1, PROT_NONE)), 1}};
  for (const auto& [start, size] : ranges) {
    EXPECT_EQ(ask(Call::copy_in, FIXTURE_ZEROS, start, size), -EFAULT) << start;
    EXPECT_EQ(ask(Call::copy_out, start, FIXTURE_ZEROS, size), -EFAULT) << start;
  }
  EXPECT_EQ(ask(Call::copy_out, address(map_pages(1, PROT_READ)), FIXTURE_ZEROS, 1), -EFAULT);
  EXPECT_TRUE(vault_keeps_secret());
}

VAULT_TEST(Copy, ObeysProtectionKeys) {
  open_vault();
  const int key = pkey_alloc(0, 0);
  if (key < 0) GTEST_SKIP() << "the CPU has no protection keys";
  void* buffer = map_pages(1);
  ASSERT_EQ(pkey_mprotect(buffer, page, PROT_READ | PROT_WRITE, key), 0);
  EXPECT_EQ(ask(Call::copy_out, address(buffer), FIXTURE_DATA, 8), 0);
  pkey_set(key, PKEY_DISABLE_WRITE);
  EXPECT_EQ(ask(Call::copy_in, FIXTURE_ZEROS, address(buffer), 8), 0);
  EXPECT_EQ(ask(Call::copy_out, address(buffer), FIXTURE_DATA, 8), -EFAULT);
  pkey_set(key, PKEY_DISABLE_ACCESS);
  EXPECT_EQ(ask(Call::copy_in, FIXTURE_ZEROS, address(buffer), 8), -EFAULT);
}

int64_t read_into(int fd, uint64_t to, uint64_t size, int64_t position) {
  return ask(Call::service, PRIVBOX_VAULT_READ, fd, to, size, position);
}

VAULT_TEST(Service, ReadsAFile) {
  open_vault();
  const int fd = memfd_create("key", 0);
  ASSERT_EQ(pwrite(fd, "abcdef", 6, 0), 6);
  EXPECT_EQ(read_into(fd, FIXTURE_ZEROS + page - 1, 2, -1), 2);
  EXPECT_EQ(read_into(fd, FIXTURE_ZEROS + page + 1, 2, 4), 2);
  EXPECT_EQ(read_into(fd, FIXTURE_ZEROS + page + 3, 100, -1), 4);
  EXPECT_EQ(read_into(fd, FIXTURE_ZEROS, 100, -1), 0);
  const int64_t word = ask(Call::peek, FIXTURE_ZEROS + page - 1);
  EXPECT_EQ(std::string(reinterpret_cast<const char*>(&word), 8), "abefcdef");
  ASSERT_EQ(ftruncate(fd, 1 << 20), 0);
  EXPECT_EQ(read_into(fd, FIXTURE_ZEROS, ~0UL, 0), PRIVBOX_VAULT_MAX_TRANSFER);
}

VAULT_TEST(Service, RefusesABadRead) {
  open_vault();
  const int fd = open("/proc/self/exe", O_RDONLY);
  EXPECT_EQ(read_into(-1, FIXTURE_ZEROS, 8, 0), -EBADF);
  EXPECT_EQ(read_into(open("/tmp", O_TMPFILE | O_WRONLY, 0600), FIXTURE_ZEROS, 8, 0), -EBADF);
  EXPECT_EQ(read_into(open("/", O_RDONLY), FIXTURE_ZEROS, 8, 0), -EISDIR);
  EXPECT_EQ(read_into(open("/dev/zero", O_RDONLY), FIXTURE_ZEROS, 8, 0), -EINVAL);
  EXPECT_EQ(read_into(open("/proc/self/mem", O_RDONLY), FIXTURE_ZEROS, 8, 0), -EINVAL);
  EXPECT_EQ(read_into(fd, FIXTURE_ZEROS, 8, -2), -EINVAL);
  for (const uint64_t to : std::initializer_list<uint64_t>{
           0, PRIVBOX_VAULT_FACTS, PRIVBOX_VAULT_CODE, FIXTURE_CONSTANTS, 0xfffffffc}) {
    EXPECT_EQ(read_into(fd, to, 8, 0), -EFAULT) << to;
  }
  EXPECT_EQ(ask(Call::service, 99), -ENOSYS);
}

// A figure from /proc/OWNER/privbox.
int64_t shown(const std::string& name, const std::string& owner = "self") {
  const std::string text = read_file("/proc/" + owner + "/privbox");
  const size_t at = text.find("\n" + name + ": ");
  return at != std::string::npos ? std::stoll(text.substr(at + name.size() + 3)) : -1;
}

VAULT_TEST(Service, SealsTheVaultAndItsLaterForks) {
  open_vault();
  const int fd = open("/proc/self/exe", O_RDONLY);
  const auto seal = [&] {
    EXPECT_EQ(shown("vault_sealed"), 0);
    EXPECT_EQ(read_into(fd, FIXTURE_ZEROS, 8, 0), 8);
    EXPECT_EQ(ask(Call::service, PRIVBOX_VAULT_SEAL), 0);
  };
  const auto expect_sealed = [&] {
    EXPECT_EQ(shown("vault_sealed"), 1);
    EXPECT_EQ(read_into(fd, FIXTURE_ZEROS, 8, 0), -EPERM);
    EXPECT_TRUE(vault_keeps_secret());
  };
  EXPECT_EQ(in_child(seal), 0);
  seal();
  expect_sealed();
  EXPECT_EQ(in_child(expect_sealed), 0);
}

VAULT_TEST(Counters, ShowTheVaultAndItsWipe) {
  for (const char* name : {"vault", "vault_wiped", "vault_sealed", "vault_calls", "vault_bytes"}) {
    EXPECT_EQ(shown(name), 0) << name;
  }
  open_vault();
  EXPECT_EQ(shown("vault"), 1);
  EXPECT_EQ(shown("vault_wiped"), 0);
  EXPECT_EQ(shown("vault_bytes"), status().resident_bytes);
  EXPECT_EQ(privcall(Call::abort).status, EFAULT);
  EXPECT_EQ(shown("vault"), 1);
  EXPECT_EQ(shown("vault_wiped"), 1);
}

VAULT_TEST(Counters, SumThePrivcallsOfLiveAndDeadThreads) {
  open_vault();
  const int64_t own = shown("vault_calls");
  EXPECT_EQ(own, 1);
  // The second thread takes the room of the first.
  for (const int round : {1, 2}) {
    std::thread([&] {
      ASSERT_EQ(attach(), 0);
      for (int call = 0; call < 100; call++) EXPECT_EQ(ask(Call::ring), 2);
      EXPECT_EQ(shown("vault_calls", "thread-self"), 100);
      EXPECT_EQ(shown("vault_calls"), own + 100 * round);
    }).join();
  }
  EXPECT_EQ(privcall(Call::end).status, ENOSYS);
  EXPECT_EQ(shown("vault_calls"), own + 200);
  EXPECT_EQ(shown("vault_calls", "thread-self"), own);
  EXPECT_EQ(in_child([] { EXPECT_EQ(shown("vault_calls"), 0); }), 0);
}

VAULT_TEST(Service, ReadsAPipeThroughSignals) {
  open_vault();
  std::array<int, 2> ends{};
  ASSERT_EQ(pipe(ends.data()), 0);
  EXPECT_EQ(read_into(ends[0], FIXTURE_ZEROS, 8, 0), -ESPIPE);
  static std::atomic<int> handled;
  handle(SIGUSR1, [](int, siginfo_t*, void*) { handled++; });
  const pid_t reader = getpid();
  const pid_t writer = spawn([&] {
    wait_until_asleep(reader);
    kill(reader, SIGUSR1);
    wait_until_asleep(reader);
    EXPECT_EQ(write(ends[1], "k", 1), 1);
  });
  EXPECT_EQ(read_into(ends[0], FIXTURE_ZEROS, 8, -1), 1);
  EXPECT_EQ(ask(Call::peek, FIXTURE_ZEROS), 'k');
  EXPECT_EQ(handled, 1);
  EXPECT_EQ(finish(writer), 0);
}

VAULT_TEST(Service, KnowsTheTimeAndTheCpu) {
  open_vault();
  const int64_t before = time(nullptr);
  const int64_t now = ask(Call::service, PRIVBOX_VAULT_TIME) / 1'000'000'000;
  EXPECT_GE(now, before);
  EXPECT_LE(now, time(nullptr) + 1);
  std::array<uint32_t, 4> expected{};
  std::array<uint32_t, 4> told{};
  __cpuid_count(7, 0, expected[0], expected[1], expected[2], expected[3]);
  EXPECT_EQ(ask(Call::service, PRIVBOX_VAULT_CPUID, 7, 0, FIXTURE_ZEROS), 0);
  EXPECT_EQ(ask(Call::copy_out, address(told.data()), FIXTURE_ZEROS, sizeof told), 0);
  EXPECT_EQ(told, expected);
  EXPECT_EQ(ask(Call::service, PRIVBOX_VAULT_YIELD), 0);
}

void expect_wipe(uint32_t vector, Call call, uint64_t a = 0, uint64_t b = 0, uint64_t c = 0) {
  const auto body = [&] {
    const Answer answer = privcall(call, a, b, c);
    EXPECT_EQ(answer.status, EFAULT);
    EXPECT_EQ(answer.value, 0);
    EXPECT_EQ(status().state, PRIVBOX_VAULT_WIPED);
    EXPECT_EQ(status().fault_vector, vector);
    EXPECT_EQ(status().fault_error, EFAULT);
    EXPECT_EQ(status().resident_bytes, 0);
    EXPECT_EQ(privcall(Call::ring).status, ENOTRECOVERABLE);
  };
  EXPECT_EQ(in_child(body), 0) << "call " << static_cast<int>(call) << " with " << a;
}

VAULT_TEST(Fault, AnAccessOutsideItsMemoryWipesTheVault) {
  open_vault();
  for (const uint64_t at : std::initializer_list<uint64_t>{
           0, PRIVBOX_VAULT_DATA - 8, FIXTURE_ZEROS + FIXTURE_ZERO_SIZE, PRIVBOX_VAULT_ROOMS,
           PRIVBOX_VAULT_ROOMS + PRIVBOX_VAULT_ROOM_GUARD - 8, 0xfffffffc}) {
    expect_wipe(page_fault, Call::peek, at);
  }
  for (const uint64_t at :
       {PRIVBOX_VAULT_FACTS, PRIVBOX_VAULT_DOORS, PRIVBOX_VAULT_CODE, FIXTURE_CONSTANTS}) {
    expect_wipe(page_fault, Call::poke, at);
    expect_wipe(page_fault, Call::copy_in, at, address(map_pages(1)), 8);
  }
  expect_wipe(page_fault, Call::copy_out, address(map_pages(1)), 0xfffffffc, 8);
  expect_wipe(page_fault, Call::far_above_fs);
  EXPECT_TRUE(vault_keeps_secret()) << "a child's fault is its own";
}

VAULT_TEST(Fault, ABadDispatchWipesTheVault) {
  open_vault();
  EXPECT_EQ(ask(Call::jump, 0xffffffff00000000 | static_cast<uint64_t>(Call::ring)), 2);
  expect_wipe(invalid_opcode, Call::jump, 511);
  expect_wipe(page_fault, Call::jump, 512);
  expect_wipe(page_fault, Call::jump, ~0UL);
}

VAULT_TEST(Fault, IsReportedAndFinal) {
  open_vault();
  expect_wipe(divide_error, Call::divide, 0);
  EXPECT_EQ(privcall(Call::abort).status, EFAULT);
  const Bytes image = fixture_image();
  const size_t at = sizeof(privbox_vault_image) + status().fault_offset - PRIVBOX_VAULT_CODE;
  EXPECT_EQ(Bytes(&image.at(at - 1), &image.at(at + 2)), (Bytes{0xfa, 0x0f, 0x0b}));
  EXPECT_EQ(create_vault(image).error, EEXIST);
  EXPECT_EQ(in_child([] { EXPECT_EQ(privcall(Call::ring).status, ENOTRECOVERABLE); }), 0);
}

VAULT_TEST(Fault, EndsOtherThreadsPrivcalls) {
  open_vault();
  Flags flags{};
  std::thread other([&] {
    ASSERT_EQ(attach(), 0);
    EXPECT_EQ(privcall(Call::hold, address(&flags)).status, ENOTRECOVERABLE);
  });
  wait_until([&] { return flags.inside != 0; });
  EXPECT_EQ(privcall(Call::abort).status, EFAULT);
  other.join();
  EXPECT_EQ(status().fault_vector, invalid_opcode);
}

}  // namespace
}  // namespace vault_test
