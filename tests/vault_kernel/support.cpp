// SPDX-License-Identifier: MIT
#include "support.hpp"

#include <sys/mount.h>
#include <sys/stat.h>

extern "C" const uint8_t fixture_code[], fixture_code_end[], fixture_gate[];
extern "C" const uint32_t fixture_slots[], fixture_slots_end[], fixture_calls;

namespace vault_test {

Bytes fixture_image() {
  EXPECT_EQ(fixture_calls, static_cast<uint32_t>(Call::end));
  Image image{.code = Bytes(fixture_code, fixture_code_end),
              .constants = Bytes(PRIVBOX_VAULT_PAGE, constant_word & 0xff),
              .data = Bytes(PRIVBOX_VAULT_PAGE, data_word & 0xff),
              .slots = std::vector<uint32_t>(fixture_slots, fixture_slots_end),
              .call_count = fixture_calls,
              .zero_size = FIXTURE_ZERO_SIZE};
  return image.bytes();
}

Result create_vault(const Bytes& image, uint32_t abi_version, uint32_t flags) {
  privbox_vault_create_args args{abi_version, flags, address(image.data()), image.size(), 0, 0, {}};
  const long result = control(ARCH_PRIVBOX_VAULT_CREATE, address(&args));
  return {static_cast<int>(-result), args.reason, args.offset};
}

long attach() { return control(ARCH_PRIVBOX_VAULT_ATTACH, 0); }

void open_vault() {
  const Result result = create_vault(fixture_image());
  if (result.error != 0) throw std::runtime_error("cannot create the vault: " + result.reason);
  if (attach() != 0) throw std::runtime_error("cannot attach to the vault");
  ask(Call::hide, FIXTURE_SECRET, secret_complement, 1);
}

privbox_vault_status status() {
  privbox_vault_status answer{};
  EXPECT_EQ(control(ARCH_PRIVBOX_VAULT_STATUS, address(&answer)), 0);
  return answer;
}

Answer privcall(Call call, uint64_t a, uint64_t b, uint64_t c, uint64_t d, uint64_t e, uint64_t f) {
  auto value = static_cast<uint64_t>(call);
  register uint64_t r8 asm("r8") = e;
  register uint64_t r9 asm("r9") = f;
  asm volatile("lcall *fixture_gate(%%rip)"
               : "+a"(value), "+D"(a), "+S"(b), "+d"(c), "+c"(d), "+r"(r8), "+r"(r9)
               :
               : "r10", "r11", "memory", "xmm0", "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6",
                 "xmm7", "xmm8", "xmm9", "xmm10", "xmm11", "xmm12", "xmm13", "xmm14", "xmm15");
  return {static_cast<int64_t>(value), static_cast<int64_t>(c)};
}

// Compares half of it at a time, so that the search itself leaves no copy behind.
bool has_secret(std::string_view bytes) {
  const auto low = static_cast<uint32_t>(~secret_complement);
  const auto high = static_cast<uint32_t>(~secret_complement >> 32);
  const std::string_view first(reinterpret_cast<const char*>(&low), sizeof low);
  for (size_t at = bytes.find(first); at != std::string_view::npos && at + 8 <= bytes.size();
       at = bytes.find(first, at + 1)) {
    uint32_t next = 0;
    std::memcpy(&next, bytes.data() + at + sizeof low, sizeof next);
    if (next == high) return true;
  }
  return false;
}

bool vault_keeps_secret() {
  return static_cast<uint64_t>(ask(Call::complement, FIXTURE_SECRET)) == secret_complement;
}

void* map_pages(size_t count, int protection) {
  return mmap(nullptr, count * PRIVBOX_VAULT_PAGE, protection, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
}

std::string join_new_cgroup() {
  const std::string root = "/tmp/vault-cgroups";
  if (mkdir(root.c_str(), 0700) == 0) {
    EXPECT_EQ(mount("none", root.c_str(), "cgroup2", 0, nullptr), 0);
    write_file(root + "/cgroup.subtree_control", "+memory");
  }
  std::string group = root + "/" + std::to_string(getpid());
  EXPECT_EQ(mkdir(group.c_str(), 0700), 0);
  write_file(group + "/cgroup.procs", "0");
  return group;
}

}  // namespace vault_test
