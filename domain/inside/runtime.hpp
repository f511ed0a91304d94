// SPDX-License-Identifier: MIT
// A domain that loads a library gets a dynamic loader and a C library of its own. So the library's
// constructors, malloc, stdio and thread variables are all inside, and share nothing with the host.
#pragma once

#include <dlfcn.h>
#include <sys/rseq.h>

#include <cstddef>

#include "../protocol/gate.hpp"
#include "elf.hpp"

namespace privbox::monitor::inside {

inline constexpr char kLoader[] = "/lib64/ld-linux-x86-64.so.2";

inline u64 read_fs() {
  u64 base = 0;
  asm volatile("rdfsbase %0" : "=r"(base));
  return base;
}

inline void write_fs(u64 base) { asm volatile("wrfsbase %0" : : "r"(base) : "memory"); }

// The loader wants a program. This one needs libc, imports the LibcFunctions, and has thread
// variables in the place of the host's, so that the host's code finds errno where it expects it.
struct Program {
  static constexpr u64 kImports = sizeof(LibcFunctions) / 8;
  static constexpr char kNames[] =
      "\0libc.so.6\0dlopen\0dlsym\0dlerror\0pthread_create\0pthread_detach\0uselocale\0__rseq_"
      "offset";

  Elf64_Phdr headers[6];
  Elf64_Dyn dynamic[10];
  Elf64_Sym symbols[kImports + 1];
  Elf64_Rela imports[kImports];
  u32 hash[3 + kImports + 1];

