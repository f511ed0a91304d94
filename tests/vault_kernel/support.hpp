// SPDX-License-Identifier: MIT
// The fixture's vault, through the kernel's raw ABI. A process has one vault for life, so each
// test runs in a child of its own.
#pragma once

#include <atomic>
#include <string_view>

#include "fixture.h"
#include "image.hpp"
#include "tests/kernel/box_test.hpp"

#define VAULT_TEST BOX_TEST

namespace vault_test {

using namespace harness;

// In the order of fixture.S.
enum class Call : uint64_t {
  ring,
  digits,
  peek,
  poke,
  hide,
  complement,
  copy_in,
  copy_out,
  service,
  jump,
  room,
  count,
  far_above_fs,
  controls,
  abort,
  divide,
  raise_pair,
  litter,
  hold,
  end,
};

struct Answer {
  int64_t value = 0;
  int64_t status = 0;
};

struct Flags {
  std::atomic<int> inside;
  std::atomic<int> release;
};

struct alignas(64) XsaveArea {
  std::array<char, 4096> bytes{};
};

extern "C" void hold_in_ring3(Flags* flags, uint64_t complement);
extern "C" void privcall_with(Registers* registers, XsaveArea* after);
extern "C" const char privcall_returned[];

constexpr uint64_t constant_word = 0x1111111111111111;
constexpr uint64_t data_word = 0x2222222222222222;
// Ring 3 knows the secret only by its complement, so finding the secret there is a leak.
constexpr uint64_t secret_complement = 0x9d3c5e71a48b26f7;

Bytes fixture_image();
Result create_vault(const Bytes& image, uint32_t abi_version = PRIVBOX_VAULT_ABI_VERSION,
                    uint32_t flags = 0);
long attach();
// Creates the fixture's vault, attaches, and puts the secret at FIXTURE_SECRET.
void open_vault();
privbox_vault_status status();

Answer privcall(Call call, uint64_t a = 0, uint64_t b = 0, uint64_t c = 0, uint64_t d = 0,
                uint64_t e = 0, uint64_t f = 0);
// The value of a privcall that must succeed.
template <typename... Arguments>
int64_t ask(Call call, Arguments... arguments) {
  const Answer answer = privcall(call, static_cast<uint64_t>(arguments)...);
  EXPECT_EQ(answer.status, 0);
  return answer.value;
}

bool has_secret(std::string_view bytes);
template <typename T>
bool shows_secret(const T& object) {
  return has_secret({reinterpret_cast<const char*>(&object), sizeof object});
}
bool vault_keeps_secret();
void* map_pages(size_t count, int protection = PROT_READ | PROT_WRITE);

// Moves the process to a new cgroup, and returns its directory.
std::string join_new_cgroup();

}  // namespace vault_test
