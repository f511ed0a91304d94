// SPDX-License-Identifier: MIT
// The verifier's throughput, on code like the translator's and on the slowest that we know.
#include <benchmark/benchmark.h>

#include <cstring>
#include <map>
#include <random>

#include "libraries.hpp"

namespace privbox::testing {
namespace {

// glibc's instructions, each access behind a mask and each branch aimed at the next instruction.
const Bytes& typical_code() {
  static const Bytes code = [] {
    Bytes all;
    for_each_instruction("libc.so.6", [&](std::span<const uint8_t> bytes, const Decoded& d) {
      Bytes piece;
      for (const auto& op : d.operands()) {
        const int base = op.type == ZYDIS_OPERAND_TYPE_MEMORY ? general_register(op.mem.base) : -1;
        if (base < 0) continue;
        const int high = base / 8;
        const int low = base % 8;
        // lea base, [base + base + 0]; rorx base, base, 1
        for (const int byte : {0x48 + 7 * high, 0x8d, 0x44 + 8 * low, 9 * low, 0, 0xc4,
                               0xe3 - 0xa0 * high, 0xfb, 0xf0, 0xc0 + 9 * low, 1}) {
          piece.push_back(byte);
        }
      }
      piece.insert(piece.end(), bytes.begin(), bytes.end());
      if (d.insn.raw.imm[0].is_relative != 0)
        std::fill_n(piece.rbegin(), d.insn.raw.imm[0].size / 8, 0);
      static std::map<Bytes, bool> verdicts;
      const auto [verdict, fresh] = verdicts.try_emplace(piece);
      if (fresh) verdict->second = Box().load(image_of(piece)).outcome == PRIVBOX_ACCEPTED;
      if (verdict->second) all.insert(all.end(), piece.begin(), piece.end());
    });
    return all;
  }();
  return code;
}

void verify(benchmark::State& state, const Bytes& code, Box earlier = {}) {
  const Bytes image = image_of(code, earlier.end());
  const auto label = [](void* box, __u32 offset) {
    return static_cast<Box*>(box)->label(offset - PRIVBOX_CODE);
  };
  const privbox_host host{earlier.end(), &earlier, label, nullptr};
  for ([[maybe_unused]] auto _ : state) {
    Bytes labels(PRIVBOX_LABEL_BYTES(image.size()));
    const auto verdict = tested_verify(reinterpret_cast<const privbox_image*>(image.data()),
                                       image.size(), &host, labels.data());
    if (verdict.outcome != PRIVBOX_ACCEPTED) return state.SkipWithError(verdict.reason);
  }
  state.SetBytesProcessed(state.iterations() * std::ssize(code));
}

void verify_typical(benchmark::State& state) { verify(state, typical_code()); }

// One-byte instructions make the most units. The three sizes show that time is linear.
void verify_one_byte_instructions(benchmark::State& state) {
  verify(state, Bytes(state.range(0) - 2, 0x90));
}

// The largest image that a box has room for last. Each jump aims anywhere in the earlier code, as
// if that were all `endbr64`, so that looking up its label misses the caches.
void verify_scattered_links(benchmark::State& state) {
  constexpr uint32_t kStart = PRIVBOX_SIZE - PRIVBOX_PAGE - PRIVBOX_IMAGE_MAX_CODE;
  constexpr uint32_t kEntries = (kStart - PRIVBOX_CODE) / 4;
  constexpr uint32_t kJump = 5;
  std::minstd_rand random(std::random_device{}());
  Bytes code(size_t{PRIVBOX_IMAGE_MAX_CODE - 2} / kJump * kJump, 0xe9);
  for (uint32_t at = 0; at < code.size(); at += kJump) {
    const uint32_t distance = PRIVBOX_CODE + random() % kEntries * 4 - (kStart + at + kJump);
    std::memcpy(&code[at + 1], &distance, sizeof distance);
  }
  verify(state, code, Box{.labels = Bytes(kEntries, PRIVBOX_LABEL_ENTRY)});
}

// The yardstick: one pass of a general decoder, with operands, over the same code.
void zydis_decode(benchmark::State& state) {
  const Bytes& code = typical_code();
  const Disassembler zydis;
  Decoded d{};
  for ([[maybe_unused]] auto _ : state) {
    for (size_t at = 0; zydis.decode(std::span(code).subspan(at), d);) at += d.insn.length;
  }
  state.SetBytesProcessed(state.iterations() * std::ssize(code));
}

BENCHMARK(verify_typical)->Unit(benchmark::kMillisecond);
BENCHMARK(verify_one_byte_instructions)
    ->Arg(1 << 16)
    ->Arg(1 << 20)
    ->Arg(PRIVBOX_IMAGE_MAX_CODE)
    ->Unit(benchmark::kMillisecond);
BENCHMARK(verify_scattered_links)->Unit(benchmark::kMillisecond);
BENCHMARK(zydis_decode)->Unit(benchmark::kMillisecond);

}  // namespace
}  // namespace privbox::testing

BENCHMARK_MAIN();
