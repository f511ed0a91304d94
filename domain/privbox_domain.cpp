// SPDX-License-Identifier: MIT
// The monitor, for privbox::compiled. The linker leaves it out of a program without domains.
#define PRIVBOX_COMPILED
#include "services.hpp"
