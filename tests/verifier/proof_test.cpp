// SPDX-License-Identifier: MIT
// Offers the verifier each guard and its neighbours, and proves whatever it accepts.
#include <gtest/gtest.h>

#include <bit>
#include <cstring>
#include <iostream>

#include "prover.hpp"

namespace privbox::testing {
namespace {

const std::vector<std::string>& registers() {
  static const std::vector<std::string> names = {"rax", "rcx", "rdx", "rbx", "rsp", "rbp",
                                                 "rsi", "rdi", "r8",  "r9",  "r10", "r11",
                                                 "r12", "r13", "r14", "r15"};
  return names;
}

// Each guard, followed by the use that relies on it most.
const std::vector<std::string>& guards() {
  static const std::vector<std::string> sources = {
      "btr rax, 63; jc 1f; mov bl, [rax - REACH]; 1:",
      "btr rax, 63; jc LEAVE; mov r10, rax; ret",
      "test rax, rax; js LEAVE; trim rax; mov bl, [rax - REACH]",
      "mov eax, ebx; mov bl, [r9 + rax*8 - REACH]",
      "movzx eax, bx; sub eax, 1; mov bl, [rax*8]",
      "clamp r11, rax; mov bl, [r11 - REACH]",
      "lea rax, [rbx + rbx + 2]; rorx rax, rax, 1; mov bl, [rax - REACH]",
      "lea r10, [r10 + r10]; rorx r10, r10, 1; ret",
      "movabs r10, 0x7fffffffffffffff; ret",
      "mov rax, r9; vmovups zmm0, [rax - 8192]",
      "mov [r10 + REACH], al; lea r10, [r10 - REACH]; ret",
      "cmp [r10 - REACH], eax; lea r10, [r10 + REACH]; ret",
      "mov rsi, r9; mov rdi, r10; rep movsq",
      "1: landing; call 1b; call GATE; ret",
      "dispatch"};
  return sources;
}

class Proof : public ::testing::Test {
 protected:
  bool offer(const Bytes& code) {
    Box box;
    ++offered_;
    if (box.load(image_of(code)).outcome != PRIVBOX_ACCEPTED) return false;
    ++accepted_;
    EXPECT_EQ(prover_.prove(code, box.labels), "") << to_hex(code);
    return true;
  }

  size_t offer_all(const std::vector<std::string>& sources) {
    size_t accepted = 0;
    for (const auto& each : assemble_all(sources)) accepted += offer(each.code) ? 1 : 0;
    return accepted;
  }

  void TearDown() override {
    std::cout << offered_ << " programs offered, " << accepted_
              << " accepted and proved: " << prover_.obligations() << " obligations, "
              << prover_.theorems() << " distinct\n";
  }

