// SPDX-License-Identifier: MIT
// Gets the instructions that change keys out of the code that the process already has, and hooks
// its own system calls.
#pragma once

#include "../core/confinement.hpp"
#include "mappings.hpp"
#include "own_calls.hpp"
#include "twin.hpp"

namespace privbox::monitor {

// Needs the lock. Code without such bytes is left in its file.
inline i64 clean_code(Regions& regions, Range code, const char* name, Error& error) {
  const Loaded cleaned = clean_in_place(regions, code, 0, [](NewCode&) {});
  if (cleaned.error == 0) return 0;
  if (cleaned.refused_at == 0) return fail(error, Cause::out_of_memory, "there is no memory left");
  return fail(error, Cause::unsupported, name, " has bytes that could change protection keys, at ",
              Hex{cleaned.refused_at}, ". ", kCodeRemedy);
}

// Needs the lock. The data in an object's executable segment stops being executable, and is
// recorded so for publish_constants. Returns what is left.
inline Range withdraw_data(Regions& regions, const Mapping& mapping) {
  const Range all{mapping.start, mapping.end};
  if ((HostSegment(all.start + all.size() / 2).flags & PF_X) == 0 || !mapping.name.starts_with('/'))
    return all;
  const Descriptor file(system_call(SYS_open, mapping.name.data(), O_RDONLY | O_CLOEXEC));
  const Range code = find_code_pages(file.get(), mapping.offset, all);
  for (const Range data : {Range{all.start, code.start}, Range{code.end, all.end}}) {
    if (data.empty()) continue;
    if (!regions.have_room() || protect_pages(data.start, data.size(), PROT_READ) != 0) return all;
    regions.record({data.start, data.end, 0, Region::plain});
  }
  return code;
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
    if (is_twin(mapping)) return 0;                            // secure_twin has seen to it
    if (mapping.modes[0] != 'r') {
      system_call(SYS_mprotect, mapping.start, mapping.end - mapping.start, PROT_READ | PROT_EXEC);
    }
    Range code = withdraw_data(regions, mapping);
    if (const u64 open = hook_own_calls(regions, code)) {
      return fail(error, Cause::unsupported, "code at ", Hex{open}, kOwnCallRemedy,
                  ", or do not load ", mapping.name.data());
    }
    if (code.start == std::exchange(last_end, code.end)) code.start -= kPage;
    return clean_code(regions, code, mapping.name.data(), error);
  });
}

// Needs the lock. The launcher has no code but that of its objects.
inline i64 clean_objects(Regions& regions, const ScannedFile& libc, Error& error) {
  i64 result = 0;
  for_each_object([&](const HostObject& object) {
    object.for_each(PT_LOAD, [&](const Elf64_Phdr& header, u64 start, u64 end) {
      if (result != 0 || (header.p_flags & PF_X) == 0) return;
      Range code{page_of(start), round_up(end, kPage)};
      if (object.is_libc()) code = libc.unknown_in(code, page_of(header.p_offset));
      result = clean_code(regions, code, object.name, error);
    });
  });
  return result;
}

}  // namespace privbox::monitor
