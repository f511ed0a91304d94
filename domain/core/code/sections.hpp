// SPDX-License-Identifier: MIT
// Some linkers put constants and symbol tables into the executable segment. The section headers
// tell them from the code. A file that lies about it only keeps its own pages from running.
#pragma once

#include "../../../base/objects.hpp"
#include "../../protocol/program_file.hpp"

namespace privbox::monitor {

// The pages of `mapped`, which has the file from `offset` on, between its first instruction and its
// last. All of them, if the file does not say.
inline Range find_code_pages(int file, u64 offset, Range mapped) {
  const ElfFile elf(file);
  if (!elf.is_elf()) return mapped;
  const Range part{offset, offset + mapped.size()};
  Range code{part.end, part.start};
  elf.section([&](const Elf64_Shdr& section) {
    const Range held{section.sh_offset, section.sh_offset + section.sh_size};
    if ((section.sh_flags & SHF_EXECINSTR) != 0 && held.overlaps(part)) {
      code = {std::min(code.start, held.start), std::max(code.end, held.end)};
    }
    return false;
  });
  code = {page_of(std::max(code.start, part.start)), round_up(std::min(code.end, part.end), kPage)};
  if (code.start >= code.end) return mapped;
  return {mapped.start + (code.start - offset), mapped.start + (code.end - offset)};
}

}  // namespace privbox::monitor
