// SPDX-License-Identifier: MIT
#include "unwind_tables.hpp"

namespace privbox::vault {
namespace {

// DW_EH_PE_*, from the Linux Standard Base.
enum Encoding : std::uint8_t {
  kAbsolute = 0x00,
  kUleb128 = 0x01,
  kUdata4 = 0x03,
  kUdata8 = 0x04,
  kSdata4 = 0x0b,
  kSdata8 = 0x0c,
  kFormatMask = 0x0f,
  kPcRelative = 0x10,
  kOmitted = 0xff,
};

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
    switch (encoding & kFormatMask) {
      case kAbsolute:
      case kUdata8:
      case kSdata8: return next<std::uint64_t>();
      case kUleb128: return leb128();
      case kUdata4: return next<std::uint32_t>();
      case kSdata4: return next<std::int32_t>();
      default: throw std::runtime_error("its unwind tables use the encoding " + hex(encoding));
    }
  }

  Address pointer(std::uint8_t encoding) {
    const Address place = address();
    const std::uint64_t value = number(encoding);
    return value != 0 && (encoding & kPcRelative) != 0 ? place + value : value;
  }

 private:
  Address start_;
  Bytes bytes_;
  std::size_t at_ = 0;
};

struct CommonEntry {
  std::uint8_t code_encoding = kAbsolute;
  std::uint8_t handlers_encoding = kOmitted;
};

CommonEntry read_common_entry(Cursor& cursor) {
  cursor.next();  // version
  std::string augmentation;
  while (const char letter = cursor.next<char>()) augmentation += letter;
  cursor.leb128();  // code alignment
  cursor.leb128();  // data alignment
  cursor.leb128();  // return address column
  CommonEntry entry;
  for (const char letter : augmentation) {
    if (letter == 'z') cursor.leb128();
    if (letter == 'P') cursor.pointer(cursor.next());
    if (letter == 'L') entry.handlers_encoding = cursor.next();
    if (letter == 'R') entry.code_encoding = cursor.next();
  }
  return entry;
}

std::vector<Address> read_landing_pads(Cursor cursor, Address base) {
  if (const auto encoding = cursor.next(); encoding != kOmitted) base = cursor.pointer(encoding);
  if (cursor.next() != kOmitted) cursor.leb128();  // the table of types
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
  std::map<Address, CommonEntry> common;
  for (Address next = frames->address; next < frames->address + frames->contents.size();) {
    const Address record = next;
    Cursor cursor(file, record);
    const auto size = cursor.next<std::uint32_t>();
    const Address body = cursor.address();
    next = body + size;
    if (size == 0) continue;
    const auto back = cursor.next<std::uint32_t>();
    if (back == 0) {
      common[record] = read_common_entry(cursor);
      continue;
    }
    const CommonEntry& entry = common.at(body - back);
    const Address start = cursor.pointer(entry.code_encoding);
    Function& function = functions[start];
    function.end = start + cursor.number(entry.code_encoding);
    if (entry.handlers_encoding == kOmitted) continue;
    cursor.leb128();
    if (const Address handlers = cursor.pointer(entry.handlers_encoding)) {
      function.landing_pads = read_landing_pads({file, handlers}, start);
    }
  }
  return functions;
}

}  // namespace privbox::vault
