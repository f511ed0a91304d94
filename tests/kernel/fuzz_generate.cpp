// SPDX-License-Identifier: MIT
// usage: kernel_fuzz_generate SEED COUNT IMAGE_FILE... >batches
// Cuts pieces from real images and mutates them until the verifier has accepted COUNT.
#include <Zydis/Zydis.h>
#include <sys/syscall.h>

#include <algorithm>
#include <cstring>
#include <iostream>
#include <map>
#include <memory>
#include <random>

#include "fuzz.hpp"
#include "harness.hpp"
#include "kernel/verifier/verify.c"  // NOLINT(bugprone-suspicious-include)

namespace {

using harness::Bytes;

struct Instruction {
  Bytes bytes;
  uint32_t address = 0;  // in its real image; 0 for one that a mutation made
  uint32_t target = 0;   // of the relative field that ends it
  uint8_t field_size = 0;
  bool is_call = false;
};
using Piece = std::vector<Instruction>;

const Bytes endbr64 = {0xf3, 0x0f, 0x1e, 0xfa};

void decode(const uint8_t* code, const privbox_image& header, Piece& corpus) {
  ZydisDecoder decoder;
  ZydisDecoderInit(&decoder, ZYDIS_MACHINE_MODE_LONG_64, ZYDIS_STACK_WIDTH_64);
  ZydisDecodedInstruction decoded;
  for (uint32_t at = 0; ZYAN_SUCCESS(ZydisDecoderDecodeInstruction(
           &decoder, nullptr, code + at, header.code_size - at, &decoded));
       at += decoded.length) {
    if (decoded.mnemonic == ZYDIS_MNEMONIC_UD2) continue;
    Instruction next{{code + at, code + at + decoded.length}, header.start + at};
    if ((decoded.attributes & ZYDIS_ATTRIB_IS_RELATIVE) != 0) {
      const bool is_branch = decoded.raw.imm[0].is_relative != 0;
      next.field_size = is_branch ? decoded.raw.imm[0].size / 8 : 4;
      next.target = next.address + decoded.length +
                    (is_branch ? decoded.raw.imm[0].value.s : decoded.raw.disp.value);
      next.is_call = decoded.mnemonic == ZYDIS_MNEMONIC_CALL;
    }
    // The stubs of side exits are many and alike, and would end most runs at once.
    if (next.target == PRIVBOX_LEAVE && decoded.mnemonic == ZYDIS_MNEMONIC_JMP) {
      corpus.resize(corpus.size() - std::min<size_t>(corpus.size(), 2));
    } else {
      corpus.push_back(next);
    }
  }
}

void read_images(const std::string& path, Piece& corpus) {
  const std::string file = harness::read_file(path);
  privbox_image header{};
  for (size_t at = 0; at + sizeof header <= file.size();) {
    std::memcpy(&header, &file[at], sizeof header);
    const size_t size = sizeof header + header.code_size + header.slot_count * sizeof(privbox_slot);
    if (header.magic != PRIVBOX_IMAGE_MAGIC || size > file.size() - at) {
      throw std::runtime_error(path + " holds no Privbox image");
    }
    decode(reinterpret_cast<const uint8_t*>(&file[at + sizeof header]), header, corpus);
    at += size;
  }
}

class Generator {
 public:
  Generator(uint64_t seed, Piece corpus) : random_(seed), corpus_(std::move(corpus)) {}

  // A mutant that the verifier accepts, or now and then one that it rejects.
  fuzz::Case next(uint32_t start) {
    const bool wanted = below(20) != 0;
    for (;;) {
      Piece piece = cut();
      if (!accepts(assemble(piece, start))) continue;
      int kept = 0;
      for (size_t tries = 2 + below(30); tries > 0; tries--) {
        Piece mutant = piece;
        mutate(mutant);
        const fuzz::Image image = assemble(mutant, start);
        if (accepts(image)) {
          piece = mutant;
          kept++;
        } else if (!wanted) {
          return {image, random_(), 0};
        }
      }
      const fuzz::Image image = assemble(piece, start);
      if (wanted && kept > 0 && !upsets_qemu(image)) return {image, random_(), 1};
    }
  }

 private:
  size_t below(size_t limit) { return random_() % limit; }

  Piece cut() {
    Piece piece;
    for (uint32_t part = 0; part < fuzz::entries_per_image; part++) {
      piece.push_back({endbr64});
      const size_t from = below(corpus_.size());
      const size_t to = std::min(corpus_.size(), from + 4 + below(40));
      piece.insert(piece.end(), corpus_.begin() + from, corpus_.begin() + to);
    }
    piece.push_back({{0xe9, 0, 0, 0, 0}, 0, PRIVBOX_LEAVE, 4});
    return piece;
  }

