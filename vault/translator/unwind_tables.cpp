// SPDX-License-Identifier: MIT
#include "unwind_tables.hpp"

#include <dwarf.h>
#include <elfutils/libdw.h>

namespace privbox::vault {
namespace {

// libdw splits .eh_frame into entries. It has no interface for the pointers in them, nor for the
// tables of handlers that they lead to.
class Cursor {
 public:
  Cursor(const ElfFile& file, Address start) : start_(start), bytes_(file.bytes_at(start)) {}

  Address address() const { return start_ + at_; }

  template <class T = std::uint8_t>
  T next() {
    at_ += sizeof(T);
    return read_as<T>(bytes_, at_ - sizeof(T));
  }

  std::uint64_t leb128() {
    std::uint64_t value = 0;
    for (unsigned shift = 0;; shift += 7) {
      const std::uint64_t byte = next();
      value |= (byte & 0x7f) << shift % 64;
      if (byte < 0x80) return value;
    }
  }

  std::uint64_t number(std::uint8_t encoding) {
    constexpr std::uint8_t kFormatMask = 0x0f;
    switch (encoding & kFormatMask) {
      case DW_EH_PE_absptr:
      case DW_EH_PE_udata8:
      case DW_EH_PE_sdata8: return next<std::uint64_t>();
      case DW_EH_PE_uleb128: return leb128();
      case DW_EH_PE_udata4: return next<std::uint32_t>();
      case DW_EH_PE_sdata4: return next<std::int32_t>();
      default: throw std::runtime_error("its unwind tables use the encoding " + hex(encoding));
    }
  }

  Address pointer(std::uint8_t encoding) {
    const Address place = address();
    const std::uint64_t value = number(encoding);
    return value != 0 && (encoding & DW_EH_PE_pcrel) != 0 ? place + value : value;
  }

 private:
  Address start_;
  Bytes bytes_;
  std::size_t at_ = 0;
};

struct CommonEntry {
  std::uint8_t code_encoding = DW_EH_PE_absptr;
  std::uint8_t handlers_encoding = DW_EH_PE_omit;
};

CommonEntry read_augmentation(std::string_view augmentation, Cursor cursor) {
  CommonEntry entry;
  for (const char letter : augmentation) {
    if (letter == 'P') cursor.pointer(cursor.next());
    if (letter == 'L') entry.handlers_encoding = cursor.next();
    if (letter == 'R') entry.code_encoding = cursor.next();
  }
  return entry;
}

std::vector<Address> read_landing_pads(Cursor cursor, Address base) {
  if (const auto encoding = cursor.next(); encoding != DW_EH_PE_omit)
    base = cursor.pointer(encoding);
  if (cursor.next() != DW_EH_PE_omit) cursor.leb128();  // the table of types
  const auto encoding = cursor.next();
  const std::uint64_t size = cursor.leb128();
  std::vector<Address> pads;
  for (const Address end = cursor.address() + size; cursor.address() < end;) {
    cursor.number(encoding);  // start of the call sites
    cursor.number(encoding);  // their size
    if (const std::uint64_t pad = cursor.number(encoding)) pads.push_back(base + pad);
    cursor.leb128();  // action
  }
  return pads;
}

}  // namespace

std::map<Address, Function> read_unwind_tables(const ElfFile& file) {
  std::map<Address, Function> functions;
  const Section* frames = file.find_section(".eh_frame");
  if (frames == nullptr) return functions;
  const auto cursor_at = [&](const std::uint8_t* place) {
    return Cursor(file, place != nullptr ? frames->address + (place - frames->contents.data()) : 0);
  };
  Elf_Data data{};
  data.d_buf = const_cast<std::uint8_t*>(frames->contents.data());
  data.d_size = frames->contents.size();
  std::map<Dwarf_Off, CommonEntry> common;
  for (Dwarf_Off at = 0, next = 0; at < data.d_size; at = next) {
    // libdw takes an empty entry for the end, but the linker may leave one in the middle.
    next = at + sizeof(std::uint32_t);
    if (read_as<std::uint32_t>(frames->contents, at) == 0) continue;
    Dwarf_CFI_Entry found;
    if (dwarf_next_cfi(file.identification(), &data, true, at, &next, &found) != 0) {
      throw std::runtime_error(std::string("its unwind tables are damaged: ") + dwarf_errmsg(-1));
    }
    if (dwarf_cfi_cie_p(&found)) {
      common[at] =
          read_augmentation(found.cie.augmentation, cursor_at(found.cie.augmentation_data));
      continue;
    }
    const CommonEntry& entry = common.at(found.fde.CIE_pointer);
    Cursor cursor = cursor_at(found.fde.start);
    const Address start = cursor.pointer(entry.code_encoding);
    Function& function = functions[start];
    function.end = start + cursor.number(entry.code_encoding);
    if (entry.handlers_encoding == DW_EH_PE_omit) continue;
    cursor.leb128();
    if (const Address handlers = cursor.pointer(entry.handlers_encoding)) {
      function.landing_pads = read_landing_pads({file, handlers}, start);
    }
  }
  return functions;
}

}  // namespace privbox::vault