  // In zeroed memory.
  void describe(Home& home) {
    const u64 base = address_of(this);
    const auto header = [&](int index, u32 type, u64 address, u64 size, u64 alignment) {
      headers[index] = {type, PF_R | PF_W, 0, address - base, 0, size, size, alignment};
    };
    header(0, PT_PHDR, base, sizeof headers, 8);
    header(1, PT_INTERP, address_of(kLoader), sizeof kLoader, 1);
    header(2, PT_LOAD, base, sizeof *this, kPage);
    header(3, PT_DYNAMIC, address_of(dynamic), sizeof dynamic, 8);
    header(4, PT_TLS, home.tls_image, home.tls_size, 64);
    header(5, PT_GNU_STACK, base, 0, 16);
    Elf64_Dyn* entry = dynamic;
    const auto add = [&entry](i64 tag, u64 value) { *entry++ = {tag, {value}}; };
    add(DT_NEEDED, 1);
    add(DT_STRTAB, address_of(kNames) - base);
    add(DT_STRSZ, sizeof kNames);
    add(DT_SYMTAB, offsetof(Program, symbols));
    add(DT_SYMENT, sizeof(Elf64_Sym));
    add(DT_HASH, offsetof(Program, hash));
    add(DT_RELA, offsetof(Program, imports));
    add(DT_RELASZ, sizeof imports);
    add(DT_RELAENT, sizeof(Elf64_Rela));
    hash[0] = 1;
    hash[1] = kImports + 1;
    u32 name = 1;
    for (u64 index = 0; index < kImports; ++index) {
      while (*static_cast<const volatile char*>(kNames + name++) != '\0') {
      }
      symbols[index + 1] = {name, ELF64_ST_INFO(STB_GLOBAL, STT_NOTYPE), 0, SHN_UNDEF, 0, 0};
      imports[index] = {address_of(&home.libc) + 8 * index - base,
                        ELF64_R_INFO(index + 1, R_X86_64_GLOB_DAT), 0};
    }
  }
};

// Runs the loader on a stack as exec leaves it. It ends by jumping to AT_ENTRY, which is here.
[[gnu::noinline]] inline void run_loader(u64 entry, u64* stack, u64* at_entry) {
  asm volatile(
      "lea -128(%%rsp), %%rsp; push %%rbp\n"
      "lea 1f(%%rip), %%rax; mov %%rax, (%2); mov %%rsp, 512(%1)\n"
      "mov %1, %%rsp; xor %%edx, %%edx; jmp *%0\n"
      "1: mov 512(%%rsp), %%rsp; pop %%rbp; lea 128(%%rsp), %%rsp"
      : "+D"(entry), "+S"(stack), "+c"(at_entry)
      :
      : "rax", "rbx", "rdx", "r8", "r9", "r10", "r11", "r12", "r13", "r14", "r15", "xmm0", "xmm1",
        "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8", "xmm9", "xmm10", "xmm11", "xmm12",
        "xmm13", "xmm14", "xmm15", "cc", "memory");
}

// Returns 0, or -errno.
inline i64 boot(Home& home, const Machine& machine) {
  constexpr u64 kStackSize = u64{256} << 10;
  const Locked locked(home.boot_lock);
  if (home.first_thread != 0) return 0;
  Elf loader;
  if (const i64 error = map_elf(kLoader, loader)) return error;
  const i64 memory =
      system_call(SYS_mmap, 0, kStackSize + 2 * kPage, kReadWrite, kAnonymous, -1, 0);
  if (memory < 0) return memory;
  auto* program = pointer_to<Program>(memory + kStackSize + kPage);
  program->describe(home);
  u64* const stack = pointer_to<u64>(memory + kStackSize);
  volatile u64* next = stack;
  const auto put = [&next](u64 first, u64 second) {
    next[0] = first;
    next[1] = second;
    next = next + 2;
  };
  put(1, address_of("domain"));
  put(0, 0);
  put(AT_ENTRY, 0);
  put(AT_PHDR, address_of(program));
  put(AT_PHNUM, sizeof program->headers / sizeof(Elf64_Phdr));
  put(AT_PAGESZ, kPage);
  put(AT_BASE, loader.base);
  put(AT_RANDOM, address_of(home.random));
  put(AT_CLKTCK, 100);
  put(AT_SYSINFO_EHDR, machine.vdso);
  put(AT_HWCAP, machine.features);
  put(AT_HWCAP2, machine.more_features);
  if (machine.signal_stack != 0) put(AT_MINSIGSTKSZ, machine.signal_stack);
  const u64 own = read_fs();
  run_loader(loader.entry, stack, stack + 5);
  home.first_thread = read_fs();
  write_fs(own);
  return 0;
}

// Makes the calling thread one of the C library's, by a pthread_create that starts nothing.
// The monitor starts it when the calling thread is gone.
inline void join_runtime(Home& home) {
  constexpr i64 kGlobalLocale = -1;
  if (home.first_thread.load(std::memory_order_acquire) == 0) return;
  u64 thread = read_fs();
  // The monitor's seats have no vector of thread variables.
  if (pointer_to<u64>(thread)[1] != 0) return;
  const Locked locked(home.boot_lock);
  const u64 own = thread;
  write_fs(home.first_thread);
  ask_directly(request::SkipClone{});
  const int error = home.libc.pthread_create(
      &thread, nullptr, [](void* none) { return none; }, nullptr);
  write_fs(error == 0 ? thread : own);
  if (error != 0) __builtin_trap();
  home.libc.pthread_detach(thread);
  // What the thread's own start would have done.
  home.libc.uselocale(kGlobalLocale);
  pointer_to<struct rseq>(thread + *home.libc.rseq_offset)->cpu_id =
      RSEQ_CPU_ID_REGISTRATION_FAILED;
}

// The Enter of every domain.
inline i64 enter(void* packet, void* object, Entry* entry, u64, Home* home) {
  join_runtime(*home);
  return entry(packet, object);
}

// What the parent sends to load a library, or to find a function.
struct Lookup {
  Home* home;
  Machine machine;
  bool is_library;
  u64 result;
  char text[1024];  // the name, and then what went wrong
};

inline i64 look_up(void* packet, void*) {
  auto& lookup = *static_cast<Lookup*>(packet);
  Home& home = *lookup.home;
  const LibcFunctions& libc = home.libc;
  const char* problem = "no library has been loaded";
  if (lookup.is_library && boot(home, lookup.machine) != 0) problem = "its loader cannot start";
  if (home.first_thread != 0) {
    join_runtime(home);
    lookup.result = address_of(lookup.is_library ? libc.dlopen(lookup.text, RTLD_NOW | RTLD_GLOBAL)
                                                 : libc.dlsym(RTLD_DEFAULT, lookup.text));
    problem = lookup.result == 0 ? libc.dlerror() : nullptr;
  }
  Writer writer(lookup.text);
  writer << (problem != nullptr ? problem : "");
  if (std::string_view(lookup.text, writer.size()).ends_with("map segment from shared object"))
    writer << ". It may have bytes that could change protection keys. " << kCodeRemedy;
  return 0;
}

}  // namespace privbox::monitor::inside
