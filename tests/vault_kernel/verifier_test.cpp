// SPDX-License-Identifier: MIT
// The vault's verifier, on any kernel: a case for each rule, and a sweep against Zydis and Z3.
#include <gtest/gtest.h>
#include <z3++.h>

#include <algorithm>
#include <random>

#include "image.hpp"
#include "kernel/verifier/allowlist/allowlist.hpp"
#include "kernel/verifier/vault_verify.c"  // NOLINT(bugprone-suspicious-include)

namespace vault_test {
namespace {

using privbox::allowlist::Decoded;
using privbox::allowlist::Disassembler;

constexpr uint32_t page = PRIVBOX_VAULT_PAGE;
const std::string entry = "f3 0f 1e fa ";
const std::string dispatch = "45 89 db 49 f7 d3 65 42 ff 24 dd 00 00 00 00 ";

Bytes from_hex(const std::string& text) {
  Bytes bytes;
  std::istringstream in(text);
  for (unsigned byte = 0; in >> std::hex >> byte;) bytes.push_back(byte);
  return bytes;
}

privbox_verdict verify(Bytes image, int (*interrupted)() = nullptr) {
  Bytes starts(PRIVBOX_VAULT_MAP_BYTES(image.size()));
  return privbox_vault_verify(&header_of(image), image.size(), starts.data(), interrupted);
}

void expect_verdict(const privbox_verdict& verdict, privbox_outcome outcome,
                    const std::string& words) {
  const std::string reason = verdict.reason != nullptr ? verdict.reason : "";
  EXPECT_EQ(verdict.outcome, outcome) << reason;
  EXPECT_NE(reason.find(words), std::string::npos) << reason;
}

// The code follows an entry. Without `words` it must be accepted.
void expect_code(std::initializer_list<std::string> cases, const std::string& words = "") {
  for (const std::string& code : cases) {
    SCOPED_TRACE(code);
    const privbox_verdict verdict = verify(Image{from_hex(entry + code)}.bytes());
    expect_verdict(verdict, words.empty() ? PRIVBOX_ACCEPTED : PRIVBOX_REJECTED, words);
    EXPECT_EQ(verdict.offset, words.empty() ? 0U : 4U);
  }
}

TEST(Rules, AcceptOperandsInTheWindow) {
  expect_code({
      "65 67 48 8b 07",                    // mov rax, gs:[edi]
      "65 67 4b 89 84 c8 00 00 00 80",     // mov gs:[r8d + r9d*8 - 2 GiB], rax
      "65 67 48 8b 04 25 00 00 00 f0",     // mov rax, gs:[0xf0000000]
      "65 67 f0 48 0f b1 0f",              // lock cmpxchg gs:[edi], rcx
      "65 67 c4 e2 fb f6 0e",              // mulx rcx, rax, gs:[esi]
      "65 67 62 f1 fe 48 6f 47 7f",        // vmovdqu64 zmm0, gs:[edi + 127*64]
      "64 48 8b 04 25 28 00 00 00",        // mov rax, fs:[0x28]
      "48 8d 44 f7 08", "0f 1f 44 00 00",  // lea and nop
      "48 89 fc", "48 83 ec 08", "48 94",  // any write to rsp
  });
}

TEST(Rules, RejectOperandsOutsideIt) {
  expect_code({"48 8b 07", "48 89 04 24", "c5 fe 6f 07", "0f 18 0f", "8b 04 25 00 10 00 00"},
              "lacks the prefixes");
  expect_code({"64 48 8b 07", "64 48 8b 04 fd 00 00 00 00", "64 48 8b 04 24"}, "relative to fs");
  expect_code({"48 8b 05 00 00 00 00", "48 8d 05 00 00 00 00", "65 67 8b 05 00 00 00 00",
               "64 8b 05 00 00 00 00"},
              "relative to rip");
  expect_code({"65 67 48 8d 07", "65 67 90", "64 48 89 f8", "65 67 eb 00", "64 0f 0b"},
              "accesses no memory");
  expect_code({"a4", "f3 48 ab", "65 67 f3 a4", "65 67 ac", "c3", "e8 00 00 00 00"},
              "call, ret and string");
}

TEST(Rules, RejectOtherPrefixes) {
  expect_code({"65 48 8b 07", "67 48 8b 07", "67 65 48 8b 07", "65 67 64 8b 07", "65 67 3e 8b 07",
               "65 67 65 67 8b 07", "64 67 8b 04 25 00 00 00 00", "64 65 67 8b 07",
               "48 65 67 8b 07", "66 65 67 8b 07", "66 e9 00 00 00 00", "67 e3 00"},
              "allowlist");
  expect_code({"65 67 f0 48 81 84 24 00 00 00 00 00 00 00 00"});
}

TEST(Rules, RejectWhatCouldLeaveTheSandbox) {
  expect_code(
      {
          "50",
          "58",
          "9c",
          "9d",
          "c9",
          "c8 00 00 00",
          "65 67 ff 37",  // the stack
          "ff e0",
          "ff d0",
          "65 67 ff 27",
          "65 67 ff 1f",
          "48 cb",
          "48 cf",  // branches
          "0f 05",
          "0f 34",
          "cd 80",
          "cc",
          "f1",  // into the kernel
          "f3 48 0f ae d8",
          "f3 48 0f ae d0",
          "f3 48 0f ae c0",  // the bases
          "8e e8",
          "8e e0",
          "0f a9",
          "65 67 0f b5 07",
          "0f 01 f8",  // their selectors
          "0f 01 ef",
          "65 67 0f ae 2f",
          "0f 01 cb",  // PKRU and AC
          "65 67 48 0f a3 07",
          "65 67 d7",
          "65 67 0f f7 c1",  // reach past an operand
          "65 67 c4 e2 69 90 04 88",
          "65 67 a1 00 00 00 00",
      },
      "allowlist");
}

TEST(Rules, RejectKvmsPrefix) { expect_code({"0f 0b 6b 76 6d 00"}, "KVM"); }

std::string jump_to(int64_t address) {
  const auto distance = static_cast<uint32_t>(address - (PRIVBOX_VAULT_CODE + 9));
  std::ostringstream out;
  out << "e9" << std::hex;
  for (int shift = 0; shift < 32; shift += 8) out << ' ' << (distance >> shift & 0xff);
  return out.str();
}

TEST(Rules, JumpsAimAtUnitsAndDoors) {
  expect_code({"eb fe", "74 00", "e3 fa", "eb 00 " + dispatch, "eb 0f " + dispatch,
               jump_to(PRIVBOX_VAULT_LEAVE), jump_to(PRIVBOX_VAULT_COPY_IN),
               jump_to(PRIVBOX_VAULT_COPY_OUT), jump_to(PRIVBOX_VAULT_SERVICE),
               jump_to(PRIVBOX_VAULT_CODE + page - 2)});
  expect_code({"eb 01 65 67 8b 07", "eb 02 65 67 8b 07", "74 fb", "e3 01 b0 00",
               "eb 03 " + dispatch, "eb 06 " + dispatch, jump_to(PRIVBOX_VAULT_COPY_IN + 2),
               jump_to(PRIVBOX_VAULT_DOORS + 0x340), jump_to(PRIVBOX_VAULT_CODE - 1),
               jump_to(PRIVBOX_VAULT_CODE + page), jump_to(PRIVBOX_VAULT_DATA), jump_to(-8)},
              "the jump aims");
}

TEST(Rules, ADispatchIsWhole) {
  const Bytes whole = from_hex(entry + dispatch);
  for (size_t at = 4; at < whole.size(); at++) {
    for (int bit = 0; bit < 8; bit++) {
      Bytes changed = whole;
      changed[at] ^= 1 << bit;
      changed.insert(changed.end(), 16, 0x90);
      // A change may swallow the jump into an operand, but never leaves it a unit of its own.
      if (verify(Image{changed}.bytes()).outcome != PRIVBOX_ACCEPTED) continue;
      Decoded d{};
      for (size_t i = 0; i < changed.size(); i += d.insn.length) {
        ASSERT_TRUE(Disassembler().decode(std::span(changed).subspan(i), d));
        EXPECT_TRUE(privbox::allowlist::is_allowed(d)) << at << " bit " << bit;
      }
    }
  }
  expect_code({dispatch.substr(18)}, "allowlist");
}

privbox_verdict verify_ending(const std::string& ending) {
  const Bytes last = from_hex(ending);
  Bytes code = from_hex(entry);
  code.resize(page - last.size(), 0x90);
  code.insert(code.end(), last.begin(), last.end());
  // Were the verifier to read on, these would complete an instruction or a dispatch.
  return verify(Image{.code = code, .constants = Bytes(page)}.bytes());
}

TEST(Rules, ControlStaysInTheCode) {
  for (const std::string& ending : {dispatch, std::string("eb fe"), std::string("0f 0b")}) {
    expect_verdict(verify_ending(ending), PRIVBOX_ACCEPTED, "");
  }
  expect_verdict(verify_ending("90"), PRIVBOX_REJECTED, "runs off the end");
  expect_verdict(verify_ending("74 fe"), PRIVBOX_REJECTED, "runs off the end");
  expect_verdict(verify_ending("e9 00 00"), PRIVBOX_REJECTED, "past the end");
  expect_verdict(verify_ending("65 67"), PRIVBOX_REJECTED, "past the end");
  expect_verdict(verify_ending(dispatch.substr(0, 42)), PRIVBOX_REJECTED, "allowlist");
}

TEST(Slots, NameEntries) {
  // The second endbr64 is an immediate, and the third is real.
  Image image{from_hex(entry + "b8 " + entry + entry)};
  const auto with = [&](uint32_t slot) {
    image.slots = {PRIVBOX_VAULT_CODE, slot};
    return verify(image.bytes());
  };
  expect_verdict(with(PRIVBOX_VAULT_CODE + 9), PRIVBOX_ACCEPTED, "");
  expect_verdict(with(0), PRIVBOX_ACCEPTED, "");
  for (const uint32_t slot : std::initializer_list<uint32_t>{
           PRIVBOX_VAULT_CODE + 4, PRIVBOX_VAULT_CODE + 5, PRIVBOX_VAULT_CODE + page,
           PRIVBOX_VAULT_LEAVE, 1, 0xffffffff}) {
    expect_verdict(with(slot), PRIVBOX_MALFORMED, "names no entry");
  }
  image.call_count = 2;
  expect_verdict(with(0), PRIVBOX_MALFORMED, "slot is empty");
}

TEST(Header, IsCheckedFieldByField) {
  using Header = privbox_vault_image;
  struct Case {
    __u32 Header::*field;
    uint32_t value;
    privbox_outcome outcome;
    const char* words;
  };
  constexpr uint32_t most_zeros = PRIVBOX_VAULT_ROOMS - PRIVBOX_VAULT_DATA;
  for (const Case& c : std::initializer_list<Case>{
           {&Header::magic, PRIVBOX_IMAGE_MAGIC, PRIVBOX_MALFORMED, "magic"},
           {&Header::version, 2, PRIVBOX_MALFORMED, "version"},
           {&Header::flags, 1, PRIVBOX_MALFORMED, "flags"},
           {&Header::reserved, 1, PRIVBOX_MALFORMED, "flags"},
           {&Header::code_size, page + 8, PRIVBOX_MALFORMED, "pages"},
           {&Header::constant_size, 8, PRIVBOX_MALFORMED, "pages"},
           {&Header::data_size, 8, PRIVBOX_MALFORMED, "pages"},
           {&Header::zero_size, 8, PRIVBOX_MALFORMED, "pages"},
           {&Header::code_size, 0, PRIVBOX_MALFORMED, "no code"},
           {&Header::call_count, 0, PRIVBOX_MALFORMED, "no privcall"},
           {&Header::call_count, 2, PRIVBOX_MALFORMED, "more privcalls"},
           {&Header::slot_count, 2, PRIVBOX_MALFORMED, "does not match"},
           {&Header::code_size, PRIVBOX_VAULT_MAX_CODE, PRIVBOX_MALFORMED, "does not match"},
           {&Header::code_size, PRIVBOX_VAULT_MAX_CODE + page, PRIVBOX_TOO_BIG, "of code"},
           {&Header::constant_size, -page, PRIVBOX_TOO_BIG, "and data"},
           {&Header::data_size, PRIVBOX_VAULT_MAX_DATA + page, PRIVBOX_TOO_BIG, "and data"},
           {&Header::zero_size, most_zeros, PRIVBOX_ACCEPTED, ""},
           {&Header::zero_size, most_zeros + page, PRIVBOX_TOO_BIG, "zeros"},
           {&Header::zero_size, -page, PRIVBOX_TOO_BIG, "zeros"},
           {&Header::slot_count, PRIVBOX_VAULT_MAX_SLOTS + 1, PRIVBOX_TOO_BIG, "slots"},
       }) {
    Bytes image = Image{from_hex(entry)}.bytes();
    header_of(image).*c.field = c.value;
    expect_verdict(verify(image), c.outcome, c.words);
  }
  expect_verdict(privbox_vault_check_header(nullptr, sizeof(Header) - 1), PRIVBOX_MALFORMED,
                 "shorter");
}

TEST(Verification, CanBeAbandoned) {
  const Bytes image = Image{from_hex(entry)}.bytes();
  expect_verdict(verify(image, [] { return 1; }), PRIVBOX_INTERRUPTED, "");
  expect_verdict(verify(image, [] { return 0; }), PRIVBOX_ACCEPTED, "");
}

// By Zydis's reading, hidden operands included.
bool stays_in_window(const Decoded& d) {
  return std::ranges::all_of(d.operands(), [&](const ZydisDecodedOperand& op) {
    if (op.type != ZYDIS_OPERAND_TYPE_MEMORY || op.mem.type == ZYDIS_MEMOP_TYPE_AGEN ||
        d.insn.mnemonic == ZYDIS_MNEMONIC_NOP) {
      return true;
    }
    if (op.mem.segment == ZYDIS_REGISTER_GS) return d.insn.address_width == 32;
    return op.mem.segment == ZYDIS_REGISTER_FS && op.mem.base == ZYDIS_REGISTER_NONE &&
           op.mem.index == ZYDIS_REGISTER_NONE;
  });
}

TEST(Sweep, WhatIsAcceptedStaysInTheWindow) {
  const std::vector<Bytes> segments{{}, {0x65, 0x67}, {0x65, 0x67}, {0x64}, {0x65}, {0x67}};
  const std::vector<Bytes> starts{{},
                                  {0x0f},
                                  {0x48},
                                  {0x48, 0x0f},
                                  {0x66, 0x0f},
                                  {0xf0},
                                  {0xf3, 0x0f},
                                  {0xc4, 0xe2},
                                  {0xc5},
                                  {0x62, 0xf1},
                                  {0x66, 0x0f, 0x38},
                                  {0x66, 0x4c, 0x0f, 0x3a}};
  const std::array readers{Disassembler(false), Disassembler(true)};
  std::mt19937 random(7);
  int accesses = 0;
  for (int i = 0; i < 1'000'000; i++) {
    Bytes bytes = segments[random() % segments.size()];
    const Bytes& start = starts[random() % starts.size()];
    bytes.insert(bytes.end(), start.begin(), start.end());
    while (bytes.size() < 20) bytes.push_back(random());
    const privbox_vault_code code{bytes.data(), 20, nullptr};
    privbox_vault_unit unit{};
    if (privbox_vault_read_unit(&code, 0, &unit) != nullptr) continue;
    accesses += bytes[0] == 0x65 ? 1 : 0;
    for (const Disassembler& reader : readers) {
      Decoded d{};
      ASSERT_TRUE(reader.decode(bytes, d) && d.insn.length == unit.length &&
                  privbox::allowlist::is_allowed(d) && stays_in_window(d) &&
                  (d.insn.meta.branch_type != ZYDIS_BRANCH_TYPE_NONE) == (unit.branch != 0))
          << testing::PrintToString(bytes);
    }
  }
  EXPECT_GT(accesses, 50'000);
}

// Whether, for every r11, the code's jump reads one whole word of the 32 GiB below the window.
bool reads_the_table(const Bytes& code) {
  z3::context context;
  z3::expr r11 = context.bv_const("r11", 64);
  Decoded d{};
  for (size_t at = 0; Disassembler().decode(std::span(code).subspan(at), d); at += d.insn.length) {
    const ZydisDecodedOperand& op = d.operands()[0];
    if (d.mnemonic() == "mov" && op.reg.value == ZYDIS_REGISTER_R11D &&
        d.operands()[1].reg.value == ZYDIS_REGISTER_R11D) {
      r11 = z3::zext(r11.extract(31, 0), 32);
    } else if (d.mnemonic() == "not" && op.reg.value == ZYDIS_REGISTER_R11) {
      r11 = ~r11;
    } else if (d.mnemonic() == "jmp" && op.mem.segment == ZYDIS_REGISTER_GS &&
               op.mem.base == ZYDIS_REGISTER_NONE && op.mem.index == ZYDIS_REGISTER_R11) {
      const z3::expr offset = r11 * op.mem.scale + context.bv_val(op.mem.disp.value, 64);
      z3::solver solver(context);
      solver.add(!(offset >= context.bv_val(-(int64_t{32} << 30), 64) && offset <= -8 &&
                   (offset & 7) == 0));
      return solver.check() == z3::unsat;
    } else {
      break;
    }
  }
  return false;
}

TEST(Proof, ADispatchReadsOnlyTheTable) {
  EXPECT_TRUE(
      reads_the_table({std::begin(privbox_vault_dispatch), std::end(privbox_vault_dispatch)}));
  EXPECT_FALSE(reads_the_table(from_hex(dispatch.substr(9))));
  EXPECT_FALSE(reads_the_table(from_hex(dispatch.substr(0, 9) + dispatch.substr(18))));
  EXPECT_FALSE(reads_the_table(from_hex("45 89 db 49 f7 d3 65 42 ff 24 9d 00 00 00 00")));
  EXPECT_FALSE(reads_the_table(from_hex("45 89 db 49 f7 d3 65 42 ff 24 dd 08 00 00 00")));
}

}  // namespace
}  // namespace vault_test
