// SPDX-License-Identifier: MIT
// Headers, slots, the edges of an image, and one image after another.
#include <gtest/gtest.h>

#include <algorithm>
#include <cstring>

#include "harness.hpp"

namespace privbox::testing {
namespace {

constexpr uint32_t kSecond = PRIVBOX_CODE + PRIVBOX_PAGE;

void expect(const privbox_verdict& verdict, privbox_outcome outcome, const char* words) {
  EXPECT_EQ(verdict.outcome, outcome) << words;
  EXPECT_PRED_FORMAT2(::testing::IsSubstring, words, words_of(verdict));
}

void expect_accepted(const privbox_verdict& verdict) {
  expect(verdict, PRIVBOX_ACCEPTED, "accepted");
  EXPECT_EQ(verdict.reason, nullptr);
}

Bytes with(Bytes image, __u32 privbox_image::*field, uint32_t value) {
  reinterpret_cast<privbox_image*>(image.data())->*field = value;
  return image;
}

// A page of nops that ends with `tail`.
Bytes ending_with(const Bytes& tail) {
  Bytes image = image_of({});
  std::fill(image.begin() + sizeof(privbox_image), image.end(), 0x90);
  std::copy_backward(tail.begin(), tail.end(), image.end());
  return image;
}

TEST(Header, EachFieldIsChecked) {
  struct Row {
    __u32 privbox_image::*field;
    uint32_t value;
    privbox_outcome outcome;
    const char* words;
  };
  for (const Row& row : std::initializer_list<Row>{
           {&privbox_image::magic, 0x464c457f, PRIVBOX_MALFORMED, "magic"},
           {&privbox_image::version, 2, PRIVBOX_MALFORMED, "version"},
           {&privbox_image::flags, PRIVBOX_IMAGE_RESET, PRIVBOX_ACCEPTED, "accepted"},
           {&privbox_image::flags, 2, PRIVBOX_MALFORMED, "flags"},
           {&privbox_image::start, kSecond, PRIVBOX_MALFORMED, "box's end"},
           {&privbox_image::start, PRIVBOX_DOORS, PRIVBOX_MALFORMED, "box's end"},
           {&privbox_image::code_size, 4094, PRIVBOX_MALFORMED, "whole number of pages"},
           {&privbox_image::code_size, 0, PRIVBOX_MALFORMED, "size does not match"},
           {&privbox_image::code_size, PRIVBOX_IMAGE_MAX_CODE, PRIVBOX_MALFORMED,
            "size does not match"},
           {&privbox_image::code_size, PRIVBOX_IMAGE_MAX_CODE + 4096, PRIVBOX_TOO_BIG, "16 MiB"},
           {&privbox_image::slot_count, PRIVBOX_SLOTS, PRIVBOX_MALFORMED, "size does not match"},
           {&privbox_image::slot_count, PRIVBOX_SLOTS + 1, PRIVBOX_TOO_BIG, "more slots"},
           {&privbox_image::slot_count, 0x20000000, PRIVBOX_TOO_BIG, "more slots"}}) {
    expect(Box().load(with(image_of({}), row.field, row.value)), row.outcome, row.words);
  }
}

TEST(Header, IsNotReadPastTheImage) {
  for (const size_t size : {0, 4, 20}) {
    Bytes image = image_of({});
    image.resize(size);
    expect(Box().load(image), PRIVBOX_MALFORMED, "shorter than its header");
  }
}

TEST(Header, TheBoxHasALimit) {
  const auto load_at = [](uint32_t end) {
    const Bytes image = image_of({}, end);
    Bytes labels(PRIVBOX_LABEL_BYTES(PRIVBOX_PAGE));
    const privbox_host host{end, nullptr, nullptr, nullptr};
    return tested_verify(reinterpret_cast<const privbox_image*>(image.data()), image.size(), &host,
                         labels.data());
  };
  expect_accepted(load_at(PRIVBOX_SIZE - PRIVBOX_PAGE));
  expect(load_at(PRIVBOX_SIZE), PRIVBOX_TOO_BIG, "256 MiB");
  expect(load_at(0xfffff000), PRIVBOX_TOO_BIG, "256 MiB");
}

TEST(Header, AnImageNeedsNoCode) {
  Bytes image = with(image_of({}), &privbox_image::code_size, 0);
  image.resize(sizeof(privbox_image));
  expect_accepted(Box().load(image));
}

TEST(End, ControlMayNotRunOffIt) {
  for (const Bytes& last : {Bytes{0x0f, 0x0b}, {0xc3}, {0xeb, 0xfe}})
    expect_accepted(Box().load(ending_with(last)));
  const auto tails =
      assemble_all({"nop", "1: jz 1b", "1: landing; call 1b", "ret; landing", "endbr64", "mask rax",
                    "1: test rax, rax; js 1b", "test rax, rax", "lea rax, [rax + rax]"});
  for (const auto& tail : tails)
    expect(Box().load(ending_with(tail.code)), PRIVBOX_REJECTED, "runs off the end");
  const Bytes last = assemble(".fill 4096 - 15, 1, 0x90; dispatch");
  expect_accepted(Box().load(ending_with(last)));
}

TEST(End, NothingIsReadPastIt) {
  const auto wholes = assemble_all({"movabs rax, 1", "lock add dword ptr [r9 + 0x1000], 0x1000",
                                    "jmp LEAVE", "vpternlogd zmm0, zmm1, [r9 + 1], 0", "landing",
                                    "dispatch", "mask rax", "check rax", "clamp r11, rax"});
  for (const auto& whole : wholes) {
    for (Bytes part = whole.code; part.pop_back(), !part.empty();) {
      EXPECT_EQ(Box().load(ending_with(part)).outcome, PRIVBOX_REJECTED) << to_hex(part);
    }
  }
  expect(Box().load(ending_with({0xe9, 0, 0, 0})), PRIVBOX_REJECTED, "runs past the end");
}

TEST(Labels, SayWhatMayArrive) {
  Box box;
  expect_accepted(
      box.load(image_of(assemble("1: endbr64; landing; 2: nop; jz 2b; jz 1b; jz 1b+4"))));
  for (uint32_t at = 0; at < PRIVBOX_PAGE; ++at) {
    privbox_label expected = at == 11 ? PRIVBOX_LABEL_JUMP : PRIVBOX_LABEL_NONE;
    if (at == 0) expected = PRIVBOX_LABEL_ENTRY;
    if (at == 4) expected = PRIVBOX_LABEL_CALL;
    EXPECT_EQ(box.label(at), expected) << at;
  }
}

class SecondImage : public ::testing::Test {
 protected:
  // An entry at 0, a landing at 4, a jump's target at 11, and an access at 21 that is no label.
  void SetUp() override {
    static const Bytes first =
        image_of(assemble("endbr64; landing; 1: mask rax; mov al, [rax]; jmp 1b"));
    expect_accepted(box_.load(first));
  }
  privbox_verdict branch(uint8_t opcode, uint32_t target) {
    const uint32_t distance = PRIVBOX_CODE + target - (kSecond + 5);
    Bytes code = {opcode, 0, 0, 0, 0};
    std::memcpy(&code[1], &distance, sizeof distance);
    return Box(box_).load(image_of(code, kSecond));
  }
  privbox_verdict slot(uint32_t index, uint32_t entry) {
    return Box(box_).load(
        image_of({0xf3, 0x0f, 0x1e, 0xfa}, kSecond, {{1, kSecond}, {index, entry}}));
  }
  Box box_;
};

TEST_F(SecondImage, JumpsToLabelsOnly) {
  for (uint32_t at = 0; at < 40; ++at) {
    const bool label = at == 0 || at == 4 || at == 11;
    EXPECT_EQ(branch(0xe9, at).outcome, label ? PRIVBOX_ACCEPTED : PRIVBOX_REJECTED) << at;
  }
}

TEST_F(SecondImage, CallsLandingsOnly) {
  for (uint32_t at = 0; at < 40; ++at) {
    EXPECT_EQ(branch(0xe8, at).outcome, at == 4 ? PRIVBOX_ACCEPTED : PRIVBOX_REJECTED) << at;
  }
}

TEST_F(SecondImage, HasItsOwnDistanceToTheTable) {
  expect(Box(box_).load(image_of(assemble("dispatch"), kSecond)), PRIVBOX_REJECTED, "table");
  expect_accepted(box_.load(image_of(
      assemble("movzx ecx, r11w; lea r11, [rip + TABLE-4096]; jmp [r11 + rcx*8]"), kSecond)));
}

TEST_F(SecondImage, SlotsNameEntriesOnly) {
  expect_accepted(slot(0, PRIVBOX_CODE));
  expect_accepted(slot(PRIVBOX_EMPTY_SLOT, kSecond));
  expect(slot(PRIVBOX_SLOTS, kSecond), PRIVBOX_MALFORMED, "past the table");
  for (const uint32_t entry : std::initializer_list<uint32_t>{
           0, PRIVBOX_GATE, PRIVBOX_LEAVE, PRIVBOX_CODE + 4, PRIVBOX_CODE + 11, PRIVBOX_CODE + 21,
           kSecond + 1, kSecond + PRIVBOX_PAGE, 0xffffffff}) {
    expect(slot(0, entry), PRIVBOX_MALFORMED, "names no entry");
  }
}

TEST_F(SecondImage, MayHoldSlotsAlone) {
  const auto load = [&](uint32_t entry) {
    Bytes image = with(image_of({}, kSecond, {{0, entry}}), &privbox_image::code_size, 0);
    image.erase(image.begin() + sizeof(privbox_image), image.end() - sizeof(privbox_slot));
    return box_.load(image);
  };
  expect_accepted(load(PRIVBOX_CODE));
  expect(load(kSecond), PRIVBOX_MALFORMED, "names no entry");
}

TEST(Interruption, ComesBeforeAnyWork) {
  Box box;
  box.interrupt_at_poll = 1;
  expect(box.load(image_of({0xf4})), PRIVBOX_INTERRUPTED, "interrupted");
}

TEST(Slots, AnEntryInsideAnInstructionIsNone) {
  const Bytes image =
      image_of(assemble("mov eax, 0xfa1e0ff3"), PRIVBOX_CODE, {{0, PRIVBOX_CODE + 1}});
  expect(Box().load(image), PRIVBOX_MALFORMED, "names no entry");
}

TEST(Interruption, IsPolledOnceAPageInEachPass) {
  const Bytes image = image_of(Bytes(size_t{2} * PRIVBOX_PAGE, 0x90));
  Box whole;
  expect_accepted(whole.load(image));
  EXPECT_EQ(whole.polls, 6);
  for (int poll = 1; poll <= 6; ++poll) {
    Box box;
    box.interrupt_at_poll = poll;
    expect(box.load(image), PRIVBOX_INTERRUPTED, "interrupted");
    EXPECT_EQ(box.polls, poll);
  }
}

TEST(AllowedLength, JudgesTheFormAlone) {
  for (const auto& [code, mark] : assemble_all(
           {"mov rax, [rsp + rbx*8 - 0x7fffffff]", "lea r9, [rip]", "sub rsp, 8", "rep movsb",
            "endbr64", "ud2", "mov r10, [-8]", "vpcmpeqb k0, zmm16, [rdi + rdx - 64]"})) {
    EXPECT_EQ(tested_allowed_length(Fenced(code).data(), code.size()), code.size()) << to_hex(code);
    for (size_t size = 0; size < code.size(); ++size) {
      EXPECT_EQ(tested_allowed_length(Fenced({code.data(), size}).data(), size), 0U)
          << to_hex(code);
    }
  }
}

TEST(AllowedLength, IsZeroForBranchesAndTheUnlisted) {
  for (const auto& [code, mark] :
       assemble_all({"ret", "jmp LEAVE", "jz LEAVE", "call GATE", "jmp rax", "push rax", "syscall",
                     "mov rax, fs:[0]", "mov eax, [eax]", "bt [rax], eax"})) {
    EXPECT_EQ(tested_allowed_length(code.data(), code.size()), 0U) << to_hex(code);
  }
}

}  // namespace
}  // namespace privbox::testing
