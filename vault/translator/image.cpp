// SPDX-License-Identifier: MIT
#include "image.hpp"

#include <algorithm>

#include "../../kernel/verifier/vault_verify.c"  // NOLINT(bugprone-suspicious-include)

namespace privbox::vault {
namespace {

constexpr Address page_down(Address address) { return address & -Address{PRIVBOX_VAULT_PAGE}; }
constexpr Address page_up(Address address) { return page_down(address + PRIVBOX_VAULT_PAGE - 1); }

template <class T>
void append(Code& image, const T& value) {
  image.resize(image.size() + sizeof value);
  std::memcpy(&image[image.size() - sizeof value], &value, sizeof value);
}

// The program's segments, at the addresses that it was linked for. Its native code stays among the
// constants, for the tables that assembly keeps there.
struct Memory {
  Code bytes;
  Address writable_start = PRIVBOX_VAULT_ROOMS;
  Address end = 0;

  template <class T>
  void write(Address address, const T& value) {
    read_as<T>(bytes, address - PRIVBOX_VAULT_DATA);
    std::memcpy(&bytes[address - PRIVBOX_VAULT_DATA], &value, sizeof value);
  }
};

void check_thread_variables(const Elf64_Phdr& segment) {
  constexpr std::uint64_t kRoom = PRIVBOX_VAULT_ROOM_FS - PRIVBOX_VAULT_ROOM_STACK;
  if (segment.p_memsz > kRoom || segment.p_align > PRIVBOX_VAULT_PAGE) {
    throw std::runtime_error("its thread-local variables take " + std::to_string(segment.p_memsz) +
                             " bytes. The limit is 60 KiB, aligned to a page at most.");
  }
}

Memory load(const ElfFile& file) {
  Memory memory;
  for (const Elf64_Phdr& segment : file.segments()) {
    if (segment.p_type == PT_TLS) check_thread_variables(segment);
    if (segment.p_type != PT_LOAD) continue;
    const std::uint64_t offset = segment.p_vaddr - PRIVBOX_VAULT_DATA;
    if (segment.p_vaddr < PRIVBOX_VAULT_DATA) {
      throw std::runtime_error("it is not linked for a vault. Use privbox_add_vault.");
    }
    if (offset + segment.p_filesz > PRIVBOX_VAULT_MAX_DATA) {
      throw std::runtime_error("its code and initialised data exceed 64 MiB");
    }
    memory.bytes.resize(std::max(memory.bytes.size(), page_up(offset + segment.p_filesz)));
    std::ranges::copy(file.contents(segment), memory.bytes.begin() + offset);
    if ((segment.p_flags & PF_W) != 0) {
      memory.writable_start = std::min(memory.writable_start, page_down(segment.p_vaddr));
    }
    memory.end = std::max(memory.end, page_up(segment.p_vaddr + segment.p_memsz));
  }
  return memory;
}

// Up to the highest number, and one more that announces a new thread. Each entry of the section is
// a number and a function.
std::uint32_t count_calls(const ElfFile& file) {
  const Section* section = file.find_section("privcalls");
  if (section == nullptr) throw std::runtime_error("it has no privcall. Write PRIVCALL_DEFINE.");
  std::map<std::uint64_t, Address> calls;
  for (std::size_t at = 0; at < section->contents.size(); at += 16) {
    const auto number = read_as<std::uint64_t>(section->contents, at);
    if (number >= PRIVCALL_LIMIT) throw std::runtime_error("a privcall's number exceeds 1023");
    if (!calls.emplace(number, read_as<Address>(section->contents, at + 8)).second) {
      throw std::runtime_error("two privcalls have the number " + std::to_string(number));
    }
  }
  return calls.rbegin()->first + 2;
}

// The kernel will do the same. Here a refusal stops the build, and names the function.
void verify(const Code& image, const ElfFile& file, const Translation& translation) {
  Code starts(PRIVBOX_VAULT_MAP_BYTES(translation.code.size()));
  const privbox_verdict verdict =
      privbox_vault_verify(reinterpret_cast<const privbox_vault_image*>(image.data()), image.size(),
                           starts.data(), nullptr);
  if (verdict.outcome == PRIVBOX_ACCEPTED) return;
  std::string reason = verdict.reason;
  if (verdict.outcome == PRIVBOX_REJECTED) {
    const auto after = translation.origins.upper_bound(PRIVBOX_VAULT_CODE + verdict.offset);
    reason += ", at " + file.describe(std::prev(after)->second);
  }
  throw std::runtime_error("the verifier rejects it: " + reason);
}

}  // namespace

Code build_image(const ElfFile& file, const Reachable& reachable, const Translation& translation,
                 std::uint64_t heap_size) {
  Memory memory = load(file);
  if (heap_size > PRIVBOX_VAULT_ROOMS || memory.end + page_up(heap_size) > PRIVBOX_VAULT_ROOMS) {
    throw std::runtime_error("its data and heap exceed 1,792 MiB. Lower HEAP_MIB.");
  }
  const vault_layout layout{translation.landing_pads, reachable.landing_pads.size(), memory.end,
                            memory.end + page_up(heap_size)};
  memory.write(file.symbol("privbox_vault_layout"), layout);
  for (const auto& [cell, target] : reachable.pointers) {
    memory.write(cell, std::uint64_t{translation.slots.at(target)});
  }
  for (const auto& [cell, entry] : reachable.offsets) {
    memory.write(cell, static_cast<std::int32_t>(translation.slots.at(entry.target) - entry.table));
  }

  privbox_vault_image header{};
  header.magic = PRIVBOX_VAULT_MAGIC;
  header.version = PRIVBOX_VAULT_IMAGE_VERSION;
  header.call_count = count_calls(file);
  header.slot_count = translation.entries.size();
  header.code_size = translation.code.size();
  header.constant_size = memory.writable_start - PRIVBOX_VAULT_DATA;
  header.data_size = memory.bytes.size() - header.constant_size;
  header.zero_size = layout.heap_end - PRIVBOX_VAULT_DATA - memory.bytes.size();

  Code image;
  append(image, header);
  image.insert(image.end(), translation.code.begin(), translation.code.end());
  image.insert(image.end(), memory.bytes.begin(), memory.bytes.end());
  const std::uint32_t start =
      translation.entries.at(translation.slots.at(file.symbol(kEntryRoutine)));
  for (std::uint32_t slot = 0; slot < header.slot_count; ++slot) {
    append(image, slot < header.call_count ? start : translation.entries[slot]);
  }
  verify(image, file, translation);
  return image;
}

}  // namespace privbox::vault
