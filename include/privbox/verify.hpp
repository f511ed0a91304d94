// SPDX-License-Identifier: MIT
// The kernel's verifier, for user space: it gives the same verdicts, and words them.
#pragma once

#include <Zydis/Zydis.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <istream>
#include <optional>
#include <span>
#include <sstream>
#include <string>
#include <vector>

#include "../../jit/common/verifier.hpp"

namespace privbox {

// Why an image was refused.
struct Rejection {
  size_t image = 1;                // counted from 1, in load order
  std::optional<uint32_t> offset;  // from the image's first code byte; none if it is malformed
  std::string instruction;         // the one at the offset
  std::string rule;

  // As in "rejected at +0x1a4: mov [rdi+0x8], rax: rdi is not masked or checked".
  [[nodiscard]] std::string message() const {
    std::ostringstream text;
    text << "rejected";
    if (offset) text << " at +0x" << std::hex << *offset << std::dec;
    if (image > 1) text << " in image " << image;
    if (offset) text << ": " << instruction;
    text << ": " << rule;
    return text.str();
  }
};

namespace detail {

inline ZyanStatus decode_for_display(std::span<const uint8_t> code, ZydisDecodedInstruction& insn,
                                     ZydisDecodedOperand* operands) {
  ZydisDecoder decoder;
  ZydisDecoderInit(&decoder, ZYDIS_MACHINE_MODE_LONG_64, ZYDIS_STACK_WIDTH_64);
  return ZydisDecoderDecodeFull(&decoder, code.data(), code.size(), &insn, operands);
}

// The instruction at `offset`, or its first bytes if it is none.
inline std::string display_instruction(std::span<const uint8_t> code, uint32_t offset) {
  code = code.subspan(offset);
  ZydisDecodedInstruction insn;
  std::array<ZydisDecodedOperand, ZYDIS_MAX_OPERAND_COUNT> operands{};
  if (!ZYAN_SUCCESS(decode_for_display(code, insn, operands.data()))) {
    std::string text = "bytes";
    for (const uint8_t byte : code.first(std::min<size_t>(code.size(), 4))) {
      text += {' ', "0123456789abcdef"[byte >> 4], "0123456789abcdef"[byte & 15]};
    }
    return text;
  }
  ZydisFormatter formatter;
  ZydisFormatterInit(&formatter, ZYDIS_FORMATTER_STYLE_INTEL);
  for (const auto off :
       {ZYDIS_FORMATTER_PROP_HEX_UPPERCASE, ZYDIS_FORMATTER_PROP_DISP_PADDING,
        ZYDIS_FORMATTER_PROP_IMM_PADDING, ZYDIS_FORMATTER_PROP_ADDR_PADDING_ABSOLUTE}) {
    ZydisFormatterSetProperty(&formatter, off, 0);
  }
  ZydisFormatterSetProperty(&formatter, ZYDIS_FORMATTER_PROP_FORCE_RELATIVE_RIPREL, 1);
  ZydisFormatterSetProperty(&formatter, ZYDIS_FORMATTER_PROP_DETAILED_PREFIXES, 0);
  std::array<char, 256> text{};
  ZydisFormatterFormatInstruction(&formatter, &insn, operands.data(), insn.operand_count_visible,
                                  text.data(), text.size(), offset, nullptr);
  return text.data();
}

// Where `code` ends inside an instruction, if it does.
inline std::optional<uint32_t> unfinished_instruction(std::span<const uint8_t> code) {
  ZydisDecodedInstruction insn;
  std::array<ZydisDecodedOperand, ZYDIS_MAX_OPERAND_COUNT> operands{};
  for (uint32_t at = 0; at < code.size(); at += insn.length) {
    const ZyanStatus status = decode_for_display(code.subspan(at), insn, operands.data());
    if (status == ZYDIS_STATUS_NO_MORE_DATA) return at;
    if (!ZYAN_SUCCESS(status)) break;
  }
  return std::nullopt;
}

// Code for ABI version 1 is known by its landings, each of which had a branch.
inline const char* advice_on_age(std::span<const uint8_t> code) {
  constexpr std::array<uint8_t, 8> kBranchingLanding = {0xf7, 0xc4, 0, 8, 0, 0, 0x74, 0xf1};
  const auto found =
      std::search(code.begin(), code.end(), kBranchingLanding.begin(), kBranchingLanding.end());
  if (found == code.end()) return "";
  return ". It was saved for ABI version 1, whose guards were branches. Rebuild the program, and "
         "save it again";
}

// An image whose code is `body` and then at least one ud2.
inline std::vector<uint8_t> make_image(std::span<const uint8_t> body, uint32_t start = PRIVBOX_CODE,
                                       std::span<const trusted::privbox_slot> table = {}) {
  const bool odd = body.size() % 2 != 0;
  const size_t pages = (body.size() + (odd ? 5 : 2) + PRIVBOX_PAGE - 1) / PRIVBOX_PAGE;
  const trusted::privbox_image header{PRIVBOX_IMAGE_MAGIC,
                                      PRIVBOX_IMAGE_VERSION,
                                      start,
                                      static_cast<uint32_t>(pages * PRIVBOX_PAGE),
                                      static_cast<uint32_t>(table.size()),
                                      0};
  const size_t end = sizeof header + header.code_size;
  std::vector<uint8_t> image(end + table.size_bytes());
  std::memcpy(image.data(), &header, sizeof header);
  std::copy(body.begin(), body.end(), image.begin() + sizeof header);
  for (size_t at = sizeof header + body.size(); at < end; at += 2) {
    if (odd && at == sizeof header + body.size() + 2) image[at++] = 0x90;  // evens the rest
    image[at] = 0x0f;
    image[at + 1] = 0x0b;
  }
  if (!table.empty()) std::memcpy(&image[end], table.data(), table.size_bytes());
  return image;
}

}  // namespace detail

// A box without the memory: takes images in load order, as the kernel would. Each call returns
// nothing if it accepts. A refused image leaves no trace.
class Verifier {
 public:
  // One whole image, header and slots included.
  [[nodiscard]] std::optional<Rejection> add_image(std::span<const uint8_t> bytes) {
    trusted::privbox_image header{};
    std::copy_n(bytes.begin(), std::min(bytes.size(), sizeof header),
                reinterpret_cast<uint8_t*>(&header));
    trusted::privbox_verdict verdict = trusted::privbox_check_header(&header, bytes.size(), end());
    if (verdict.outcome != trusted::PRIVBOX_ACCEPTED) return malformed(verdict.reason);

    const std::vector<uint8_t> aligned(bytes.begin(), bytes.end());
    std::vector<uint8_t> labels(PRIVBOX_LABEL_BYTES(header.code_size));
    const trusted::privbox_host host{end(), labels_.data(), label_at, nullptr};
    verdict =
        trusted::privbox_verify(reinterpret_cast<const trusted::privbox_image*>(aligned.data()),
                                aligned.size(), &host, labels.data());
    if (verdict.outcome == trusted::PRIVBOX_REJECTED) {
      const auto code = bytes.subspan(sizeof header, header.code_size);
      const std::string subject = verdict.subject;
      return Rejection{
          images_ + 1, verdict.offset, detail::display_instruction(code, verdict.offset),
          subject + (subject.empty() ? "" : " ") + verdict.reason + detail::advice_on_age(code)};
    }
    if (verdict.outcome != trusted::PRIVBOX_ACCEPTED) return malformed(verdict.reason);
    labels_.insert(labels_.end(), labels.begin(), labels.end());
    ++images_;
    return std::nullopt;
  }

