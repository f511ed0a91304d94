// SPDX-License-Identifier: MIT
// Privbox: run one function verified and sandboxed in ring 0, where system calls are function
// calls.
#pragma once

#include "privbox/box.hpp"
#include "privbox/domain.hpp"
#include "privbox/vault.hpp"
