// SPDX-License-Identifier: MIT
// The monitor, for privbox::compiled. The linker leaves it out of a program without domains.
#include "services.hpp"

template struct privbox::monitor::Services<>;
