// SPDX-License-Identifier: MIT
// The privcalls, as both sides know them.
#pragma once

#include <privbox/vault.hpp>

inline constexpr privbox::vault::Call<0, bool(int)> load_password;
inline constexpr privbox::vault::Call<1, bool(std::span<const char>)> check_password;
inline constexpr privbox::vault::Call<2, int()> vault_ring;
