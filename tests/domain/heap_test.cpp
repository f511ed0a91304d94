// SPDX-License-Identifier: MIT
// A domain's heap. The allocator itself needs no keys.
#include "../../domain/inside/heap.hpp"

#include <map>
#include <random>

#include "support.hpp"

namespace {

using privbox::monitor::Home;
using privbox::monitor::kHomeSize;
using privbox::monitor::inside::Heap;

class Allocator : public testing::Test {
 protected:
  static constexpr size_t kSize = 1 << 20;

  Allocator() { home.heap_size = kSize; }

  char* allocate(size_t size) { return static_cast<char*>(Heap(home).allocate(size)); }
  void release(void* block) { Heap(home).release(block); }

  std::vector<char> memory = std::vector<char>(kHomeSize + kSize);
  Home& home = *new (memory.data()) Home{};
  char* const start = memory.data() + kHomeSize;
  std::mt19937_64 random{1};
};

TEST_F(Allocator, KeepsBlocksApartAndFailsOnlyIfNoGapFits) {
  std::map<char*, size_t> live;
  const auto widest_gap = [&] {
    size_t widest = 0;
    char* from = start;
    for (const auto& [block, size] : live) {
      widest = std::max<size_t>(widest, block - std::exchange(from, block + size));
    }
    return std::max<size_t>(widest, start + kSize - from);
  };
  int refusals = 0;
  for (int step = 0; step < 20000; ++step) {
    const size_t size = random() % (size_t{1} << random() % 17);
    char* block = random() % 5 < 3 ? allocate(size) : start;
    if (block == nullptr) {
      ++refusals;
      ASSERT_LT(widest_gap(), size + 128);
    } else if (block != start) {
      ASSERT_TRUE(block > start && block + size <= start + kSize && (block - start) % 16 == 0);
      std::memset(block, static_cast<char>(size), size);
      ASSERT_TRUE(live.emplace(block, size).second);
    } else if (!live.empty()) {
      const auto gone = live.extract(std::next(live.begin(), random() % live.size()));
      ASSERT_EQ(
          std::count(gone.key(), gone.key() + gone.mapped(), static_cast<char>(gone.mapped())),
          gone.mapped());
      release(gone.key());
    }
  }
  EXPECT_GT(refusals, 100);
  for (const auto& [block, size] : live) release(block);
  EXPECT_NE(allocate(kSize - 16), nullptr);
}

TEST_F(Allocator, IgnoresASecondReleaseAndAStrangePointer) {
  char* const blocks[] = {allocate(100), allocate(100), allocate(100)};
  for (char* block : {blocks[0], blocks[1], blocks[1], blocks[0], blocks[2] + 1, start + kSize}) {
    release(block);
  }
  EXPECT_EQ(allocate(100), blocks[0]);
  EXPECT_EQ(allocate(100), blocks[1]);
  EXPECT_GT(allocate(100), blocks[2]);
}

TEST_F(Allocator, NeitherFaultsNorLoopsOnSpoiledRecords) {
  int noticed = 0;
  for (int round = 0; round < 2000; ++round) {
    (new (&home) Home{})->heap_size = kSize;
    char* blocks[16];
    for (char*& block : blocks) block = allocate(random() % 100);
    for (int index = 0; index < 16; index += 2) release(blocks[index]);
    for (int spoiled = 0; spoiled < 30; ++spoiled) {
      const size_t place = kHomeSize + random() % 64 * 16;
      reinterpret_cast<size_t*>(start)[random() % 128] = random() % 2 == 0 ? random() : place;
    }
    for (char* block : blocks) allocate(random() % 200), release(block);
    noticed += home.heap_is_spoiled ? 1 : 0;
  }
  EXPECT_GT(noticed, 1000);
}

using Heaps = DomainTest;

TEST_F(Heaps, GiveTheirWholeSizeAgainAndAgain) {
  const domain one = make();
  for (long size = 1 << 20; size <= 128 << 20; size *= 2) {
    std::vector<char*> all((128 << 20) / size);
    for (char*& block : all) ASSERT_NE(block = one.allocate<char>(size), nullptr) << size;
    for (char* block : all) one.release(block);
  }
  EXPECT_NE(one.allocate(1000 << 20), nullptr);
}

TEST_F(Heaps, ThatTheDomainForgesGiveTheHostNothingOutside) {
  const domain one = make({.heap_size = kHomeSize * 16});
  auto* home = reinterpret_cast<Home*>(one.allocate<char>(0) - 16 - kHomeSize);
  one.call([home] { home->heap_size = ~0UL; }).value();
  EXPECT_EQ(one.allocate(kHomeSize * 16), nullptr);
}

}  // namespace
