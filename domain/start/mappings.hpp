// SPDX-License-Identifier: MIT
// The process's mappings, as /proc lists them.
#pragma once

#include <string_view>

#include "../core/descriptors.hpp"
#include "../core/mapped_files.hpp"

namespace privbox::monitor {

struct Mapping {
  u64 start = 0;
  u64 end = 0;
  std::string_view modes;
  u64 offset = 0;
  FileId file{};
  std::string_view name;  // ends with a NUL
};

inline Mapping parse_mapping(std::string_view line) {
  const auto number = [&line](u64 radix) { return take_number(line, radix); };
  Mapping mapping;
  mapping.start = number(16);
  mapping.end = number(16);
  mapping.modes = line.substr(0, 4);
  line.remove_prefix(5);
  mapping.offset = number(16);
  const u64 driver = number(16);
  const u64 unit = number(16);
  mapping.file.device = (unit & 0xff) | driver << 8 | (unit >> 8) << 20;
  mapping.file.inode = number(10);
  mapping.name = line.substr(std::min(line.find_first_not_of(' '), line.size()));
  return mapping;
}

// Stops at the first visit that fails.
template <class Visit>
i64 for_each_mapping(Error& error, Visit visit) {
  const Descriptor maps(system_call(SYS_open, "/proc/self/maps", O_RDONLY | O_CLOEXEC));
  if (maps.get() < 0 && maps.get() != -ENOENT) {
    return fail(error, Cause::unsupported,
                "cannot open /proc/self/maps: ", strerrordesc_np(-maps.get()));
  }
  char text[2 * kMaxPath];
  for (u64 size = 0;;) {
    const i64 count = system_call(SYS_read, maps.get(), text + size, sizeof text - size);
    if (count < 0) return fail(error, Cause::unsupported, "domains need /proc. Mount it");
    if (count == 0) return 0;
    char* line = text;
    char* const end = text + size + count;
    for (char* stop; (stop = std::find(line, end, '\n')) != end; line = stop + 1) {
      *stop = '\0';
      if (visit(parse_mapping({line, stop})) != 0) return -1;
    }
    size = end - line;
    std::memmove(text, line, size);
  }
}

inline i64 check_mapping(const Mapping& mapping, Error& error) {
  if (mapping.modes[2] != 'x' || (mapping.modes[1] != 'w' && mapping.modes[3] != 's')) return 0;
  return fail(error, Cause::unsupported, "the memory at ", Hex{mapping.start},
              " is executable and also writable or shared, which domains do not allow. Link with "
              "-z noexecstack, and turn off any JIT compiler: ",
              mapping.name.data());
}

// The size of the pages below the vDSO, from which it reads the time.
inline i64 measure_clock_pages(Error& error) {
  u64 size = 0;
  const i64 result = for_each_mapping(error, [&](const Mapping& mapping) {
    if (mapping.name.starts_with("[vvar")) size += mapping.end - mapping.start;
    return 0;
  });
  return result != 0 ? result : static_cast<i64>(size);
}

}  // namespace privbox::monitor
