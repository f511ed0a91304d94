// SPDX-License-Identifier: MIT
#include "forms.hpp"

#include <set>
#include <tuple>

#include "../../jit/common/verifier.hpp"

namespace {

std::vector<Bytes> heads() {
  std::vector<Bytes> all;
  for (const Bytes& prefix :
       {Bytes{}, {0x66}, {0xf2}, {0xf3}, {0xf0}, {0x66, 0xf2}, {0x66, 0xf3}}) {
    for (const Bytes& rex : {Bytes{}, {0x48}, {0x41}}) {
      for (const Bytes& escape : {Bytes{}, {0x0f}, {0x0f, 0x38}, {0x0f, 0x3a}}) {
        Bytes& head = all.emplace_back(prefix);
        for (const Bytes* part : {&rex, &escape})
          head.insert(head.end(), part->begin(), part->end());
      }
    }
  }
  for (unsigned bits = 0; bits < 4 * 2 * 3 * 3; ++bits) {
    const unsigned prefix_and_w = (bits & 3) | (bits & 4) << 5;
    const unsigned map = bits / 8 % 3 + 1;
    const unsigned length = bits / 24;
    const auto add = [&all](auto... bytes) {
      all.push_back({static_cast<std::uint8_t>(bytes)...});
    };
    if (length < 2) add(0xc4, 0xe0 | map, 0x78 | prefix_and_w | length << 2);
    if (length < 2 && map == 1 && prefix_and_w < 4) add(0xc5, 0xf8 | prefix_and_w | length << 2);
    add(0x62, 0xf0 | map, 0x7c | prefix_and_w, 0x08 | length << 5);
  }
  return all;
}

// Cuts `bytes` to the instruction's length, if that is allowed.
bool trim_to_allowed(Bytes& bytes, Decoded& decoded) {
  const unsigned length = privbox::trusted::privbox_allowed_length(bytes.data(), bytes.size());
  if (length == 0) return false;
  bytes.resize(length);
  return decode(bytes, decoded);
}

auto identity(const Decoded& decoded) {
  const ZydisDecodedInstruction& in = decoded.instruction;
  const bool has_modrm = (in.attributes & ZYDIS_ATTRIB_HAS_MODRM) != 0;
  constexpr auto kPrefixes =
      ZYDIS_ATTRIB_HAS_LOCK | ZYDIS_ATTRIB_HAS_REP | ZYDIS_ATTRIB_HAS_REPE | ZYDIS_ATTRIB_HAS_REPNE;
  return std::tuple(in.mnemonic, in.encoding, in.opcode_map, in.opcode, in.operand_width,
                    in.avx.vector_length, in.attributes & kPrefixes,
                    has_modrm && in.raw.modrm.mod != 3);
}

// The low bits of rsp and, when extended, r9, r10 and r11.
unsigned favoured(std::mt19937_64& random) {
  return random() % 3 == 0 ? random() % 8 : random() % 4 + 1;
}

void vary_extensions(Bytes& bytes, const ZydisDecodedInstruction& in, std::mt19937_64& random) {
  const std::size_t at = in.raw.prefix_count;
  if (in.encoding == ZYDIS_INSTRUCTION_ENCODING_LEGACY) {
    if ((in.attributes & ZYDIS_ATTRIB_HAS_REX) != 0) {
      bytes[at - 1] = (bytes[at - 1] & 0x48) | random() % 8;
    } else if (random() % 4 != 0) {
      bytes.insert(bytes.begin() + static_cast<long>(at), 0x40 | random() % 8);
    }
    return;
  }
  const bool two_bytes = bytes[at] == 0xc5;
  bytes[at + 1] ^= random() & (two_bytes ? 0x80 : 0xe0);
  if (random() % 2 == 0)
    bytes[at + (two_bytes ? 1 : 2)] ^= (favoured(random) | (random() & 8)) << 3;
  if (bytes[at] == 0x62 && random() % 2 == 0) bytes[at + 3] ^= random() & 0x9f;
}

}  // namespace

bool decode(const Bytes& bytes, Decoded& decoded) {
  ZydisDecoder decoder;
  ZydisDecoderInit(&decoder, ZYDIS_MACHINE_MODE_LONG_64, ZYDIS_STACK_WIDTH_64);
  return ZYAN_SUCCESS(ZydisDecoderDecodeFull(&decoder, bytes.data(), bytes.size(),
                                             &decoded.instruction, decoded.operands.data()));
}

std::vector<Bytes> allowed_forms() {
  std::vector<Bytes> forms;
  Decoded decoded{};
  std::set<decltype(identity(decoded))> seen;
  Bytes bytes;
  for (const Bytes& head : heads()) {
    for (unsigned tail = 0; tail < 256 * 72; ++tail) {
      const unsigned variant = tail % 72;
      bytes = head;
      bytes.push_back(tail / 72);
      bytes.push_back(variant < 64 ? 0xc0 | variant : (variant - 64) << 3);
      bytes.resize(20);
      if (trim_to_allowed(bytes, decoded) && seen.insert(identity(decoded)).second) {
        forms.push_back(bytes);
      }
    }
  }
  return forms;
}

Bytes vary(const Bytes& form, std::mt19937_64& random) {
  Decoded original{};
  decode(form, original);
  const ZydisDecodedInstruction& in = original.instruction;
  const bool has_modrm = (in.attributes & ZYDIS_ATTRIB_HAS_MODRM) != 0;
  for (int attempt = 0; attempt < 40; ++attempt) {
    Bytes bytes = form;
    bytes.resize(20);
    const std::size_t tail =
        has_modrm ? in.raw.modrm.offset + 1 : in.length - in.raw.imm[0].size / 8;
    for (std::size_t at = tail; at < bytes.size(); ++at) bytes[at] = random();
    if (has_modrm) {
      std::uint8_t& modrm = bytes[tail - 1];
      if (random() % 4 != 0) modrm = (modrm & 0xc7) | favoured(random) << 3;
      if (in.raw.modrm.mod != 3) modrm = (modrm & 0x3f) | random() % 3 << 6;
      if (random() % 8 != 0) modrm = (modrm & 0xf8) | favoured(random);
      bytes[tail] = (bytes[tail] & 0xc0) | favoured(random) << 3 | favoured(random);
    }
    vary_extensions(bytes, in, random);
    Decoded decoded{};
    if (trim_to_allowed(bytes, decoded) && identity(decoded) == identity(original)) return bytes;
  }
  return form;
}
