// SPDX-License-Identifier: MIT
// Privbox: run one function verified and sandboxed in ring 0, where system calls are function
// calls.
#pragma once

#include "privbox/box.hpp"
#if __cplusplus >= 202002L
#include "privbox/domain.hpp"
#include "privbox/vault.hpp"
#endif