  Prover prover_;
  size_t offered_ = 0;
  size_t accepted_ = 0;
};

// A prover that proves anything would pass every other test.
TEST_F(Proof, FailsForBrokenGuards) {
  const std::vector<std::pair<std::string, std::string>> broken = {
      {"mov al, [rax]", "an access misses the kernel"},
      {"test rax, rax; js LEAVE; mov al, [rax]", "an access misses the kernel"},
      {"and rax, [rip + 1f + 2]; 1: movabs r11, 0xff00000000000000; mov al, [rax]",
       "an access misses the kernel"},
      {"and rax, [rip - 8]", "an access misses the kernel"},
      {"movsxd rax, ebx; mov al, [r9 + rax]", "an access misses the kernel"},
      {"mov ax, bx; mov al, [r9 + rax]", "an access misses the kernel"},
      {"btr rax, 0; mov al, [rax]", "an access misses the kernel"},
      {"mov ecx, 63; sarx rcx, rbx, rcx; shrx rax, rax, rcx; mov al, [rax]",
       "an access misses the kernel"},
      {"lea rax, [rbx + rbx + 1]; rorx rax, rax, 1; mov al, [rax]", "an access misses the kernel"},
      {"mov al, [r10 - 2*REACH - 1]", "an access misses the kernel"},
      {"mov al, fs:[r9]", "an access misses the kernel"},
      {"rep stosb", "an access misses the kernel"},
      {"lea r10, [r10 - 8]; ret", "the invariant at a ret"},
      {"prefetcht0 [r10]; lea r10, [r10 - 8]; ret", "the invariant at a ret"},
      {"mov al, [r10 + REACH]; lea r10, [r10 - REACH - 1]; ret", "the invariant at a ret"},
      {"mov r9, r10; jmp LEAVE", "the invariant at a label"},
      {"1: call 1b", "the invariant at a label"},
      {"mov ecx, r11d; lea r11, [rip + TABLE]; jmp [r11 + rcx*8]", "a dispatch reads a slot"},
      {"ret 8", "the instruction is on the allowlist"},
      {".byte 0xcb", "the instruction is on the allowlist"},
      {".byte 0x66, 0xc3", "the instruction is on the allowlist"},
      {"wrmsr", "the instruction is on the allowlist"}};
  for (const auto& [source, failure] : broken) {
    EXPECT_EQ(prover_.prove(assemble(source), {PRIVBOX_LABEL_JUMP}), failure) << source;
  }
  EXPECT_EQ(prover_.prove(assemble("or rsp, 0x800; call GATE"), {PRIVBOX_LABEL_CALL}), "");
  for (const char* landing : {"or rsp, 0x400", "test esp, 0x800; jz LEAVE"}) {
    const Bytes code = assemble(landing + std::string("; call GATE"));
    EXPECT_NE(prover_.prove(code, {PRIVBOX_LABEL_CALL}), "") << landing;
  }
}

TEST_F(Proof, EachGuardWithEachRegister) {
  std::vector<std::string> sources;
  const auto add = [&](std::string source, const std::string& r, const std::string& x) {
    for (size_t at = 0; (at = source.find_first_of("@$")) != std::string::npos;)
      source.replace(at, 1, source[at] == '@' ? r : x);
    sources.push_back(source + "; mov [" + r + " - REACH], al; ret");
  };
  for (const std::string& r : registers()) {
    add("movabs @, 0x7fffffffffffffff", r, "");
    add("check @", r, "");
    add("trim @", r, "");
    for (const std::string& x : registers()) {
      add("clamp @, $", r, x);
      add("check $; mov @, $", r, x);
      add("check $; {load} mov @, $", r, x);
      add("mov @, $", r, x);
      if (x != "rsp") add("lea @, [$ + $]; rorx @, @, 1", r, x);
    }
  }
  // 14 registers may be written, and 15 read. A clamp through r11 cannot read that.
  EXPECT_EQ(offer_all(sources), 3 * 14 + 14 * 14 + 2 * 14 * 14 + 14 * 2 + 14 * 15);
}

TEST_F(Proof, EachGuardWithAnyOneByteChanged) {
  for (const auto& guard : assemble_all(guards())) {
    ASSERT_TRUE(offer(guard.code)) << to_hex(guard.code);
    for (size_t at = 0; at < guard.code.size(); ++at) {
      Bytes code = guard.code;
      for (unsigned change = 1; change < 256; ++change) {
        code[at] = guard.code[at] ^ change;
        if (is_full_run() || std::popcount(change) <= 2) offer(code);
      }
    }
  }
}

TEST_F(Proof, EachGuardEnteredAtAnyByte) {
  std::vector<std::string> sources;
  for (const std::string& guard : guards()) {
    for (size_t at = 0, size = assemble(guard).size(); at < size; ++at) {
      for (const char* branch : {"jz", "jmp", "call"}) {
        sources.push_back(branch + (" 2f+" + std::to_string(at)) + "; 2: " + guard);
      }
    }
  }
  EXPECT_GE(offer_all(sources), 2 * guards().size());
}

TEST_F(Proof, AnyThreePiecesInARow) {
  const std::vector<std::string> pieces = {"check rax",
                                           "mask rax",
                                           "clamp rax, rbx",
                                           "mask r10",
                                           "mov r10, rax",
                                           "mov rax, r10",
                                           "xchg rax, rbx",
                                           "mov eax, ebx",
                                           "mov bl, [r10 + rax*8]",
                                           "mov bl, [rax - REACH]",
                                           "mov [r10 + REACH], bl",
                                           "prefetcht0 [r10]",
                                           "lea r10, [r10 - REACH]",
                                           "endbr64",
                                           "landing",
                                           "call GATE"};
  std::vector<std::string> sources;
  for (const auto& a : pieces) {
    for (const auto& b : pieces) {
      for (const auto& c : pieces) {
        std::string& source = sources.emplace_back();
        for (const auto& piece : {a, b, c}) source.append(piece).append("; ");
        source += "ret";
      }
    }
  }
  EXPECT_GT(offer_all(sources), 1000U);
}

// Finds by bisection which displacements the verifier accepts, and proves them all at once.
TEST_F(Proof, EveryDisplacementThatIsAccepted) {
  for (const char* source :
       {"mask rax; vmovups zmm0, [rax + 0x12344]", "vmovups [r10 + 0x12344], zmm0",
        "mov eax, [0x12344]", "mov eax, ebx; mov al, [r10 + rax*8 + 0x12344]",
        "lea r10, [rbx + rbx + 0x12344]; rorx r10, r10, 1; ret",
        "mov [r10 + 0x12344], al; lea r10, [r10 - REACH]; ret",
        "mov [r10 + 0x12344], al; lea r10, [r10 + REACH]; ret",
        "mov [r10 - REACH], al; lea r10, [r10 + 0x12344]; ret",
        "mov [r10 + REACH], al; lea r10, [r10 + 0x12344]; ret"}) {
    const Bytes pattern = assemble(source);
    const auto with = [&](int64_t displacement) {
      const Bytes mark = {0x44, 0x23, 0x01, 0x00};
      Bytes code = pattern;
      for (size_t at = 0; at + 4 <= code.size(); ++at) {
        if (std::equal(mark.begin(), mark.end(), &pattern[at]))
          std::memcpy(&code[at], &displacement, 4);
      }
      return code;
    };
    for (const int32_t start : {0x12344, 0x12345}) {
      const auto edge = [&](int64_t direction) {
        int64_t inside = start;
        for (int64_t stride = int64_t{1} << 32; stride >= 2; stride /= 2) {
          const int64_t next = inside + direction * stride;
          if (next >= INT32_MIN && next <= INT32_MAX && offer(with(next))) inside = next;
        }
        return static_cast<int32_t>(inside);
      };
      prover_.generalise(start, edge(-1), edge(1));
      EXPECT_TRUE(offer(with(start)) || start % 2 != 0) << source;
    }
  }
}

}  // namespace
}  // namespace privbox::testing
