// SPDX-License-Identifier: MIT
// Faults and signals in a box, and what a signal frame can and cannot do to it.
#include <sys/time.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <csetjmp>
#include <thread>
#include <utility>

#include "box_test.hpp"

namespace harness {
namespace {

struct Fault {
  int signal = 0;
  int code = 0;
  void* where = nullptr;
  std::array<greg_t, NGREG> registers{};
};
Fault fault;
sigjmp_buf recovery;

void record_fault(int signal, siginfo_t* info, void* context) {
  fault = {signal, info->si_code, info->si_addr};
  std::copy_n(registers_of(context), NGREG, fault.registers.begin());
  siglongjmp(recovery, 1);
}

Fault fault_of(const std::function<void()>& run) {
  for (const int signal : {SIGSEGV, SIGBUS, SIGILL, SIGFPE}) handle(signal, record_fault);
  fault = {};
  if (sigsetjmp(recovery, 1) == 0) run();
  return fault;
}

// The twin is the reference: the same code must fail in the same way in ring 3.
void expect_fault(Box& box, int signal, const Writer& write, const Registers& registers = {}) {
  const uint32_t entry = box.add([&](Code& c) {
    for (const Gp& differs : {eax, ecx, esi, edi, r11d}) c.xor_(differs, differs);
    c.read_cs(r14);
    write(c);
  });
  Fault boxed = fault_of([&] { (void)Box::run(entry, registers); });
  Fault native = fault_of([&] { (void)box.run_in_twin(entry, registers); });
  EXPECT_EQ(std::exchange(boxed.registers[REG_R14], 0), ring0_cs);
  EXPECT_EQ(std::exchange(native.registers[REG_R14], 0), ring3_cs);
  EXPECT_EQ(boxed.signal, signal);
  EXPECT_EQ(native.signal, signal);
  EXPECT_EQ(boxed.code, native.code);
  EXPECT_EQ(boxed.where, native.where);
  EXPECT_EQ(boxed.registers, native.registers);
}

Writer write_to(uint64_t target) {
  return [=](Code& c) {
    c.constant(rax, target);
    c.mov(ptr(rax), ecx);
  };
}

void* map_page(int protection) {
  return mmap(nullptr, PRIVBOX_PAGE, protection, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
}

BOX_TEST(Fault, OfMemoryIsTheSignalOfRing3) {
  Box box;
  expect_fault(box, SIGSEGV, write_to(16));
  expect_fault(box, SIGSEGV, write_to(address(map_page(PROT_READ))));
  expect_fault(box, SIGSEGV, write_to(address(map_page(PROT_NONE))));
  expect_fault(box, SIGSEGV, write_to(1UL << 62));
  const int empty_file = memfd_create("empty", 0);
  expect_fault(box, SIGBUS, write_to(address(mmap({}, 1, PROT_WRITE, MAP_SHARED, empty_file, 0))));
  expect_fault(box, SIGSEGV, [](Code& c) { c.movaps(xmm0, ptr(r9, 1)); });
}

BOX_TEST(Fault, NearTheKernelIsTheSignalOfRing3) {
  Box box;
  const auto masked = [](int32_t displacement) {
    return [=](Code& c) {
      c.mask(rax, rbx);
      c.mov(rcx, ptr(rax, displacement));
    };
  };
  expect_fault(box, SIGSEGV, masked(-8));
  expect_fault(box, SIGSEGV, masked(-PRIVBOX_REACH));
  expect_fault(box, SIGSEGV, masked(0), {.rbx = 0xffffffff81000000});
  expect_fault(box, SIGSEGV, masked(INT32_MAX), {.rbx = -1UL});
  expect_fault(box, SIGSEGV, [](Code& c) {
    c.constant(rdi, 0);
    c.mov(rcx, -1);
    c.std();
    c.rep().stosq();
  });
}

BOX_TEST(Fault, OfTheStackSegmentIsTheSignalOfRing3) {
  const Writer write = [](Code& c) {
    c.constant(rbp, 1UL << 62);
    c.mov(ecx, ptr(rbp));
  };
  // A real CPU raises #SS, hence SIGBUS; QEMU raises #GP.
  Box box;
  const uint32_t entry = box.add(write);
  const int signal = fault_of([&] { (void)box.run_in_twin(entry); }).signal;
  ASSERT_NE(signal, 0);
  expect_fault(box, signal, write);
}

BOX_TEST(Fault, OfAProtectionKeyIsTheSignalOfRing3) {
  Box box;
  void* page = map_page(PROT_READ | PROT_WRITE);
  *static_cast<int*>(page) = 1;
  const int key = pkey_alloc(0, PKEY_DISABLE_ACCESS);
  if (key < 0) GTEST_SKIP() << "the CPU has no protection keys";
  ASSERT_EQ(pkey_mprotect(page, PRIVBOX_PAGE, PROT_READ | PROT_WRITE, key), 0);
  expect_fault(box, SIGSEGV, write_to(address(page)));
  EXPECT_EQ(fault.code, SEGV_PKUERR);
}

BOX_TEST(Fault, OfArithmeticIsTheSignalOfRing3) {
  static const uint16_t trap_on_zero_divide = 0x37b;
  Box box;
  expect_fault(box, SIGILL, [](Code& c) { c.ud2(); });
  expect_fault(box, SIGFPE, [](Code& c) { c.div(ecx); });
  expect_fault(box, SIGFPE, [](Code& c) {
    c.constant(rax, address(&trap_on_zero_divide));
    c.fldcw(word_ptr(rax));
    c.fld1();
    c.fldz();
    c.fdivp(st1);
    c.fwait();
  });
}

BOX_TEST(Fault, OfSimdIsTheSignalOfRing3) {
  static const uint32_t trap_on_all = 0;
  const Writer write = [](Code& c) {
    c.constant(rax, address(&trap_on_all));
    c.ldmxcsr(dword_ptr(rax));
    c.xorps(xmm0, xmm0);
    c.divss(xmm0, xmm0);
  };
  Box box;
  const uint32_t entry = box.add(write);
  if (fault_of([&] { (void)box.run_in_twin(entry); }).signal == 0) {
    __builtin_ia32_ldmxcsr(0x1f80);
    GTEST_SKIP() << "this emulator raises no #XM, in ring 3 either";
  }
  expect_fault(box, SIGFPE, write);
}

BOX_TEST(Fault, OnDemandPagesIsInvisibleWhileAnotherThreadMaps) {
  constexpr int pages = 2000;
  void* memory = mmap(nullptr, size_t{pages} * PRIVBOX_PAGE, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  const std::jthread mapper([](const std::stop_token& stop) {
    while (!stop.stop_requested()) munmap(map_page(PROT_READ), PRIVBOX_PAGE);
  });
  const Exit exit = Box().run([&](Code& c) {
    c.constant(rdi, address(memory));
    c.mov(ecx, pages * PRIVBOX_PAGE / 8);
    c.mov(eax, 77);
    c.rep().stosq();
  });
  EXPECT_EQ(exit.r15, ring0_cs);
  EXPECT_EQ(static_cast<uint64_t*>(memory)[pages * PRIVBOX_PAGE / 8 - 1], 77);
  EXPECT_EQ(counts().side_exits, 1);
}

// Faults inside a call on a page that the handler then opens, after it has had the context.
Exit run_with_handler(void (*edit)(greg_t*)) {
  static void* page;
  static void (*editor)(greg_t*);
  static Box box;
  page = map_page(PROT_NONE);
  editor = edit;
  handle(SIGSEGV, [](int, siginfo_t*, void* context) {
    mprotect(page, PRIVBOX_PAGE, PROT_WRITE);
    editor(registers_of(context));
  });
  return box.run([](Code& c) {
    const asmjit::Label function = c.newLabel();
    const asmjit::Label done = c.newLabel();
    c.call(function);
    c.mov(r13d, 1);
    c.jmp(done);
    c.landing(function);
    c.constant(rax, address(page));
    c.mov(byte_ptr(rax), 1);
    c.read_cs(r14);
    c.ret();
    c.bind(done);
  });
}

BOX_TEST(Sigreturn, ResumesRing0WithItsReturnStack) {
  const Exit exit = run_with_handler([](greg_t*) {});
  EXPECT_EQ(exit.r13, 1);
  EXPECT_EQ(exit.r15, ring0_cs);
  EXPECT_EQ(counts().invokes, 1);
  EXPECT_EQ(counts().side_exits, 2);
}

BOX_TEST(Sigreturn, WithAnyRegisterChangedStaysInRing3) {
  static int which;
  for (which = REG_R8; which <= REG_RCX; which++) {
    const Exit exit = run_with_handler([](greg_t* registers) { registers[which] ^= 8; });
    EXPECT_EQ(exit.r14, ring3_cs) << which;
  }
  static greg_t flag;
  for (const uint64_t each : {1UL, flag_df, flag_ac}) {
    flag = static_cast<greg_t>(each);
    EXPECT_EQ(run_with_handler([](greg_t* r) { r[REG_EFL] ^= flag; }).r14, ring3_cs) << flag;
  }
  EXPECT_EQ(run_with_handler([](greg_t* r) { r[REG_RIP] += 3; }).r14, ring3_cs);
  const auto move_stack = [](greg_t* r) {
    auto* stack = reinterpret_cast<uint64_t*>(r[REG_RSP]);
    stack[-1] = stack[0];
    r[REG_RSP] -= 8;
  };
  EXPECT_EQ(run_with_handler(move_stack).r14, ring3_cs);
}

BOX_TEST(Sigreturn, CannotNameRing0) {
  static greg_t in_box;
  Box box;
  // A dispatch leaves the address of the box's table in r11.
  in_box = static_cast<greg_t>(box.run([](Code& c) { c.dispatch(); }).r11) + PRIVBOX_CODE;
  const auto forge = [](Handler forger) {
    return WTERMSIG(in_child([&] {
      handle(SIGILL, forger);
      Box().run([](Code& c) { c.ud2(); });
    }));
  };
  EXPECT_EQ(forge([](int, siginfo_t*, void* c) { registers_of(c)[REG_RIP] = in_box; }), SIGSEGV);
  EXPECT_EQ(forge([](int, siginfo_t*, void* c) {
              registers_of(c)[REG_RIP] = in_box;
              registers_of(c)[REG_CSGSFS] = ring0_cs | 0x18L << 48;
            }),
            SIGSEGV);
}

BOX_TEST(Sigreturn, AfterAnotherInvokeStaysInRing3) {
  static uint64_t handler_ring;
  const auto invoke = [](greg_t*) {
    // The harness has one crossing to a thread, so go in by hand and come back by a fault.
    static sigjmp_buf back;
    handle(SIGILL, [](int, siginfo_t*, void* context) {
      handler_ring = registers_of(context)[REG_RBX];
      siglongjmp(back, 1);
    });
    Code code(PRIVBOX_CODE + PRIVBOX_PAGE);
    const uint32_t entry = code.entry();
    code.read_cs(rbx);
    const Bytes image = code.image();
    load(address(image.data()), image.size());
    if (sigsetjmp(back, 1) == 0) {
      syscall(SYS_arch_prctl, ARCH_PRIVBOX_INVOKE, entry, 0, 0, 0, 0);
    }
  };
  EXPECT_EQ(run_with_handler(invoke).r14, ring3_cs);
  EXPECT_EQ(handler_ring, ring0_cs);
}

// Interrupts land on every kind of instruction: doors, landings and dispatches.
BOX_TEST(Signal, AStormShowsOnlyTheTwinAndLeaksNothing) {
  static std::atomic<int> seen;
  static std::atomic<int> leaks;
  static uint64_t twin;
  static uint64_t table;
  Box box;
  twin = box.twin();
  table = box.run([](Code& c) { c.dispatch(); }).r11;
  const uint32_t entry = box.add([](Code& c) {
    const asmjit::Label again = c.newLabel();
    const asmjit::Label function = c.newLabel();
    const asmjit::Label done = c.newLabel();
    c.mov(ebx, 200);
    c.bind(again);
    c.call(function);
    c.mov(r11d, 1);
    c.dispatch();
    c.landing(function);
    c.system_call(SYS_getppid);
    c.ret();
    c.slot(1, c.entry());
    c.ret();
    c.slot(PRIVBOX_EMPTY_SLOT, c.entry());
    c.dec(ebx);
    c.jnz(again);
    c.bind(done);
  });
  handle(SIGALRM, [](int, siginfo_t*, void* context) {
    const greg_t* registers = registers_of(context);
    if (static_cast<uint64_t>(registers[REG_RIP]) - twin >= PRIVBOX_SIZE) return;
    seen++;
    for (int i = REG_R8; i <= REG_RIP; i++) {
      const auto value = static_cast<uint64_t>(registers[i]);
      if (registers[i] < -4096 && value != table) leaks++;
    }
    if ((registers[REG_EFL] & flag_ac) != 0 || (registers[REG_CSGSFS] & 0xffff) != ring3_cs)
      leaks++;
  });
  tick_every(1000);
  while (seen < 1500) {
    const Exit exit = Box::run(entry);
    ASSERT_EQ(exit.rbx, 0);
    ASSERT_EQ(exit.flags & flag_ac, 0);
  }
  tick_every(0);
  EXPECT_EQ(leaks, 0);
  EXPECT_GT(counts().gate_calls, 1500);
}

BOX_TEST(Leak, X87StateAndRegistersHoldNoKernelAddress) {
  static std::array<uint64_t, 64> state alignas(64);
  Box box;
  const uint64_t table = box.run([](Code& c) { c.dispatch(); }).r11;
  const uint32_t entry = box.add([](Code& c) {
    c.fld(dword_ptr(r9));
    c.fstp(dword_ptr(r9));
    c.system_call(SYS_sched_yield);
  });
  const Exit exit = Box::run(entry);
  __builtin_ia32_fxsave64(state.data());
  EXPECT_EQ(exit.r15, ring0_cs);
  EXPECT_EQ(exit.rcx, 0);
  const auto is_harmless = [&](uint64_t value) {
    return value >> 63 == 0 || value - table < PRIVBOX_SIZE;
  };
  for (const uint64_t value : std::bit_cast<std::array<uint64_t, 17>>(Registers{exit})) {
    EXPECT_TRUE(is_harmless(value)) << std::hex << value;
  }
  EXPECT_TRUE(is_harmless(state[1])) << "the last x87 instruction";
  EXPECT_TRUE(is_harmless(state[2])) << "the last x87 operand";
  // The box's address is the same on every boot, so it tells nothing of the kernel's.
  EXPECT_TRUE(table == -241UL << 39 || table == -241UL << 48) << std::hex << table;
}

BOX_TEST(Leak, NothingIsWrittenToTheTwinsStack) {
  Box box;
  const uint32_t entry = box.add([](Code& c) {
    const asmjit::Label function = c.newLabel();
    c.call(function);
    c.landing(function);
    c.system_call(SYS_sched_yield);
    c.store(map_page(PROT_WRITE), 1);
  });
  const Exit exit = Box::run(entry);
  EXPECT_EQ(exit.r15, ring0_cs);
  const auto* floor = reinterpret_cast<uint64_t*>(exit.rsp);
  EXPECT_EQ(std::count(floor - 1024, floor, 0), 1024);
}

BOX_TEST(Leak, TheBoxIsOutOfReachOfRing3AndOfItself) {
  Box box;
  const uint64_t table = box.run([](Code& c) { c.dispatch(); }).r11;
  for (const uint64_t offset : {PRIVBOX_TABLE, PRIVBOX_DOORS, PRIVBOX_CODE}) {
    auto* target = reinterpret_cast<char*>(table + offset);
    EXPECT_EQ(fault_of([&] { *static_cast<volatile char*>(target) = 0; }).signal, SIGSEGV);
    EXPECT_EQ(write(STDOUT_FILENO, target, 8), -1);
    const Writer read = [](Code& c) {
      c.mask(rax, rbx);
      c.mov(rcx, ptr(rax));
    };
    expect_fault(box, SIGSEGV, read, {.rbx = table + offset});
  }
}

}  // namespace
}  // namespace harness
