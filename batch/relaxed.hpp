// SPDX-License-Identifier: MIT
// A value that threads share, and that orders nothing else.
#pragma once

#include <atomic>

namespace privbox::batch::core {

template <class Value>
class Relaxed {
 public:
  constexpr Relaxed() = default;
  constexpr explicit Relaxed(Value value) : value_(value) {}

  operator Value() const { return value_.load(std::memory_order_relaxed); }

  Relaxed& operator=(Value value) {
    value_.store(value, std::memory_order_relaxed);
    return *this;
  }

 private:
  std::atomic<Value> value_{};
};

}  // namespace privbox::batch::core
