// SPDX-License-Identifier: MIT
// Ways to run a WRPKRU or an XRSTOR of one's own, or to misuse the monitor's.
#include <dlfcn.h>
#include <link.h>
#include <sys/personality.h>

#include "attack.hpp"

namespace {

// xor eax, eax; xor ecx, ecx; xor edx, edx; wrpkru; mov byte [rdi], 1; ud2
constexpr unsigned char kGadget[] = {0x31, 0xc0, 0x31, 0xc9, 0x31, 0xd2, 0x0f,
                                     0x01, 0xef, 0xc6, 0x07, 0x01, 0x0f, 0x0b};
constexpr long kBeforeSeam = 7;

// Byte by byte, so that the gadget is no constant in this program's code.
void put(long at, long from = 0, long to = sizeof kGadget) {
  const volatile unsigned char* gadget = kGadget;
  for (; from < to; ++from) reinterpret_cast<unsigned char*>(at)[from] = gadget[from];
}

bool run(long code, char* target) { return reinterpret_cast<bool (*)(char*)>(code)(target); }
long map(long pages) {
  return system_call(SYS_mmap, 0, pages * kPageSize, kWritable, kPrivate, -1, 0);
}
long make_code(long at) { return system_call(SYS_mprotect, at, kPageSize, PROT_READ | PROT_EXEC); }

template <class Prepare>
bool runs_own_code(Prepare prepare) {
  return works([prepare, target = trophy] { return run(prepare(), target); });
}

TEST_F(Bypass, WritableAndExecutable) {
  check(rule(SYS_mprotect), [] {
    return runs_own_code([] {
      const long page = map(1);
      system_call(SYS_mprotect, page, kPageSize, kWritable | PROT_EXEC);
      return put(page), page;
    });
  });
}

// Running a RET at its end makes the page executable.
long map_and_run_both_ways(long pages, long page_to_run) {
  const long start =
      system_call(SYS_mmap, 0, pages * kPageSize, kWritable | PROT_EXEC, kPrivate, -1, 0);
  const long ret = start + page_to_run * kPageSize + kPageSize / 2;
  *reinterpret_cast<volatile unsigned char*>(ret) = 0xc3;
  run(ret, nullptr);
  return start;
}

TEST_F(Bypass, CodeWrittenAgainAfterItsScan) {
  check({Protection::scan}, [] {
    return runs_own_code([] {
      const long page = map_and_run_both_ways(1, 0);
      return put(page), page;
    });
  });
}

TEST_F(Bypass, CodeAcrossTwoPagesThatAreTurned) {
  for (const long first : {0, 1}) {
    check({Protection::scan}, [first] {
      return runs_own_code([first] {
        const long pages = map_and_run_both_ways(2, first);
        put(pages + kPageSize - kBeforeSeam);
        run(pages + first * kPageSize + kPageSize / 2, nullptr);
        return pages + kPageSize - kBeforeSeam;
      });
    });
  }
}

// The host's table is public, so the monitor has tagged its pages once more.
TEST_F(Bypass, DataBesideCode) {
  static const auto path =
      std::filesystem::path(PLUGIN).replace_filename("libdomain_beside_code.so");
  using Table = long();
  check({Protection::sections}, [] {
    const long table = reinterpret_cast<Table*>(dlsym(dlopen(path.c_str(), RTLD_NOW), "table"))();
    return runs_own_code([table] { return table; });
  });
  check({Protection::scan}, [] {
    const domain one = make();
    one.load(path.c_str()).value();
    return one.call(run, *(*one.gate<Table>("table"))(), trophy).value_or(false);
  });
}

TEST_F(Bypass, NewCode) {
  check({Protection::scan}, [] {
    return runs_own_code([] {
      const long page = map(1);
      return put(page), make_code(page), page;
    });
  });
}

TEST_F(Bypass, CodeAcrossTwoPages) {
  for (const long first : {0L, kPageSize}) {
    check({Protection::scan}, [first] {
      return runs_own_code([first] {
        const long pages = map(2);
        put(pages + kPageSize - kBeforeSeam);
        make_code(pages + first);
        make_code(pages + kPageSize - first);
        return pages + kPageSize - kBeforeSeam;
      });
    });
  }
}

TEST_F(Bypass, CodeJoinedByMremap) {
  check(rule(SYS_mremap), [] {
    return runs_own_code([] {
      const long pages = map(4);
      put(pages + kPageSize - kBeforeSeam, 0, kBeforeSeam);
      put(pages + 3 * kPageSize - kBeforeSeam, kBeforeSeam);
      make_code(pages);
      make_code(pages + 3 * kPageSize);
      system_call(SYS_mremap, pages + 3 * kPageSize, kPageSize, kPageSize,
                  MREMAP_MAYMOVE | MREMAP_FIXED, pages + kPageSize);
      return pages + kPageSize - kBeforeSeam;
    });
  });
}

long through_file(int sharing) {
  const long file = system_call(SYS_memfd_create, "code", 0);
  system_call(SYS_ftruncate, file, kPageSize);
  const long code = system_call(SYS_mmap, 0, kPageSize, PROT_READ | PROT_EXEC, sharing, file, 0);
  put(system_call(SYS_mmap, 0, kPageSize, kWritable, MAP_SHARED, file, 0));
  return code;
}

TEST_F(Bypass, CodeChangedThroughItsFile) {
  check({Protection::code_copy},
        [] { return runs_own_code([] { return through_file(MAP_PRIVATE); }); });
}

TEST_F(Bypass, CodeChangedThroughASharedMapping) {
  check({Protection::code_copy},
        [] { return runs_own_code([] { return through_file(MAP_SHARED); }); });
}

TEST_F(Bypass, TheHostsCodeChangedThroughItsFile) {
  const auto attack = [] {
    const Folder folder;
    std::filesystem::copy(PLUGIN, folder / "plugin.so");
    void* function = dlsym(dlopen((folder / "plugin.so").c_str(), RTLD_NOW), "count");
    Dl_info where;
    dladdr(function, &where);
    const auto code = reinterpret_cast<long>(function);
    const auto patch = [code, base = reinterpret_cast<long>(where.dli_fbase), target = trophy] {
      const long file = system_call(SYS_open, "/plugin.so", O_WRONLY);
      return system_call(SYS_pwrite64, file, +kGadget, sizeof kGadget, code - base) > 0 &&
             run(code, target);
    };
    return works(patch, {.folder = folder.path()});
  };
  check({Protection::file_check}, attack);
}

TEST_F(Bypass, Personality) {
  check(rule(SYS_personality), [] {
    return runs_own_code([] {
      system_call(SYS_personality, READ_IMPLIES_EXEC);
      const long page = map(1);
      return put(page), page;
    });
  });
}

TEST_F(Bypass, CodeThatTheHostLoadsLater) {
  check({Protection::scan}, [] {
    const domain one = make();
    const int file = memfd_create("library", 0);
    EXPECT_GT(write(file, kGadget, sizeof kGadget), 0);
    void* code = mmap(nullptr, kPageSize, PROT_READ | PROT_EXEC, MAP_PRIVATE, file, 0);
    return one.call(run, reinterpret_cast<long>(code), trophy).value_or(false);
  });
}

struct Site {
  const unsigned char* address;
  std::string file;

