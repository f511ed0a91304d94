// SPDX-License-Identifier: MIT
// Fuzzes the verifier's two passes. The input is bare code: a page of padding would cost a hundred
// times more than the input does, and the passes take any size. Its first byte says where a second
// image starts, which may link to the first.
#include "witness.hpp"

// Whether the verifier accepts the code from `start` on, as an image after the code before it.
static bool extends(std::span<const uint8_t> box, uint32_t start, uint8_t* labels) {
  const auto earlier_label = [](void* map, __u32 offset) {
    return privbox_label_at(static_cast<uint8_t*>(map), offset - PRIVBOX_CODE);
  };
  const auto size = static_cast<uint32_t>(box.size() - start);
  const privbox_host host{PRIVBOX_CODE + start, labels, earlier_label, nullptr};
  privbox_walk walk{&host, box.data() + start, labels + start / 4, size, 0, 0, 0, 0, {}};
  if (privbox_pass(&walk, 0) == 0 && privbox_pass(&walk, 1) == 0) {
    privbox::testing::Witness(box, labels).walk();
    return true;
  }
  if (walk.verdict.reason == nullptr || walk.verdict.offset >= size) std::abort();
  return false;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  static std::array<uint8_t, 1024> storage;
  if (size == 0 || size > 4 * storage.size()) return 0;
  const std::span<const uint8_t> code(data + 1, size - 1);
  const size_t label_bytes = (code.size() + 3) / 4;
  // At the end of the array, so that the sanitizer sees an overrun.
  uint8_t* labels = storage.data() + storage.size() - label_bytes;
  std::fill_n(labels, label_bytes, 0);

  // An image's labels start on a byte.
  const uint32_t second = data[0] < code.size() ? data[0] & ~3U : 0;
  if (second == 0 || extends(code.first(second), 0, labels)) extends(code, second, labels);
  return 0;
}
