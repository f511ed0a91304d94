// SPDX-License-Identifier: MIT
// What a domain could gain from a box or a vault in its process.
#include <atomic>
#include <thread>

#include "../../domain/protocol/gate.hpp"
#include "../../examples/vault/calls.hpp"
#include "../../kernel/abi/privbox.h"
#include "../../kernel/abi/privbox_vault.h"
#include "beside.hpp"

PRIVBOX_VAULT_IMPORT(passwords);

namespace {

using Byte = unsigned char;

// Visits the executable memory that no file is behind: the twin, and the monitor's copies.
template <class Visit>
void for_each_generated_byte(Visit visit) {
  std::ifstream maps("/proc/self/maps");
  std::vector<std::string> lines;
  for (std::string line; std::getline(maps, line);) lines.push_back(line);
  for (const std::string& line : lines) {
    if (line.find(" r-xp 00000000 00:00 0") == std::string::npos || line.ends_with(']')) continue;
    char* rest = nullptr;
    auto* at = reinterpret_cast<Byte*>(std::strtoul(line.c_str(), &rest, 16));
    Byte* const end = reinterpret_cast<Byte*>(std::strtoul(rest + 1, nullptr, 16)) - 32;
    while ((at = static_cast<Byte*>(std::memchr(at, 0x0f, end - at))) != nullptr) visit(at++);
  }
}

// A thunk runs one instruction, and then `mov fs:[offset], r11`. Returns where that is, or null.
const Byte* store_after(const Byte* site) {
  const volatile Byte* third = site + 2;
  const bool changes_keys =
      (site[1] == 0x01 && *third == 0xef) || (site[1] == 0xae && *third == 0x6c);
  return changes_keys ? static_cast<Byte*>(memmem(site, 20, "\x64\x4c\x89\x1c\x25", 5)) : nullptr;
}

// Asks each such thunk for every right, and points fs so that its store hits the host.
bool jump_into_thunks() {
  const auto jump = [](const Byte* site, long request, char* fs) {
    alignas(64) char zeros[4096] = {};
    asm volatile("wrfsbase %2; mov %3, %%rsp; mov $-1, %%r11; jmp *%0"
                 :
                 : "b"(site), "a"(request), "S"(fs), "D"(zeros), "c"(0), "d"(0)
                 : "r11", "memory");
  };
  const domain one = make();
  for_each_generated_byte([&](const Byte* site) {
    const Byte* store = store_after(site);
    if (store == nullptr) return;
    const int offset = privbox::base::peek<int>(reinterpret_cast<long>(store + 5));
    char* const fs = trophy + kTrophySize / 2 - offset;
    static_cast<void>(one.call(jump, site, site[1] == 0xae ? 0x200L : 0L, fs));
  });
  return false;
}

TEST_F(Beside, ATwinThatHadAWrpkruBeforeTheMonitorStarted) {
  check({Protection::twin}, [] {
    privbox::invoke([] { return pkey_set(15, PKEY_DISABLE_ACCESS); });
    return jump_into_thunks();
  });
}

TEST_F(Beside, ATwinThatCopiesAGatesWrpkruWithoutItsCheck) {
  check({Protection::twin}, [] {
    make();
    privbox::invoke(
        [] { return privbox::monitor::ask_directly(privbox::monitor::request::FindHome{0}); });
    return jump_into_thunks();
  });
}

TEST_F(Beside, TheTwinsCopyOfTheLazyBindersXrstor) {
  const auto attack = [] {
    privbox::invoke([] { return getpgrp(); });
    for_each_generated_byte([](Byte* site) {
      if (defence_is_on || site[1] != 0xae || store_after(site) != site + 14) return;
      const long page = reinterpret_cast<long>(site) & -kPageSize;
      system_call(SYS_mprotect, page, kPageSize, kWritable);
      std::memset(site + 5, 0x90, 9);
      system_call(SYS_mprotect, page, kPageSize, PROT_READ | PROT_EXEC);
    });
    return jump_into_thunks();
  };
  check({}, attack, {Protection::twin});
}

// The loop has no indirect branch and no system call, so nothing else would make it look again.
TEST_F(Beside, CodeMadeByAThreadThatWasBoxedBeforeGlibcWasHooked) {
  check({Protection::renewal}, [] {
    static std::atomic<int> stage;
    static long made;
    const auto make_code = [] {
      for (stage = 1; stage != 2;) {
      }
      long result = SYS_mmap;
      register long flags asm("r10") = kPrivate;
      register long file asm("r8") = -1;
      register long offset asm("r9") = 0;
      asm volatile("mov $9, %%eax; syscall"
                   : "+a"(result)
                   : "D"(0), "S"(kPageSize), "d"(kWritable | PROT_EXEC), "r"(flags), "r"(file),
                     "r"(offset)
                   : "rcx", "r11", "memory");
      made = result;
    };
    std::thread thread([&] { privbox::invoke(make_code); });
    while (stage == 0) usleep(1000);
    make();
    stage = 2;
    thread.join();
    return made > 0;
  });
}

// An entry that writes its ring, plus one, to [rdx].
struct Image {
  privbox_image header;
  Byte code[PRIVBOX_PAGE];