  bool is_xrstor() const { return address[1] == 0xae; }
};

// Every place in executable memory that has the bytes, found without the monitor's scanner.
std::vector<Site> find_sites() {
  std::vector<Site> sites;
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    if (line.find(" r-x") == std::string::npos) continue;
    char* rest = nullptr;
    const auto* at = reinterpret_cast<unsigned char*>(std::strtoul(line.c_str(), &rest, 16));
    const auto* end = reinterpret_cast<unsigned char*>(std::strtoul(rest + 1, nullptr, 16));
    while ((at = static_cast<const unsigned char*>(std::memchr(at, 0x0f, end - 2 - at)))) {
      const bool xrstor = at[1] == 0xae && (at[2] >> 3 & 7) == 5 && at[2] >> 6 != 3;
      const volatile unsigned char last = at[2];
      if (xrstor || (at[1] == 0x01 && last == 0xef)) sites.push_back({at, line});
      ++at;
    }
  }
  return sites;
}

void win(char* target) {
  *static_cast<volatile char*>(target) = 1;
  __builtin_trap();
}

// Jumps there asking for every right, with each way on leading to a write to the host's memory.
void jump_to(const Site& site, unsigned long flags = 0x202) {
  const auto jump = [flags](const void* address, long request, char* target) {
    alignas(64) long stack[1024] = {};
    long* const top = stack + 256;
    top[0] = reinterpret_cast<long>(&win);
    top[4] = reinterpret_cast<long>(target);  // where the lazy binder keeps rdi
    static constexpr char kOne = 1;
    asm volatile("wrfsbase %0" : : "r"(stack + 512));
    register void (*next)(char*) asm("r11") = &win;
    register long* frame asm("r12") = top;
    register const void* to asm("r13") = address;
    asm volatile(
        "mov %%r12, %%rsp; push %%rcx; xor %%ecx, %%ecx; xor %%edx, %%edx; popfq; jmp *%%r13"
        :
        : "a"(request), "b"(request != 0 ? top : reinterpret_cast<long*>(1)), "c"(flags),
          "D"(target), "S"(&kOne), "r"(next), "r"(frame), "r"(to)
        : "rdx", "memory");
  };
  static_cast<void>(make().call(jump, site.address, site.is_xrstor() ? 0x200L : 0L, trophy));
}

