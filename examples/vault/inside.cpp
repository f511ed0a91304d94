// SPDX-License-Identifier: MIT
// Runs in ring 2. The password is read there, and never leaves.
#include <unistd.h>

#include <array>
#include <mutex>
#include <privbox/privcall.hpp>

#include "calls.hpp"

namespace {

std::mutex lock;
std::array<char, 128> password;
std::size_t length = 0;

// Once only, or ring 3 could load a password of its own.
bool load(int file) {
  const std::lock_guard held(lock);
  if (length != 0) return false;
  const ssize_t count = read(file, password.data(), password.size());
  while (static_cast<ssize_t>(length) < count && password[length] != '\n') ++length;
  return length != 0;
}

bool check(std::span<const char> guess) {
  const std::lock_guard held(lock);
  if (length == 0 || guess.size() != length) return false;
  int difference = 0;
  for (std::size_t at = 0; at < length; ++at) difference |= guess[at] ^ password[at];
  return difference == 0;
}

}  // namespace

PRIVCALL_BIND(load_password, load);
PRIVCALL_BIND(check_password, check);
PRIVCALL_BIND(vault_ring, privbox_privilege_level);