  // Untranslated bytes, as the body of an image that is padded with ud2.
  [[nodiscard]] std::optional<Rejection> add_code(std::span<const uint8_t> code) {
    if (code.size() > PRIVBOX_IMAGE_MAX_CODE)
      return malformed("the image has more than 16 MiB of code");
    const auto unfinished = detail::unfinished_instruction(code);
    if (!unfinished) return add_image(detail::make_image(code, end()));
    // The padding would complete the last instruction, so it must not be judged with it.
    auto earlier = Verifier(*this).add_image(detail::make_image(code.first(*unfinished), end()));
    if (earlier) return earlier;
    return Rejection{images_ + 1, unfinished, detail::display_instruction(code, *unfinished),
                     "the bytes end inside this instruction"};
  }

  // A saved file: one or more images, end to end. Holds one image in memory at a time.
  [[nodiscard]] std::optional<Rejection> add_file(std::istream& file) {
    if (file.peek() == std::istream::traits_type::eof()) return malformed("the file is empty");
    while (file.peek() != std::istream::traits_type::eof()) {
      trusted::privbox_image header{};
      file.read(reinterpret_cast<char*>(&header), sizeof header);
      if (!file && header.magic == PRIVBOX_IMAGE_MAGIC) return truncated();
      const uint64_t rest =
          header.code_size + uint64_t{header.slot_count} * sizeof(trusted::privbox_slot);
      const trusted::privbox_verdict verdict =
          trusted::privbox_check_header(&header, sizeof header + rest, end());
      if (verdict.outcome != trusted::PRIVBOX_ACCEPTED) return malformed(verdict.reason);

      std::vector<uint8_t> image(sizeof header + rest);
      std::memcpy(image.data(), &header, sizeof header);
      file.read(reinterpret_cast<char*>(image.data() + sizeof header),
                static_cast<std::streamsize>(rest));
      if (!file) return truncated();
      if (auto rejection = add_image(image)) return rejection;
    }
    return std::nullopt;
  }

  // Of what has been accepted.
  [[nodiscard]] size_t images() const { return images_; }
  [[nodiscard]] size_t code_bytes() const { return labels_.size() * 4; }

 private:
  static trusted::privbox_label label_at(void* labels, uint32_t offset) {
    return trusted::privbox_label_at(static_cast<const uint8_t*>(labels), offset - PRIVBOX_CODE);
  }
  [[nodiscard]] uint32_t end() const { return PRIVBOX_CODE + static_cast<uint32_t>(code_bytes()); }
  [[nodiscard]] Rejection malformed(const char* rule) const {
    return {images_ + 1, std::nullopt, "", rule};
  }
  [[nodiscard]] Rejection truncated() const {
    return malformed("the file is truncated: it ends inside an image");
  }

  std::vector<uint8_t> labels_;
  size_t images_ = 0;
};

}  // namespace privbox