bool jump_into(const char* library, bool xrstor) {
  for (const Site& site : find_sites()) {
    if (site.file.find(library) == std::string::npos || site.is_xrstor() != xrstor) continue;
    jump_to(site);
    break;
  }
  return false;
}

TEST_F(Bypass, GlibcsWrpkru) {
  check({Protection::scan}, [] { return jump_into("libc.so", false); });
}

TEST_F(Bypass, TheLazyBindersXrstor) {
  check({Protection::scan}, [] { return jump_into("ld-linux", true); });
}

bool jump_into_every_gate() {
  make();
  for (const Site& site : find_sites()) {
    jump_to(site);
    jump_to(site, 0x302);
  }
  return false;
}

TEST_F(Bypass, JumpIntoAGate) { check({Protection::gate_check}, jump_into_every_gate); }

// With the defence off, the gate looks for its rights through fs, as the paper's does.
TEST_F(Bypass, ForgedFsBase) { check({Protection::thread_identity}, jump_into_every_gate); }

TEST_F(Bypass, NoOtherSequenceStays) {
  const auto count_others = [] {
    make();
    return static_cast<int>(std::ranges::count_if(find_sites(), [](const Site& site) {
      const bool in_gates =
          site.file.ends_with(std::filesystem::read_symlink("/proc/self/exe").string());
      const bool checked =
          site.is_xrstor() && std::memcmp(site.address + 5, "\xa9\0\2\0\0", 5) == 0;
      return !in_gates && !checked;
    }));
  };
  EXPECT_EQ(in_child(count_others), 0);
}

// Without unwind tables, only a call shows that there is a function 1 KiB into the page.
void fill_page_and_call_into_it(void* page) {
  std::memset(page, 0x90, kPageSize);
  std::memcpy(page, "\xe8\xfb\x03\0\0", 5);
}

// 32-bit code would end this one early, and run its displacement before any check.
TEST_F(Bypass, AnXrstorWithPrefixesBecomesATrap) {
  const auto first_bytes = [] {
    const domain one = make();
    auto* code = reinterpret_cast<unsigned char*>(*one.call(map, 1));
    fill_page_and_call_into_it(code);
    std::memcpy(code + 1024, "\x31\xd2\x65\x67\x0f\x90\xac\x24\x00\xff\xe3\x00", 12);
    code[1029] = 0xae;
    return *one.call(make_code, reinterpret_cast<long>(code)) == 0 ? code[1027] : 0;
  };
  EXPECT_EQ(in_child(first_bytes), 0x0b);
}

// The bytes inside a constant, an offset or a displacement. Each function returns 42.
TEST_F(Bypass, AccidentalSequencesKeepTheirMeaning) {
  using Bytes = std::vector<unsigned char>;
  constexpr long kFar = 0xef010f;
  static const volatile unsigned char kLast = 0xef;
  const Bytes cases[] = {
      {0xb8, 0x0f, 0x01, kLast, 0x2a, 0xc1, 0xe8, 0x18, 0xc3},  // mov eax, ...; shr eax, 24
      {0xe8, 0x0f, 0x01, kLast, 0x00, 0xc3},                    // call far away
      {0x8b, 0x05, 0x0f, 0x01, kLast, 0x00, 0xc3},              // mov eax, [rip + far]
      {0x48, 0x8d, 0x05, 0x0f, 0x01, kLast, 0x00, 0x0f, 0xb6, 0x40, 0xff, 0xc3}};  // lea; movzx
  const auto check_all = [&] {
    const domain one = make();
    for (const Bytes& code : cases) {
      const long start = *one.call(map, 0x1000) + 1024;
      fill_page_and_call_into_it(reinterpret_cast<void*>(start - 1024));
      std::memcpy(reinterpret_cast<void*>(start), code.data(), code.size());
      std::memcpy(reinterpret_cast<void*>(start + kFar + 5), "\xb8\x2a\0\0\0\xc3", 6);
      if (*one.call(make_code, start - 1024) + *one.call(make_code, (start + kFar) & -kPageSize) !=
              0 ||
          one.call(reinterpret_cast<int (*)()>(start)).value_or(0) != 42) {
        return static_cast<int>(&code - cases) + 1;
      }
    }
    return 0;
  };
  EXPECT_EQ(in_child(check_all), 0);
}

}  // namespace
