// SPDX-License-Identifier: MIT
// The translator and its runtime use what base/ has as their own.
#pragma once

#include "../../base/types.hpp"

namespace privbox::jit {
using namespace base;
}
