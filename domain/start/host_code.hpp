// SPDX-License-Identifier: MIT
// Gets the instructions that change keys out of the code that the process already has, and hooks
// its own system calls.
#pragma once

#include "mappings.hpp"
#include "own_calls.hpp"

namespace privbox::monitor {

// Needs the lock. Code without such bytes is left in its file.
inline i64 clean_code(Regions& regions, u64 start, u64 end, const char* name, Error& error) {
  const u8* code = pointer_to<u8>(start);
  const u64 size = end - start;
  for (u64 at = find_unsafe(code, size); at < size; at = find_unsafe(code, size, at + 1)) {
    if (is_in_gate_code(start + at)) continue;
    const u64 first = page_of(at - std::min<u64>(at, 1024));
    const u64 last = std::min(size, round_up(at + 1024, kPage));
    if (load_code(regions, start + first, last - first, 0, kInPlace, 0) == 0) continue;
    return fail(
        error, Cause::unsupported, "code at ", Hex{start + at},
        " could change protection keys, and may be data or cannot be rewritten. Do not load ",
        name);
  }
  return 0;
}

// Needs the lock. Neighbours are scanned as one, for what lies across their seam.
inline i64 clean_all_code(Regions& regions, MappedFiles& mapped_files, Error& error) {
  u64 last_end = 0;
  return for_each_mapping(error, [&](const Mapping& mapping) -> i64 {
    if (mapping.file.inode != 0 && !mapped_files.add(mapping.file)) {
      return fail(error, Cause::out_of_memory, "the process has more than 4096 files mapped");
    }
    // Under an overlay, the list shows another device than stat does.
    struct stat status {};
    if (mapping.modes[2] == 'x' && mapping.name.starts_with('/') &&
        system_call(SYS_stat, mapping.name.data(), &status) == 0) {
      mapped_files.add({status.st_dev, status.st_ino});
    }
    if (mapping.modes[2] != 'x' || mapping.start >= kUserEnd) return 0;
    if (check_mapping(mapping, error) != 0) return -1;
    if (regions.covers(mapping.start, mapping.end)) return 0;  // our stubs
    if (mapping.modes[0] != 'r') {
      system_call(SYS_mprotect, mapping.start, mapping.end - mapping.start, PROT_READ | PROT_EXEC);
    }
    if (const u64 open = hook_own_calls(regions, {mapping.start, mapping.end})) {
      return fail(error, Cause::unsupported, "code at ", Hex{open}, kOwnCallRemedy,
                  ", or do not load ", mapping.name.data());
    }
    const u64 start = mapping.start - (mapping.start == last_end ? kPage : 0);
    last_end = mapping.end;
    return clean_code(regions, start, mapping.end, mapping.name.data(), error);
  });
}

// Needs the lock. The launcher has no code but that of its objects.
inline i64 clean_objects(Regions& regions, Error& error) {
  i64 result = 0;
  for_each_object([&](const HostObject& object) {
    object.for_each(PT_LOAD, [&](const Elf64_Phdr& header, u64 start, u64 end) {
      if (result != 0 || (header.p_flags & PF_X) == 0) return;
      result = clean_code(regions, page_of(start), round_up(end, kPage), object.name, error);
    });
  });
  return result;
}

}  // namespace privbox::monitor
