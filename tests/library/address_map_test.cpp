// SPDX-License-Identifier: MIT
#include "../../jit/common/address_map.hpp"

#include <gtest/gtest.h>
#include <sys/resource.h>

#include <map>
#include <random>

#include "support.hpp"

namespace {

using privbox::jit::AddressMap;
using Model = std::map<std::uint64_t, std::uint64_t>;

constexpr std::uint64_t kCode = 0x555555554000;

Model contents(const AddressMap<std::uint64_t>& map) {
  Model all;
  map.for_each([&](std::uint64_t address, std::uint64_t value) {
    EXPECT_TRUE(all.emplace(address, value).second);
    EXPECT_EQ(*map.find(address), value);
  });
  return all;
}

long page_faults() {
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  return usage.ru_minflt;
}

TEST(AddressMap, AgreesWithAnOrderedMap) {
  std::mt19937 random(1);  // NOLINT(cert-msc32-c, cert-msc51-cpp): the same run each time
  std::array<AddressMap<std::uint64_t>, 2> maps;
  std::array<Model, 2> models;
  for (int step = 0; step < 200'000; ++step) {
    const std::uint64_t address = random() % 100'000;
    const unsigned side = random() % 2;
    EXPECT_EQ(maps[side].find(address) != nullptr, models[side].contains(address));
    ASSERT_EQ(++maps[side][address], ++models[side][address]);
    if (step % 100 != 0) continue;
    maps[side].move_to(maps[1 - side], address, address + 200);
    Model& model = models[side];
    for (auto at = model.find(address); at != model.lower_bound(address + 200);) {
      models[1 - side][at->first] = at->second;
      at = model.erase(at);
    }
  }
  EXPECT_TRUE(contents(maps[0]) == models[0] && contents(maps[1]) == models[1]);
}

TEST(AddressMap, TheChildOfAForkSharesItsParentsEntries) {
  using Large = std::array<std::uint64_t, 7>;
  constexpr long kEntries = 60'000;
  constexpr long kPages = kEntries * 64 / 4096;
  AddressMap<Large> map;
  for (long index = 0; index < kEntries; ++index) map[kCode + index * 40] = {};
  EXPECT_EQ(0, status_of([&] {
              const long before = page_faults();
              for (long index = 0; index < kEntries; index += 20) map[kCode + index * 40 + 1] = {};
              return page_faults() - before > kPages / 3;
            }));
}

TEST(AddressMap, EntriesThatComeAndGoTakeNoMoreRoom) {
  AddressMap<std::uint64_t> map;
  const auto cycle = [&](std::uint64_t first, std::uint64_t count) {
    for (std::uint64_t address = first; address != first + count; ++address) {
      AddressMap<std::uint64_t> gone;
      map[address * 64] = 1;
      map.move_to(gone, address * 64, address * 64 + 1);
    }
  };
  cycle(1, 10'000);
  const long before = page_faults();
  cycle(10'001, 100'000);
  EXPECT_LT(page_faults() - before, 20);
}

}  // namespace
