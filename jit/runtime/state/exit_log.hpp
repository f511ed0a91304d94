// SPDX-License-Identifier: MIT
// How often each address caused each kind of side exit.
#pragma once

#include "../../common/address_map.hpp"
#include "../../common/context.hpp"

namespace privbox::jit {

class ExitLog {
 public:
  void add(u64 pc, Exit exit) { ++counts_[pc << 8 | static_cast<u8>(exit)]; }

  template <class Visit>
  void for_each(Visit visit) const {
    counts_.for_each([&](u64 key, u64 count) { visit(key >> 8, Exit(key & 0xff), count); });
  }

 private:
  AddressMap<u64> counts_;
};

}  // namespace privbox::jit
