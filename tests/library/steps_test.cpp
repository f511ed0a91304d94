// SPDX-License-Identifier: MIT
// Optimising goes in steps, which change nothing of what it makes. The profile chooses its guards.
#include <gtest/gtest.h>

#include <algorithm>
#include <vector>

#include "../../jit/discover/process_code.hpp"
#include "../../jit/translate/translator.hpp"

extern "C" void long_loop();

asm(R"(
.text
long_loop:
  .rept 1000
  mov (%rdi), %rdi
  call 2f
  test %rdi, %rdi
  jz long_loop
  .endr
2:ret
)");

namespace {

using namespace privbox::jit;

struct Optimised {
  std::vector<u8> image;
  int steps;
};

// A first attempt is abandoned after `steps_in_vain`.
Optimised optimise_long_loop(i64 step, int steps_in_vain = 0, u64 system_calls = 0) {
  const u64 root = address_of(&long_loop);
  ProcessCode code;
  Translator translator(code, -64);
  translator.first_image();
  EXPECT_TRUE(translator.translate(root));
  translator.profile().for_each_block(
      [](u64 /*pc*/, const Profile::Block& block) { *pointer_to<u64>(block.counter) = 100; });
  *pointer_to<u64>(translator.profile().system_calls()) = system_calls;
  translator.profile().promote(1);

  translator.begin_optimising(root);
  while (steps_in_vain-- != 0) EXPECT_FALSE(translator.optimise_some(step));
  translator.abandon_optimising();

  int steps = 1;
  for (translator.begin_optimising(root); !translator.optimise_some(step);) ++steps;
  const std::optional<Image> image = translator.finish_optimising();
  if (!image) return {};
  const auto* bytes = reinterpret_cast<const u8*>(&image->header());
  return {{bytes, bytes + image->size()}, steps};
}

TEST(Steps, EachIsBoundedAndTheImageIsTheSame) {
  const Optimised at_once = optimise_long_loop(INT64_MAX);
  const Optimised in_steps = optimise_long_loop(100);
  EXPECT_EQ(at_once.steps, 1);
  EXPECT_GE(in_steps.steps, 2 * 4000 / 100);
  EXPECT_TRUE(in_steps.image == at_once.image);
}

TEST(Guards, AreTrimsOnlyInCodeThatComputes) {
  const auto has = [](const Optimised& optimised, std::initializer_list<u8> code) {
    const std::vector<u8>& image = optimised.image;
    return std::search(image.begin(), image.end(), code.begin(), code.end()) != image.end();
  };
  for (const u64 system_calls : {0, 1}) {
    const Optimised optimised = optimise_long_loop(INT64_MAX, 0, system_calls);
    EXPECT_EQ(has(optimised, {0x48, 0x23, 0x3d}), system_calls == 0);  // and rdi, [rip + d]
    EXPECT_EQ(has(optimised, {0x48, 0x0f, 0xba, 0xf7, 63}), system_calls != 0);  // btr rdi, 63
  }
}

TEST(Steps, AnAbandonedImageLeavesNothingBehind) {
  const Optimised whole = optimise_long_loop(100);
  for (const int steps_in_vain : {1, whole.steps - 1}) {
    EXPECT_TRUE(optimise_long_loop(100, steps_in_vain).image == whole.image) << steps_in_vain;
  }
}

}  // namespace
