// SPDX-License-Identifier: MIT
// Code that shares its segment with data, that is written at run time, or that makes many calls.
#include <dlfcn.h>

#include <atomic>
#include <thread>

#include "support.hpp"

namespace {

using Code = DomainTest;
using Table = const unsigned char*();

constexpr long kPageSize = 4096;

std::string beside_code() {
  return std::filesystem::path(PLUGIN).replace_filename("libdomain_beside_code.so");
}

bool is_intact(const unsigned char* table) { return table[6] == 0x0f && table[7] == 0x01; }

bool is_intact_in_host(void* library) {
  return library != nullptr && is_intact(reinterpret_cast<Table*>(dlsym(library, "table"))());
}

TEST_F(Code, BesideDataLoadsInADomainAndInTheHost) {
  const domain one = make();
  one.load(beside_code().c_str()).value();
  EXPECT_TRUE(*one.call(is_intact, *(*one.gate<Table>("table"))()));
  EXPECT_EQ(in_child([] { return is_intact_in_host(dlopen(beside_code().c_str(), RTLD_NOW)); }), 1);
}

// mov eax, value; ret
void emit(long at, int value) {
  auto* code = reinterpret_cast<volatile unsigned char*>(at);
  code[0] = 0xb8;
  for (int byte = 0; byte < 4; ++byte) code[1 + byte] = value >> 8 * byte;
  code[5] = 0xc3;
}

int run(long at) { return reinterpret_cast<int (*)()>(at)(); }

long map_both_ways(const domain& in, long pages) {
  return call_from(in, SYS_mmap, 0, pages * kPageSize, PROT_READ | PROT_WRITE | PROT_EXEC,
                   MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
}

TEST_F(Code, ThatIsWrittenRunsAndIsNeverBothAtOnce) {
  const domain one = make();
  const long across = map_both_ways(one, 2) + kPageSize - 3;
  for (int value = 1; value < 4; ++value) {
    one.call(emit, across, value).value();
    EXPECT_EQ(read_file("/proc/self/maps").find(" rwx"), std::string::npos);
    EXPECT_EQ(*one.call(run, across), value);
    EXPECT_EQ(read_file("/proc/self/maps").find(" rwx"), std::string::npos);
  }
}

TEST_F(Code, ThatWasWrittenLosesWhatMprotectTakes) {
  const domain one = make();
  const long pages = map_both_ways(one, 2);
  one.call([pages] { emit(pages, 1), emit(pages + kPageSize, 2), run(pages); }).value();
  ASSERT_EQ(call_from(one, SYS_mprotect, pages, 2 * kPageSize, PROT_READ), 0);
  for (const long page : {pages, pages + kPageSize}) {
    EXPECT_EQ(signal_of(one.call(run, page)), SIGSEGV);
    EXPECT_EQ(signal_of(one.call(emit, page, 3)), SIGSEGV);
  }
}

TEST_F(Code, LosesNoWriteWhileAnotherThreadRunsItsPage) {
  constexpr int kWrites = 300;
  const domain one = make();
  const long page = map_both_ways(one, 1);
  auto* const count = reinterpret_cast<volatile int*>(page + 64);
  one.call(emit, page, 7).value();
  std::atomic<bool> done = false;
  std::jthread runner([&] {
    while (!done) EXPECT_EQ(one.call(run, page).value_or(0), 7);
  });
  for (int write = 0; write < kWrites; ++write) one.call([count] { *count = *count + 1; }).value();
  done = true;
  runner.join();
  EXPECT_EQ(*count, kWrites);
}

// The number is set in the instruction before, or earlier. Each returns its flags and three
// registers that the stub uses, added to the result.
constexpr unsigned char kCallers[][32] = {
    // stc; mov eax, 110; syscall; adc rax, rdi; add rax, rdx; ret
    {0xf9, 0xb8, SYS_getppid, 0, 0, 0, 0x0f, 0x05, 0x48, 0x11, 0xf8, 0x48, 0x01, 0xd0, 0xc3},
    // mov eax, 110; stc; syscall; a NOP of 8 bytes; the same
    {0xb8, SYS_getppid, 0, 0, 0,    0xf9, 0x0f, 0x05, 0x0f, 0x1f, 0x84, 0,
     0,    0,           0, 0, 0x48, 0x11, 0xf8, 0x48, 0x01, 0xd0, 0xc3}};

TEST_F(Code, ThatCallsOftenGoesByTheGateAndStillMeetsItsFilters) {
  constexpr int kCalls = 300;
  for (const auto& caller : kCallers) {
    domain one = make();
    int seen = 0;
    one.filter(SYS_getppid, [&seen](auto&) -> long { return ++seen; }).value();
    const long page = call_from(one, SYS_mmap, 0, kPageSize, PROT_READ | PROT_WRITE,
                                MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    auto* code = std::memcpy(reinterpret_cast<void*>(page + 64), caller, sizeof caller);
    ASSERT_EQ(call_from(one, SYS_mprotect, page, kPageSize, PROT_READ | PROT_EXEC), 0);
    for (int call = 1; call <= kCalls; ++call) {
      ASSERT_EQ(*one.call(reinterpret_cast<long (*)(long, long, long)>(code), 1000, 0, 20000),
                call + 21001);
    }
    EXPECT_EQ(std::memcmp(code, caller, sizeof caller) != 0,
              domain::interception() == domain::Interception::dispatch);
  }
}

}  // namespace
