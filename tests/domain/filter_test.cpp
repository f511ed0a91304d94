// SPDX-License-Identifier: MIT
#include <sys/utsname.h>

#include <stdexcept>
#include <thread>

#include "support.hpp"

namespace {

using Filters = DomainTest;
using Call = domain::SystemCall;

TEST_F(Filters, AllowDenyAndEmulateOnTheCallingThread) {
  domain one = make();
  std::vector<pid_t> threads;
  one.filter(SYS_getpid, [&](Call& call) { return threads.push_back(gettid()), call.proceed(); })
      .value();
  one.filter(SYS_getuid, [](Call&) { return -EACCES; }).value();
  one.filter(511, [](Call& call) { return call.argument(0) + call.argument(5); }).value();
  EXPECT_EQ(call_from(one, SYS_getpid), getpid());
  EXPECT_EQ(call_from(one, SYS_getuid), -EACCES);
  EXPECT_EQ(call_from(one, 511, 40, 0, 0, 0, 0, 2), 42);
  EXPECT_EQ(call_from(make(), SYS_getuid), getuid());
  std::thread([&] {
    call_from(one, SYS_getpid);
    EXPECT_EQ(threads.back(), gettid());
  }).join();
}

TEST_F(Filters, RewriteBeforeAndAfter) {
  const Folder folder;
  write_file(folder / "real", "text");
  domain one = make({.folder = folder.path()});
  const auto redirect = [](Call& call) {
    EXPECT_STREQ(call.text(0), "/asked");
    call.set(0, call.stage("/real"));
    return call.proceed();
  };
  const auto rename_system = [](Call& call) {
    const long result = call.proceed();
    return call.write(0, "Other", 6) ? result : -EFAULT;
  };
  one.filter(SYS_open, redirect).value();
  one.filter(SYS_uname, rename_system).value();
  EXPECT_GE(call_from(one, SYS_open, "/asked", O_RDONLY), 0);
  auto* names = one.allocate<utsname>();
  EXPECT_EQ(call_from(one, SYS_uname, names), 0);
  EXPECT_STREQ(names->sysname, "Other");
  EXPECT_STREQ(names->machine, "x86_64");
}

TEST_F(Filters, ImpersonateWithTheCallersRights) {
  domain one = make();
  utsname own{};
  one.filter(SYS_getpid, [&](Call& call) { return call.impersonate(SYS_uname, &own); }).value();
  one.filter(SYS_getppid, [](Call& call) { return call.impersonate(SYS_ptrace); }).value();
  EXPECT_EQ(call_from(one, SYS_getpid), -EFAULT);
  EXPECT_EQ(call_from(one, SYS_getppid), -EPERM);
}

TEST_F(Filters, CopyOnlyWhatTheCallerCanReach) {
  domain one = make();
  char secret[8] = "secret";
  const auto look = [](Call& call) -> long {
    char copy[4];
    return (call.text(0) != nullptr) + 2 * call.read(1, copy, 4) + 4 * call.write(2, "x", 1);
  };
  one.filter(500, look).value();
  const char* own = text_in(one, "own text");
  EXPECT_EQ(call_from(one, 500, own, own, own), 7);
  EXPECT_EQ(call_from(one, 500, +secret, +secret, +secret), 0);
  EXPECT_EQ(call_from(one, 500, -1, 0, 1UL << 63), 0);
  EXPECT_STREQ(secret, "secret");
}

TEST_F(Filters, SeeWhatTheKernelWill) {
  domain one = make();
  one.filter(SYS_close, [](Call& call) { return call.argument(0); }).value();
  EXPECT_EQ(call_from(one, SYS_close, 1L << 32 | 7), 7);
  one.filter(SYS_getpid, [](Call& call) { return call.text(0), call.proceed(); }).value();
  EXPECT_EQ(call_from(one, SYS_getpid, 0x7000), -EFAULT);
  EXPECT_EQ(call_from(one, SYS_getpid, 0), getpid());
}

TEST_F(Filters, NestFromChildToParent) {
  domain parent = make();
  parent.filter(500, [](Call& call) { return call.argument(0) * 10 + 3; }).value();
  parent.filter(SYS_getuid, [](Call&) { return 77; }).value();
  const auto nest = [] {
    domain child = make();
    const auto inner = [](Call& call) {
      call.set(0, call.argument(0) * 10 + 2);
      return domain::inside() && system_call(SYS_getuid) == 77 ? call.proceed() * 10 + 4 : -1;
    };
    child.filter(500, inner).value();
    return call_from(child, 500, 1);
  };
  EXPECT_EQ(*parent.call(nest), 1234);
}

TEST_F(Filters, ThatFailDeny) {
  domain one = make();
  one.filter(domain::kAnyCall, [](Call&) -> long { throw std::runtime_error("no"); }).value();
  EXPECT_EQ(call_from(one, SYS_getpid), -EPERM);
  EXPECT_EQ(one.filter(100000, [](Call&) { return 0; }).error().cause, domain::Cause::invalid);
}

TEST_F(Filters, CanCallBackIntoTheDomainUpToALimit) {
  domain one = make();
  int depth = 0;
  const auto again = [&](Call&) {
    return ++depth, one.call([] { return system_call(500); }).value_or(-1);
  };
  one.filter(500, again).value();
  EXPECT_LT(call_from(one, 500), 0);
  EXPECT_GT(depth, 16);
}

TEST_F(Filters, GoWithTheirDomain) {
  const auto token = std::make_shared<int>();
  {
    domain one = make();
    one.filter(SYS_getpid, [token](Call&) { return 0; }).value();
    EXPECT_EQ(token.use_count(), 2);
  }
  EXPECT_EQ(token.use_count(), 1);
}

TEST_F(Filters, UnknownCallsAreDenied) {
  const domain one = make();
  for (const long number : {451L, 462L, 511L, 512L, 0x40000000L + SYS_getpid, -1L}) {
    EXPECT_EQ(call_from(one, number), -ENOSYS) << number;
  }
  EXPECT_EQ(call_from(one, (1L << 32) + SYS_ptrace), -EPERM);
}

}  // namespace
