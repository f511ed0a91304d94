// SPDX-License-Identifier: MIT
// A vault's image, put together by hand.
#pragma once

#include <cstdint>
#include <cstring>
#include <vector>

#include "kernel/abi/privbox_vault.h"

namespace vault_test {

using Bytes = std::vector<uint8_t>;

struct Image {
  Bytes code;
  Bytes constants{};
  Bytes data{};
  std::vector<uint32_t> slots{PRIVBOX_VAULT_CODE};
  uint32_t call_count = 1;
  uint32_t zero_size = 0;

  // Pads the code with ud2.
  [[nodiscard]] Bytes bytes() const {
    Bytes out = code;
    if (out.size() % 2 != 0) out.push_back(0x90);
    while (out.size() % PRIVBOX_VAULT_PAGE != 0) out.insert(out.end(), {0x0f, 0x0b});
    const privbox_vault_image header{PRIVBOX_VAULT_MAGIC,
                                     PRIVBOX_VAULT_IMAGE_VERSION,
                                     0,
                                     call_count,
                                     static_cast<uint32_t>(slots.size()),
                                     static_cast<uint32_t>(out.size()),
                                     static_cast<uint32_t>(constants.size()),
                                     static_cast<uint32_t>(data.size()),
                                     zero_size,
                                     0};
    const auto* first = reinterpret_cast<const uint8_t*>(&header);
    out.insert(out.begin(), first, first + sizeof header);
    out.insert(out.end(), constants.begin(), constants.end());
    out.insert(out.end(), data.begin(), data.end());
    first = reinterpret_cast<const uint8_t*>(slots.data());
    out.insert(out.end(), first, first + slots.size() * sizeof(uint32_t));
    return out;
  }
};

inline privbox_vault_image& header_of(Bytes& image) {
  return *reinterpret_cast<privbox_vault_image*>(image.data());
}

}  // namespace vault_test