  void mutate(Piece& piece) {
    const auto where = piece.begin() + 1 + below(piece.size() - 2);
    Bytes& bytes = where->bytes;
    switch (below(7)) {
      case 0: bytes[below(bytes.size())] ^= 1 << below(8); break;
      case 1: bytes[below(bytes.size())] = random_(); break;
      case 2: bytes.insert(bytes.begin() + below(bytes.size()), random_()); break;
      case 3: piece.erase(where); break;
      case 4: piece.insert(where, corpus_[below(corpus_.size())]); break;
      case 5: where->target = piece[below(piece.size())].address; break;
      default: piece.insert(where, {allowed_instruction()});
    }
  }

  // Reaches the forms that compilers never emit.
  Bytes allowed_instruction() {
    const std::array<Bytes, 9> starts = {
        {{}, {0x48}, {0x41}, {0x0f}, {0x66, 0x0f}, {0xf3}, {0x66, 0x0f, 0x38}, {0xc5}, {0xc4}}};
    for (;;) {
      Bytes bytes = starts.at(below(starts.size()));
      while (bytes.size() < 15) bytes.push_back(random_());
      bytes.resize(privbox_allowed_length(bytes.data(), bytes.size()));
      if (!bytes.empty()) return bytes;
    }
  }

  // Branches that left the piece now lead to a door or to the next instruction.
  static fuzz::Image assemble(const Piece& piece, uint32_t start) {
    fuzz::Image image{{PRIVBOX_IMAGE_MAGIC, PRIVBOX_IMAGE_VERSION, start, PRIVBOX_PAGE,
                       fuzz::entries_per_image, 0},
                      {},
                      {{{0, start}, {1, start}, {PRIVBOX_EMPTY_SLOT, start}}}};
    std::map<uint32_t, uint32_t> moved;
    uint32_t size = 0;
    size_t entries = 0;
    for (const Instruction& each : piece) {
      moved.emplace(each.address, start + size);
      if (each.bytes == endbr64 && each.address == 0 && entries < image.slots.size()) {
        image.slots.at(entries++).entry = start + size;
      }
      size += each.bytes.size();
    }
    uint8_t* out = image.code.data();
    for (const Instruction& each : piece) {
      out = std::copy(each.bytes.begin(), each.bytes.end(), out);
      const uint32_t end = start + (out - image.code.data());
      const bool is_long_jcc = each.bytes[0] == 0x0f;
      uint32_t target = each.is_call ? PRIVBOX_GATE : is_long_jcc ? PRIVBOX_LEAVE : end;
      if (each.target < PRIVBOX_CODE) {
        target = each.target;
      } else if (moved.contains(each.target)) {
        target = moved[each.target];
      }
      const uint32_t distance = target - end;
      std::memcpy(out - each.field_size, &distance, each.field_size);
    }
    pad(out, image.code.data() + image.code.size());
    return image;
  }

  // With long instructions, which the guest verifies soonest.
  static void pad(uint8_t* from, uint8_t* end) {
    const Bytes move = {0x48, 0xb8, 0, 0, 0, 0, 0, 0, 0, 0};
    while (end - from >= 12) from = std::copy(move.begin(), move.end(), from);
    std::fill(from, end - 2, 0x90);
    end[-2] = 0x0f;
    end[-1] = 0x0b;
  }

  // After adcx or adox, QEMU 7.2 can set every bit of the flags, the trap flag too, in any ring.
  static bool upsets_qemu(const fuzz::Image& image) {
    return memmem(image.code.data(), image.code.size(), "\x0f\x38\xf6", 3) != nullptr;
  }

  static bool accepts(const fuzz::Image& image) {
    std::array<uint8_t, PRIVBOX_LABEL_BYTES(PRIVBOX_PAGE)> labels{};
    const privbox_host host{image.header.start, nullptr,
                            [](void*, __u32) { return PRIVBOX_LABEL_NONE; }, nullptr};
    return privbox_verify(&image.header, sizeof image, &host, labels.data()).outcome ==
           PRIVBOX_ACCEPTED;
  }

  std::mt19937_64 random_;
  Piece corpus_;
};

}  // namespace

int main(int argc, char** argv) try {
  if (argc < 4) throw std::runtime_error("usage: kernel_fuzz_generate SEED COUNT IMAGE_FILE...");
  Piece corpus;
  for (int i = 3; i < argc; i++) read_images(argv[i], corpus);
  if (corpus.size() < 100) throw std::runtime_error("the images hold too little code");
  Generator generator(std::stoull(argv[1]), std::move(corpus));
  const auto batch = std::make_unique<fuzz::Batch>();
  for (uint64_t accepted = 0; accepted < std::stoull(argv[2]);) {
    uint32_t start = PRIVBOX_CODE;
    for (fuzz::Case& each : *batch) {
      each = generator.next(start);
      accepted += each.accepted;
      start += each.accepted * PRIVBOX_PAGE;
    }
    std::cout.write(reinterpret_cast<const char*>(batch.get()), sizeof *batch);
  }
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 2;
}
