// SPDX-License-Identifier: MIT
#include <array>
#include <cstdio>
#include <privbox.hpp>
#include <stdexcept>

#include "ring.h"

namespace {

void look_around() {
  const bool inside = privbox::inside();
  const bool outside = privbox::outside([] { return privbox::inside(); });
  const bool back_inside = privbox::inside();
  const char* mode = std::array{"off", "user", "kernel"}.at(static_cast<int>(privbox::mode()));
  std::printf("linked: mode %s, ring %d, inside %d, outside %d, back inside %d", mode, ring(),
              inside, outside, back_inside);
  throw std::runtime_error("caught");
}

}  // namespace

extern "C" void report_linked() try {
  privbox::boxed<look_around>();
} catch (const std::runtime_error& error) {
  std::printf(", after %d, %s\n", privbox::inside(), error.what());
}
