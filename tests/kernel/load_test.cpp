// SPDX-License-Identifier: MIT
// Creating a box and loading images: bad input, permission and limits.
#include <grp.h>
#include <sched.h>
#include <sys/klog.h>
#include <sys/prctl.h>
#include <sys/ptrace.h>
#include <sys/stat.h>

#include <array>
#include <atomic>
#include <fstream>
#include <thread>

#include "box_test.hpp"

namespace harness {
namespace {

constexpr uint64_t some_twin = 0x10000000;

testing::AssertionResult refused(const Result& result, int error, const std::string& words = "") {
  if (result.error == error && !result.reason.empty() &&
      result.reason.find(words) != std::string::npos) {
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << "errno " << result.error << ": " << result.reason;
}

privbox_image& header_of(Bytes& image) { return *reinterpret_cast<privbox_image*>(image.data()); }

Bytes image_of_size(uint32_t start, size_t size) {
  Bytes code;
  const Bytes long_move = {0x48, 0xb8, 0, 0, 0, 0, 0, 0, 0, 0};
  while (code.size() < size - 32) code.insert(code.end(), long_move.begin(), long_move.end());
  return make_image(start, code);
}

TEST(Create, ReportsTheVersion) {
  EXPECT_EQ(control(ARCH_PRIVBOX_VERSION, 0), PRIVBOX_ABI_VERSION);
  EXPECT_EQ(control(0x70ff, 0), -EINVAL);
}

BOX_TEST(Create, RefusesBadArguments) {
  EXPECT_EQ(control(ARCH_PRIVBOX_CREATE, 8), -EFAULT);
  EXPECT_TRUE(refused(create(some_twin, 99), EPROTO, "version 99"));
  EXPECT_TRUE(refused(create(some_twin, PRIVBOX_ABI_VERSION, 1), EINVAL, "flags"));
  for (const uint64_t twin : {some_twin + 1, (1UL << 56) - PRIVBOX_SIZE, 1UL << 63, -4096UL}) {
    EXPECT_TRUE(refused(create(twin), EINVAL, "twin")) << twin;
  }
  EXPECT_EQ(create(some_twin).error, 0);
  EXPECT_TRUE(refused(create(some_twin), EEXIST));
}

BOX_TEST(Create, ComesBeforeTheOtherCalls) {
  privbox_counts unused{};
  EXPECT_TRUE(refused(load(0, 0), ENOENT));
  EXPECT_EQ(Box::run(PRIVBOX_CODE).error, -ENOENT);
  EXPECT_EQ(control(ARCH_PRIVBOX_COUNTS, address(&unused)), -ENOENT);
}

BOX_TEST(Permission, IsDeniedByDefault) {
  become_nobody();
  EXPECT_TRUE(refused(create(some_twin), EPERM, "kernel.privbox_group"));
}

BOX_TEST(Permission, DoesNotComeWithAUserNamespace) {
  become_nobody();
  ASSERT_EQ(unshare(CLONE_NEWUSER), 0);
  EXPECT_TRUE(refused(create(some_twin), EPERM));
}

BOX_TEST(Permission, ComesWithTheGroup) {
  const Sysctl group("privbox_group", "4242");
  const auto create_in = [](gid_t member) {
    ASSERT_EQ(setgroups(1, &member), 0);
    ASSERT_EQ(setuid(65534), 0);
    EXPECT_EQ(create(some_twin).error, member == 4242 ? 0 : EPERM);
  };
  EXPECT_EQ(in_child([&] { create_in(4242); }), 0);
  EXPECT_EQ(in_child([&] { create_in(4243); }), 0);
}

BOX_TEST(Permission, OutlastsRootAndPassesToAFork) {
  Box box;
  become_nobody();
  EXPECT_EQ(box.run(nothing).r15, ring0_cs);
  const auto child = [] {
    EXPECT_EQ(Box::run(PRIVBOX_CODE).error, -ENOENT);
    EXPECT_EQ(Box().run(nothing).r15, ring0_cs);
  };
  EXPECT_EQ(in_child(child), 0);
}

BOX_TEST(Permission, DoesNotSpreadToTheUsersOtherProcesses) {
  auto* ready = shared<std::atomic<int>>();
  const auto server = [&](bool boxed) {
    return spawn([=] {
      if (boxed) create(some_twin);
      become_nobody();
      prctl(PR_SET_DUMPABLE, 1);
      ++*ready;
      pause();
    });
  };
  const pid_t granted = server(true);
  const pid_t ordinary = server(false);
  wait_until([&] { return *ready == 2; });
  const auto can_open = [](pid_t process, const char* file) {
    return std::ifstream("/proc/" + std::to_string(process) + file).is_open();
  };
  EXPECT_TRUE(can_open(granted, "/mem"));
  const auto same_user = [&] {
    become_nobody();
    EXPECT_TRUE(can_open(ordinary, "/mem"));
    EXPECT_FALSE(can_open(granted, "/mem"));
    EXPECT_EQ(ptrace(PTRACE_SEIZE, granted, 0, 0), -1);
    EXPECT_NE(read_file("/proc/" + std::to_string(granted) + "/privbox"), "");
  };
  EXPECT_EQ(in_child(same_user), 0);
  dismiss(granted);
  dismiss(ordinary);
}

void become_member() {
  const gid_t granted = 4242;
  ASSERT_EQ(setgroups(1, &granted) | setgid(65534) | setuid(65534), 0);
  prctl(PR_SET_DUMPABLE, 1);
}

BOX_TEST(Permission, DoesNotSpreadFromAMemberOfTheGroupWithNoBoxYet) {
  const Sysctl group("privbox_group", "4242");
  auto* ready = shared<std::atomic<bool>>();
  const pid_t member = spawn([&] {
    become_member();
    *ready = true;
    pause();
  });
  wait_until([&] { return ready->load(); });
  const auto attach_as = [&](const std::function<void()>& become, long expected) {
    return in_child([&] {
      become();
      EXPECT_EQ(ptrace(PTRACE_SEIZE, member, 0, 0), expected);
    });
  };
  EXPECT_EQ(attach_as(become_nobody, -1), 0);
  EXPECT_EQ(attach_as(become_member, 0), 0);
  dismiss(member);
}

BOX_TEST(Permission, DoesNotSpreadToATracerThatCameBeforeIt) {
  auto* step = shared<std::atomic<int>>();
  for (const bool by_member : {false, true}) {
    *step = 0;
    const pid_t member = spawn([&] {
      become_member();
      *step = 1;
      wait_until([&] { return *step == 2; });
      EXPECT_EQ(in_child([&] { EXPECT_EQ(create(some_twin).error, by_member ? 0 : EPERM); }), 0);
      if (by_member) return;
      EXPECT_TRUE(refused(create(some_twin), EPERM, "has traced it"));
      if (testing::Test::HasFailure()) return;
      setenv("EXPECT_NO_PERMISSION", "1", 1);
      execl("/proc/self/exe", "test", "--gtest_filter=*.AfterExec", "--gtest_brief=1", nullptr);
    });
    wait_until([&] { return *step == 1; });
    const auto trace_and_leave = [&] {
      by_member ? become_member() : become_nobody();
      EXPECT_EQ(ptrace(PTRACE_SEIZE, member, 0, 0), 0);
    };
    EXPECT_EQ(in_child(trace_and_leave), 0);
    const Sysctl group("privbox_group", "4242");
    *step = 2;
    EXPECT_EQ(finish(member), 0);
  }
}

BOX_TEST(Permission, DoesNotSpreadToAParentThatIsAskedToTrace) {
  const Sysctl group("privbox_group", "4242");
  auto* dropped = shared<std::atomic<bool>>();
  for (const bool by_member : {false, true}) {
    *dropped = false;
    const auto parent = [&] {
      const pid_t member = spawn([&] {
        become_member();
        wait_until([&] { return dropped->load(); });
        EXPECT_EQ(ptrace(PTRACE_TRACEME, 0, 0, 0), by_member ? 0 : -1);
      });
      by_member ? become_member() : become_nobody();
      *dropped = true;
      EXPECT_EQ(finish(member), 0);
    };
    EXPECT_EQ(in_child(parent), 0);
  }
}

// pidfd_getfd() makes ptrace's check, and unlike the others says so for a task with no mm.
BOX_TEST(Permission, DoesNotSpreadFromATaskThatHasExited) {
  const pid_t server = spawn([] {
    create(some_twin);
    become_nobody();
    prctl(PR_SET_DUMPABLE, 1);
  });
  siginfo_t ended{};
  ASSERT_EQ(waitid(P_PID, server, &ended, WEXITED | WNOWAIT), 0);
  const long handle = syscall(SYS_pidfd_open, server, 0);
  const auto error = [&] { return syscall(SYS_pidfd_getfd, handle, 0, 0) < 0 ? errno : 0; };
  EXPECT_EQ(error(), ESRCH);
  become_nobody();
  EXPECT_EQ(error(), EPERM);
  EXPECT_EQ(finish(server), 0);
}

BOX_TEST(Create, IsLoggedOnce) {
  EXPECT_EQ(in_child([] { const Box box; }), 0);
  const Box box;
  std::string log(1 << 20, 0);
  constexpr int read_all = 3;
  ASSERT_GT(klogctl(read_all, log.data(), static_cast<int>(log.size())), 0);
  EXPECT_NE(log.find("created a box"), std::string::npos);
  EXPECT_EQ(log.find("created a box"), log.rfind("created a box"));
}

BOX_TEST(Permission, EndsAtExec) {
  const Box box;
  become_nobody();
  setenv("EXPECT_NO_PERMISSION", "1", 1);
  execl("/proc/self/exe", "test", "--gtest_filter=*.AfterExec", "--gtest_brief=1", nullptr);
  FAIL();
}

BOX_TEST(Permission, AfterExec) {
  EXPECT_EQ(Box::run(PRIVBOX_CODE).error, -ENOENT);
  EXPECT_EQ(create(some_twin).error, getenv("EXPECT_NO_PERMISSION") ? EPERM : 0);
}

BOX_TEST(Switch, StopsEveryCallAndRunningBoxes) {
  static std::atomic<int> started;
  static std::atomic<int> stop;
  Box box;
  const uint32_t entry = box.add([](Code& c) {
    c.read_cs(rbx);
    c.store(&started, 1);
    c.spin_until(&stop);
  });
  Exit exit;
  std::thread spinner([&] { exit = Box::run(entry); });
  wait_until([] { return started != 0; });
  {
    const Sysctl off("privbox_enabled", "0");
    stop = 1;
    spinner.join();
    EXPECT_EQ(exit.rbx, ring0_cs);
    EXPECT_EQ(exit.r15, ring3_cs);
    EXPECT_EQ(Box::run(entry).error, -EPERM);
    EXPECT_TRUE(refused(box.try_add(nothing), EPERM, "privbox_enabled"));
    EXPECT_TRUE(refused(create(some_twin), EPERM, "privbox_enabled"));
  }
  EXPECT_EQ(Box::run(entry).r15, ring0_cs);
}

BOX_TEST(Switch, ReachesAThreadAsleepInAQuickCall) {
  Box box;
  const uint32_t entry = box.add([](Code& c) {
    c.read_cs(rbx);
    c.mov(rdi, r12);
    c.mov(rsi, r9);
    c.mov(edx, 1);
    c.system_call(SYS_read);
  });
  std::array<int, 2> ends{};
  ASSERT_EQ(pipe(ends.data()), 0);
  Exit exit;
  std::thread reader([&] { exit = Box::run(entry, {.r12 = static_cast<uint64_t>(ends[0])}); });
  wait_until([] { return counts().gate_calls == 1; });
  const Sysctl off("privbox_enabled", "0");
  ASSERT_EQ(write(ends[1], "k", 1), 1);
  reader.join();
  EXPECT_EQ(exit.rax, 1);
  EXPECT_EQ(exit.rbx, ring0_cs);
  EXPECT_NE(exit.r15, ring0_cs);
}

// This test and the next each need a guest that was booted for it.
BOX_TEST(Lockdown, DISABLED_RefusesABoxAndMoreCode) {
  Box box;
  write_file("/sys/kernel/security/lockdown", "integrity");
  EXPECT_TRUE(refused(box.try_add(nothing), EPERM, "locked down"));
  EXPECT_EQ(in_child([] { EXPECT_TRUE(refused(create(some_twin), EPERM, "locked down")); }), 0);
}

BOX_TEST(Permission, ABanOnNewCodeRefusesABoxAndMoreCode) {
  constexpr int set_mdwe = 65;
  constexpr int refuse_exec_gain = 1;
  Box box;
  const uint32_t entry = box.add(nothing);
  const Bytes image = make_image(box.end(), {0x90});
  ASSERT_EQ(prctl(set_mdwe, refuse_exec_gain, 0L, 0L, 0L), 0);
  EXPECT_TRUE(refused(load(address(image.data()), image.size()), EPERM, "PR_SET_MDWE"));
  EXPECT_EQ(in_child([] { EXPECT_TRUE(refused(create(some_twin), EPERM, "PR_SET_MDWE")); }), 0);
  EXPECT_EQ(Box::run(entry).r15, ring0_cs);
}

BOX_TEST(OldCpu, DISABLED_IsRefused) {
  EXPECT_TRUE(refused(create(some_twin), EOPNOTSUPP, "BMI2"));
}

BOX_TEST(Load, RefusesMalformedImages) {
  Box box;
  const Bytes good = make_image(box.end(), {0x90});
  const auto changed = [&](__u32 privbox_image::*field, uint32_t value) {
    Bytes image = good;
    header_of(image).*field = value;
    return box.try_load(image);
  };
  EXPECT_TRUE(refused(changed(&privbox_image::magic, 0), EINVAL, "magic"));
  EXPECT_TRUE(refused(changed(&privbox_image::version, 2), EINVAL, "version"));
  EXPECT_TRUE(refused(changed(&privbox_image::start, PRIVBOX_DOORS), EINVAL));
  EXPECT_TRUE(refused(changed(&privbox_image::code_size, 0x2000), EINVAL));
  EXPECT_TRUE(refused(changed(&privbox_image::code_size, 0xfffff000), E2BIG));
  EXPECT_TRUE(refused(changed(&privbox_image::slot_count, 1), EINVAL));
  EXPECT_TRUE(refused(changed(&privbox_image::slot_count, 0x20000000), E2BIG));
  EXPECT_TRUE(refused(changed(&privbox_image::flags, 2), EINVAL));
  for (const uint64_t size : {0UL, 23UL, good.size() - 1, good.size() + (1UL << 32), -1UL}) {
    EXPECT_TRUE(refused(load(address(good.data()), size), EINVAL)) << size;
  }
  EXPECT_TRUE(refused(load(address(good.data()), good.size(), 2), EINVAL, "flags"));
  EXPECT_TRUE(refused(load(8, good.size()), EFAULT));
  EXPECT_TRUE(refused(load(0xffffffff81000000, good.size()), EFAULT));
  EXPECT_EQ(control(ARCH_PRIVBOX_LOAD, 8), -EFAULT);
  EXPECT_EQ(counts().code_bytes, 0);
  EXPECT_EQ(box.try_load(good).error, 0);
}

// Returns where the code ends, or -errno.
long load_inherited() { return -load(0, 0, PRIVBOX_LOAD_INHERITED).error; }

// The child has its parent's twin, and so `box` serves it too.
void inherit(const Box& box) {
  EXPECT_EQ(load_inherited(), -ENOENT);
  ASSERT_EQ(create(box.twin()).error, 0);
  ASSERT_EQ(load_inherited(), box.end());
}

Writer giving(int value) {
  return [value](Code& c) { c.mov(ebx, value); };
}

void expect_in_ring_0(uint32_t entry, int value) {
  const Exit exit = Box::run(entry);
  EXPECT_EQ(exit.rbx, value);
  EXPECT_EQ(exit.r15, ring0_cs);
}

BOX_TEST(Inheritance, GivesTheCodeAndItsLabelsButNoSlot) {
  Box box;
  const uint32_t first = box.add(giving(1));
  const uint32_t dispatching = box.add([&](Code& c) {
    c.slot(5, first);
    c.mov(r11d, 5);
    c.dispatch();
  });
  expect_in_ring_0(dispatching, 1);
  const auto child = [&] {
    inherit(box);
    EXPECT_EQ(load_inherited(), -EEXIST);
    expect_in_ring_0(first, 1);
    EXPECT_EQ(Box::run(dispatching).r15, 0);
    EXPECT_EQ(Box::run(first + 4).error, -EINVAL);
    expect_in_ring_0(box.add([&](Code& c) { c.jump_to(first); }), 1);
    EXPECT_TRUE(refused(box.try_add([&](Code& c) { c.jump_to(first + 5); }), ENOEXEC));
  };
  EXPECT_EQ(in_child(child), 0);
}

BOX_TEST(Inheritance, EndsAtTheFork) {
  auto* stage = shared<std::atomic<int>>();
  Box box;
  box.add(nothing);
  const pid_t child = spawn([&] {
    wait_until([&] { return *stage == 1; });
    inherit(box);
    expect_in_ring_0(box.add(giving(2)), 2);
  });
  const uint32_t own = box.add(giving(1));
  *stage = 1;
  EXPECT_EQ(finish(child), 0);
  expect_in_ring_0(own, 1);
}

BOX_TEST(Inheritance, OutlastsItsMakerAndAGenerationWithNoBox) {
  auto* can_be_orphaned = shared<std::atomic<bool>>();
  auto* ancestors_gone = shared<std::atomic<bool>>();
  prctl(PR_SET_CHILD_SUBREAPER, 1);
  const auto maker = [&] {
    Box box;
    const uint32_t entry = box.add(giving(7));
    const auto heir = [&] {
      prctl(PR_SET_PDEATHSIG, 0);
      *can_be_orphaned = true;
      wait_until([&] { return ancestors_gone->load(); });
      inherit(box);
      expect_in_ring_0(entry, 7);
    };
    const auto between = [&] {
      spawn(heir);
      wait_until([&] { return can_be_orphaned->load(); });
    };
    EXPECT_EQ(in_child(between), 0);
  };
  EXPECT_EQ(in_child(maker), 0);
  // This would take the pages, had they been freed.
  Box other;
  for (int image = 0; image < 16; ++image) other.add(giving(8));
  *ancestors_gone = true;
  int status = -1;
  EXPECT_GT(wait(&status), 0);
  EXPECT_EQ(status, 0);
}

BOX_TEST(Inheritance, PassesOnAChildsOwnCodeAndNothingElse) {
  Box box;
  const uint32_t first = box.add(giving(1));
  const auto that_adds = [&] {
    inherit(box);
    const uint32_t second = box.add(giving(2));
    const auto heir = [&] {
      inherit(box);
      expect_in_ring_0(first, 1);
      expect_in_ring_0(second, 2);
    };
    EXPECT_EQ(in_child(heir), 0);
  };
  EXPECT_EQ(in_child(that_adds), 0);
  const auto that_starts_afresh = [&] {
    ASSERT_EQ(create(some_twin).error, 0);
    const auto heir = [] {
      ASSERT_EQ(create(some_twin).error, 0);
      EXPECT_EQ(load_inherited(), PRIVBOX_CODE);
    };
    EXPECT_EQ(in_child(heir), 0);
  };
  EXPECT_EQ(in_child(that_starts_afresh), 0);
}

BOX_TEST(Inheritance, SharesThePagesAndFreesThemWithTheLastHeir) {
  constexpr long size = 4 << 20;
  const auto in_use = [] {
    const std::string text = read_file("/proc/meminfo");
    return std::stol(text.substr(text.find("VmallocUsed:") + 12)) << 10;
  };
  const long at_first = in_use();
  const auto maker = [&] {
    const Bytes image = image_of_size(PRIVBOX_CODE, size);
    ASSERT_EQ(create(some_twin).error, 0);
    ASSERT_EQ(load(address(image.data()), image.size()).error, 0);
    const long with_one = in_use();
    EXPECT_GT(with_one - at_first, size);
    const auto heir = [&] {
      ASSERT_EQ(create(some_twin).error, 0);
      EXPECT_EQ(load_inherited(), PRIVBOX_CODE + size);
      EXPECT_LT(in_use() - with_one, size / 4);
    };
    EXPECT_EQ(in_child(heir), 0);
    EXPECT_EQ(in_child([] {}), 0);
  };
  EXPECT_EQ(in_child(maker), 0);
  wait_until([&] { return in_use() - at_first < size / 4; });
}

BOX_TEST(Inheritance, EndsAtExec) {
  Box().add(nothing);
  const auto child = [] {
    execl("/proc/self/exe", "test", "--gtest_filter=*.IsEmptyAtFirst", "--gtest_brief=1", nullptr);
    FAIL();
  };
  EXPECT_EQ(in_child(child), 0);
}

BOX_TEST(Inheritance, IsEmptyAtFirst) {
  const Box box;
  EXPECT_EQ(load_inherited(), PRIVBOX_CODE);
}

BOX_TEST(Inheritance, IsALoadLikeAnyOther) {
  Box box;
  box.add(nothing);
  const auto child = [&] {
    ASSERT_EQ(create(box.twin()).error, 0);
    EXPECT_TRUE(refused(load(8, 0, PRIVBOX_LOAD_INHERITED), EINVAL, "no image"));
    {
      const Sysctl off("privbox_enabled", "0");
      EXPECT_EQ(load_inherited(), -EPERM);
    }
    // Code of its own lies where the parent's would.
    const Bytes image = make_image(PRIVBOX_CODE, {0x0f, 0x0b});
    ASSERT_EQ(load(address(image.data()), image.size()).error, 0);
    EXPECT_EQ(load_inherited(), -EEXIST);
  };
  EXPECT_EQ(in_child(child), 0);
}

BOX_TEST(Load, RejectsUnsafeCode) {
  Box box;
  const std::vector<Writer> unsafe = {
      [](Code& c) { c.mov(rax, cr3); },
      [](Code& c) { c.cli(); },
      [](Code& c) { c.wrmsr(); },
      [](Code& c) { c.swapgs(); },
      [](Code& c) { c.syscall(); },
      [](Code& c) { c.popfq(); },
      [](Code& c) { c.mov(ptr(rdi), rax); },
      [](Code& c) { c.mov(rax, ptr(rsi)); },
      [](Code& c) { c.mov(rax, rsp); },
      [](Code& c) { c.jmp(rax); },
      [](Code& c) { c.call(ptr(r9)); },
      [](Code& c) { c.jump_to(PRIVBOX_GATE + 1); },
      [](Code& c) { c.jump_to(0x80000000); },
  };
  for (const Writer& write : unsafe) {
    const Result result = box.try_add(write);
    EXPECT_TRUE(refused(result, ENOEXEC));
    EXPECT_EQ(result.offset, 4) << result.reason;
    EXPECT_EQ(Box::run(PRIVBOX_CODE).error, -EINVAL);
  }
  EXPECT_TRUE(refused(box.try_add([](Code& c) { c.mov(ptr(rdi), rax); }), ENOEXEC, "rdi is"));
}

BOX_TEST(Load, ChangesNoSlotWhenItFails) {
  Box box;
  uint32_t target = 0;
  const uint32_t entry = box.add([&](Code& c) {
    c.mov(r11d, 7);
    c.dispatch();
    target = c.entry();
  });
  const std::vector<privbox_slot> slots = {{7, target}, {8, target + 1}};
  EXPECT_NE(box.try_load(make_image(box.end(), {}, slots)).error, 0);
  EXPECT_EQ(Box::run(entry).r15, 0);
  EXPECT_EQ(box.try_load(make_image(box.end(), {}, std::span(slots).first(1))).error, 0);
  EXPECT_EQ(Box::run(entry).r15, ring0_cs);
}

BOX_TEST(Load, RunsTheBytesThatItVerified) {
  Box box;
  Code code(box.end());
  code.entry();
  code.mov(ebx, 1);
  code.read_cs(r15);
  code.side_exit();
  Bytes image = code.image();
  volatile uint8_t& opcode = image[sizeof(privbox_image) + 4];
  const uint8_t harmless = opcode;
  std::atomic<bool> done = false;
  std::thread flipper([&] {
    while (!done) opcode = opcode == harmless ? 0xf4 : harmless;
  });
  int accepted = 0;
  for (int rejected = 0; accepted < 30 || rejected < 30;) {
    const uint32_t entry = header_of(image).start;
    if (load(address(image.data()), image.size()).error != 0) {
      rejected++;
      continue;
    }
    accepted++;
    EXPECT_EQ(Box::run(entry).rbx, 1);
    header_of(image).start += PRIVBOX_PAGE;
    *reinterpret_cast<uint32_t*>(&image[sizeof(privbox_image) + code.offset() - 4]) -= PRIVBOX_PAGE;
  }
  done = true;
  flipper.join();
}

BOX_TEST(Limits, MemoryIsChargedToTheCgroup) {
  write_file("/sys/fs/cgroup/cgroup.subtree_control", "+memory");
  const std::string group = "/sys/fs/cgroup/box" + std::to_string(getpid());
  ASSERT_EQ(mkdir(group.c_str(), 0755), 0);
  const auto charged = [&] { return std::stol(read_file(group + "/memory.current")); };
  constexpr long size = 4 << 20;
  const Bytes image = image_of_size(PRIVBOX_CODE, size);
  const auto child = [&] {
    write_file(group + "/cgroup.procs", "0");
    ASSERT_EQ(create(some_twin).error, 0);
    ASSERT_EQ(load(address(image.data()), image.size()).error, 0);
    EXPECT_GE(charged(), size + size / 4 + PRIVBOX_PRIVATE);
    const long before = charged();
    const Bytes no_code = make_image(PRIVBOX_CODE + size, {});
    for (int i = 0; i < 40'000; i++)
      ASSERT_EQ(load(address(no_code.data()), no_code.size()).error, 0);
    EXPECT_LE(charged(), before + (768 << 10)) << "a load without code keeps nothing";
  };
  EXPECT_EQ(in_child(child), 0);
  wait_until([&] { return charged() < size / 4; });
}

// The OOM killer goes by the resident size. The kernel logs a BUG if it is not 0 at exit.
BOX_TEST(Limits, CodeCountsAsResident) {
  const auto resident = [] {
    const std::string status = read_file("/proc/self/status");
    return std::stol(status.substr(status.find("RssAnon:") + 8)) << 10;
  };
  constexpr long size = 4 << 20;
  const Bytes image = image_of_size(PRIVBOX_CODE, size);
  ASSERT_EQ(create(some_twin).error, 0);
  const long before = resident();
  ASSERT_EQ(load(address(image.data()), image.size()).error, 0);
  EXPECT_NEAR(resident() - before, size, size >> 3);
}

BOX_TEST(Limits, AKillInterruptsVerification) {
  // Single-byte instructions are the slowest to verify.
  const Bytes image = make_image(PRIVBOX_CODE, Bytes(PRIVBOX_IMAGE_MAX_CODE - 2, 0x90));
  const std::string event = "/sys/kernel/tracing/events/syscalls/sys_exit_arch_prctl/enable";
  auto* loading = shared<std::atomic<int>>();
  write_file("/sys/kernel/tracing/trace", "\n");
  write_file(event, "1");
  const pid_t child = spawn([&] {
    ASSERT_EQ(create(some_twin).error, 0);
    *loading = 1;
    load(address(image.data()), image.size());
  });
  wait_until([&] {
    return *loading != 0 &&
           std::stol(read_file("/proc/meminfo")
                         .substr(read_file("/proc/meminfo").find("VmallocUsed:") + 12)) > 20 << 10;
  });
  kill(child, SIGKILL);
  EXPECT_EQ(finish(child), SIGKILL);
  write_file(event, "0");
  EXPECT_NE(read_file("/sys/kernel/tracing/trace").find("-> 0xfffffffffffffffc"),
            std::string::npos);
}

// Verifying 256 MiB takes minutes under emulation, so CI leaves this out.
BOX_TEST(FullBox, DISABLED_RefusesMoreAndStillRuns) {
  Box box;
  Bytes filler = image_of_size(0, PRIVBOX_IMAGE_MAX_CODE);
  while (box.end() + PRIVBOX_IMAGE_MAX_CODE < PRIVBOX_SIZE) {
    header_of(filler).start = box.end();
    ASSERT_EQ(box.try_load(filler).error, 0);
  }
  header_of(filler).start = box.end();
  EXPECT_TRUE(refused(box.try_load(filler), E2BIG, "256 MiB"));
  const size_t rest = PRIVBOX_SIZE - PRIVBOX_PAGE - box.end();
  ASSERT_EQ(box.try_load(image_of_size(box.end(), rest)).error, 0);
  EXPECT_EQ(box.run(nothing).r15, ring0_cs);
  EXPECT_TRUE(refused(box.try_add(nothing), E2BIG));
}

}  // namespace
}  // namespace harness
