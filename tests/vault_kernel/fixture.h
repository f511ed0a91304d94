// SPDX-License-Identifier: MIT
// What fixture.S and the tests agree on.
#pragma once

#include "kernel/abi/privbox_vault.h"

// The fixture has one page of constants, one of data, and then zeros.
#define FIXTURE_CONSTANTS PRIVBOX_VAULT_DATA
#define FIXTURE_DATA (PRIVBOX_VAULT_DATA + 0x1000)
#define FIXTURE_ZEROS (PRIVBOX_VAULT_DATA + 0x2000)
#define FIXTURE_ZERO_SIZE 0x10000000

#define FIXTURE_SECRET (FIXTURE_DATA + 0x100)
#define FIXTURE_PAIR (FIXTURE_DATA + 0x200)