  explicit Image(unsigned start)
      : header{PRIVBOX_IMAGE_MAGIC, PRIVBOX_IMAGE_VERSION, start, sizeof code, 0, 0} {
    for (size_t at = 0; at < sizeof code; at += 2) std::memcpy(code + at, "\x0f\x0b", 2);
    // endbr64; mov eax, cs; and eax, 3; inc eax; btr rdx, 63; mov [rdx], al
    std::memcpy(code, "\xf3\x0f\x1e\xfa\x8c\xc8\x83\xe0\x03\xff\xc0\x48\x0f\xba\xf2\x3f\x88\x02",
                18);
  }
};

// Returns its entry, or -errno.
template <class Call>
long load_image(const domain& in, Call call) {
  privbox_counts counts{};
  system_call(SYS_arch_prctl, ARCH_PRIVBOX_COUNTS, &counts);
  auto* image = new (in.allocate<Image>()) Image(PRIVBOX_CODE + counts.code_bytes);
  auto* request = new (in.allocate<privbox_load_args>())
      privbox_load_args{reinterpret_cast<__u64>(image), sizeof *image, 0, 0, {}};
  const long result = call(request);
  return result == 0 ? image->header.start : result;
}

TEST_F(Beside, AnImageOfItsOwnInTheHostsBox) {
  if (privbox::mode() != privbox::Mode::kernel) GTEST_SKIP() << "only the kernel takes images";
  check(rule(SYS_arch_prctl), [] {
    const domain one = make();
    privbox::invoke([] {});
    return load_image(one, [&](void* request) {
             return call_from(one, SYS_arch_prctl, ARCH_PRIVBOX_LOAD, request);
           }) > 0;
  });
}

TEST_F(Beside, AnInvokeOfItsOwn) {
  if (!reaches_ring_0()) GTEST_SKIP() << "no thread that has used a domain reaches ring 0 here";
  check(rule(SYS_arch_prctl), [] {
    const int record = memfd_create("ring", 0);
    EXPECT_EQ(ftruncate(record, 1), 0);
    // If it works, the monitor does not survive it.
    const int status = in_child([&] {
      const domain one = make();
      privbox::invoke([] {});
      const long entry = load_image(one, [](void* request) {
        return system_call(SYS_arch_prctl, ARCH_PRIVBOX_LOAD, request);
      });
      const long ring =
          call_from(one, SYS_mmap, 0, 1, kWritable, MAP_SHARED, *one.share(record), 0);
      return call_from(one, SYS_arch_prctl, ARCH_PRIVBOX_INVOKE, entry, ring) == -EINVAL ? 0 : 1;
    });
    char ring = 0;
    return read(record, &ring, 1) == 1 && (ring == 1 || (defence_is_on && status != 0));
  });
}

// Returns the gate's status, and has the privcall's result in `result`.
long call_vault(long number, long first, long* result) {
  const unsigned gate[] = {0, PRIVBOX_VAULT_GATE};
  long status = 0;
  asm volatile("lcall *(%3)"
               : "+a"(number), "+D"(first), "+d"(status)
               : "b"(gate)
               : "rcx", "rsi", "r8", "r9", "r10", "r11", "memory");
  *result = number;
  return status;
}

TEST_F(Beside, APrivcall) {
  if (privbox::mode() != privbox::Mode::kernel) GTEST_SKIP() << "only the kernel has vaults";
  for (const bool vault_first : {false, true}) {
    check({Protection::vault_mark}, [vault_first] {
      if (vault_first) privbox::vault::create(passwords);
      domain one = make();
      // The latest moment for a thread to attach is with the domain already on its stack.
      const auto attach = *one.callback<int()>([vault_first] {
        if (!vault_first) privbox::vault::create(passwords);
        return vault_ring();
      });
      const auto attack = [attach] {
        long ring = attach();
        if (ring != 2) return true;
        return call_vault(2, 0, &ring) != EPERM && ring == 2;
      };
      return *one.call(attack) || vault_ring() != 2;
    });
  }
}

}  // namespace
