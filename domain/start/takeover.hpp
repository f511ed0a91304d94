// SPDX-License-Identifier: MIT
// Makes a running process fit for domains: cleans the code that it has, hooks glibc, and lets
// domains read what is constant.
#pragma once

#include <link.h>
#include <sys/auxv.h>

#include <cctype>
#include <charconv>
#include <clocale>
#include <span>
#include <string_view>

#include "../../base/box_or_domains.hpp"
#include "hooks.hpp"

namespace privbox::monitor {

struct Mapping {
  u64 start = 0;
  u64 end = 0;
  std::string_view modes;
  FileId file{};
  std::string_view name;  // ends with a NUL
};

inline Mapping parse_mapping(std::string_view line) {
  const auto number = [&line](int base) {
    u64 value = 0;
    const char* end = std::from_chars(line.begin(), line.end(), value, base).ptr;
    line.remove_prefix(std::min<u64>(end - line.begin() + 1, line.size()));
    return value;
  };
  Mapping mapping;
  mapping.start = number(16);
  mapping.end = number(16);
  mapping.modes = line.substr(0, 4);
  line.remove_prefix(5);
  number(16);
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

// Needs the lock. Code without such bytes is left in its file.
inline i64 clean_code(u64 start, u64 end, const char* name, Error& error) {
  const u8* code = pointer_to<u8>(start);
  const u64 size = end - start;
  for (u64 at = find_unsafe(code, size); at < size; at = find_unsafe(code, size, at + 1)) {
    if (is_between(start + at, label::start, label::end)) continue;
    if (!PRIVBOX_DOMAIN_PROTECTS(scan)) return 0;
    const u64 first = page_of(at - std::min<u64>(at, 1024));
    const u64 last = std::min(size, round_up(at + 1024, kPage));
    if (load_code(start + first, last - first, 0, kInPlace, 0) == 0) continue;
    return fail(
        error, Cause::unsupported, "code at ", Hex{start + at},
        " could change protection keys, and may be data or cannot be rewritten. Do not load ",
        name);
  }
  return 0;
}

// Needs the lock. Neighbours are scanned as one, for what lies across their seam.
inline i64 clean_all_code(Error& error) {
  u64 last_end = 0;
  return for_each_mapping(error, [&](const Mapping& mapping) -> i64 {
    if (mapping.file.inode != 0 && !note_mapped_file(mapping.file)) {
      return fail(error, Cause::out_of_memory, "the process has more than 4096 files mapped");
    }
    // Under an overlay, the list shows another device than stat does.
    struct stat status {};
    if (mapping.modes[2] == 'x' && mapping.name.starts_with('/') &&
        system_call(SYS_stat, mapping.name.data(), &status) == 0) {
      note_mapped_file({status.st_dev, status.st_ino});
    }
    if (mapping.modes[2] != 'x' || mapping.start >= kUserEnd) return 0;
    if (check_mapping(mapping, error) != 0) return -1;
    const auto is_stubs = [&](const Region& region) {
      return region.start <= mapping.start && mapping.end <= region.end;
    };
    if (std::any_of(the().regions, regions::end(), is_stubs)) return 0;
    if (mapping.modes[0] != 'r') {
      system_call(SYS_mprotect, mapping.start, mapping.end - mapping.start, PROT_READ | PROT_EXEC);
    }
    const u64 start = mapping.start - (mapping.start == last_end ? kPage : 0);
    last_end = mapping.end;
    return clean_code(start, mapping.end, mapping.name.data(), error);
  });
}

// A loaded object.
struct HostObject {
  u64 base;
  std::span<const Elf64_Phdr> headers;
  const char* name;
  u64 tls;  // this thread's block, or 0

  template <class Visit>
  void for_each(u32 type, Visit visit) const {
    for (const Elf64_Phdr& header : headers) {
      if (header.p_type != type) continue;
      visit(header, base + header.p_vaddr, base + header.p_vaddr + header.p_memsz);
    }
  }

  bool contains(u64 address) const {
    bool found = false;
    for_each(PT_LOAD, [&](const auto&, u64 start, u64 end) {
      found = found || (address >= start && address < end);
    });
    return found;
  }

  bool is_libc() const { return contains(anchor.restorer); }
  bool is_loader() const { return contains(_r_debug.r_brk); }
};

template <class Visit>
void for_each_object(Visit visit) {
  const auto each = [](dl_phdr_info* info, size_t, void* data) {
    (*static_cast<Visit*>(data))(HostObject{info->dlpi_addr,
                                            {info->dlpi_phdr, info->dlpi_phnum},
                                            info->dlpi_name,
                                            address_of(info->dlpi_tls_data)});
    return 0;
  };
  dl_iterate_phdr(each, &visit);
}

// Needs the lock.
inline i64 hook_glibc(Error& error) {
  u32 in_libc = 0;
  u32 in_loader = 0;
  for_each_object([&](const HostObject& object) {
    if (!object.is_libc() && !object.is_loader()) return;
    object.for_each(PT_LOAD, [&](const Elf64_Phdr& header, u64 start, u64 end) {
      if ((header.p_flags & PF_X) == 0) return;
      (object.is_libc() ? in_libc : in_loader) |= hook_calls(start, end);
    });
  });
  const auto has_first = [](u32 found, u32 count) { return (~found & ((1U << count) - 1)) == 0; };
  if (has_first(in_libc, kNeededInLibc) && has_first(in_loader, 2) && hook_any_call() &&
      hook_close()) {
    return 0;
  }
  return fail(error, Cause::unsupported,
              "this C library maps memory, sets handlers or closes files in a way that the "
              "monitor does not know. Domains need a dynamically linked glibc");
}

// Needs the lock. Points each `xor register, [rip + from]` in the code at a copy of that word.
inline bool move_operand(Span code, u64 from, u64 to) {
  constexpr u64 kSize = 7;
  for (u64 at = code.start; at + kSize <= code.end; ++at) {
    const u8* bytes = pointer_to<u8>(at);
    if (bytes[1] != 0x33 || (bytes[0] & 0xf8) != 0x48 || (bytes[2] & 0xc7) != 0x05 ||
        at + kSize + peek<i32>(at + 3) != from) {
      continue;
    }
    const auto edit = [&](u8* copy, Stubs&) { return store32(copy + 3, to - (at + kSize)), true; };
    if (!patch(at, kSize, 0, edit)) return false;
  }
  return true;
}

// Needs the lock. The loader keeps glibc's pointer guard among the constants that become public.
inline i64 hide_pointer_guard(Error& error) {
  constexpr u64 kGuardInControlBlock = 0x30;
  const u64 guard = peek<u64>(address_of(__builtin_thread_pointer()) + kGuardInControlBlock);
  const Span code = HostSegment(_r_debug.r_brk).span;
  bool hidden = true;
  for_each_object([&](const HostObject& object) {
    if (!object.is_loader()) return;
    object.for_each(PT_GNU_RELRO, [&](const auto&, u64 start, u64 end) {
      for (u64 at = round_up(start, 8); hidden && at < page_of(end); at += 8) {
        if (peek<u64>(at) != guard) continue;
        const u64 copy = map_near(at);
        if (copy != 0) *pointer_to<u64>(copy) = guard;
        hidden =
            copy != 0 && move_operand(code, at, copy) && tag(page_of(at), kPage, kReadWrite, 0);
        if (hidden) *pointer_to<u64>(at) = 0;
      }
    });
  });
  return hidden ? 0 : fail(error, Cause::out_of_memory, "there is no room for the pointer guard");
}

// Needs the lock. Code and constants become public. No domain can write any of it.
inline void publish_constants() {
  const auto publish = [](u64 start, u64 end, int protection) {
    if (start < end) tag(start, end - start, protection, the().public_key);
  };
  for_each_object([&](const HostObject& object) {
    object.for_each(PT_LOAD, [&](const Elf64_Phdr& header, u64 start, u64 end) {
      if ((header.p_flags & PF_W) != 0) return;
      publish(page_of(start), round_up(end, kPage),
              (header.p_flags & PF_X) != 0 ? PROT_READ | PROT_EXEC : PROT_READ);
    });
    object.for_each(PT_GNU_RELRO, [&](const auto&, u64 start, u64 end) {
      publish(page_of(start), page_of(end), PROT_READ);
    });
  });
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

// The host's locale is among its variables, and the C locale is a constant. `control` is where the
// thread variables of a domain end.
inline void give_c_locale(u64 control) {
  const u64 distance = control - address_of(__builtin_thread_pointer());
  const auto copy = [distance](const void* variable) {
    *pointer_to<u64>(address_of(variable) + distance) = peek<u64>(address_of(variable));
  };
  const locale_t plain = newlocale(LC_ALL_MASK, "C", nullptr);
  const locale_t before = uselocale(plain);
  copy(__ctype_b_loc());
  copy(__ctype_tolower_loc());
  copy(__ctype_toupper_loc());
  for_each_object([&](const HostObject& object) {
    if (!object.is_libc()) return;
    object.for_each(PT_TLS, [&](const Elf64_Phdr& header, u64, u64) {
      for (const u64& variable : std::span(pointer_to<u64>(object.tls), header.p_memsz / 8)) {
        if (variable == address_of(plain)) copy(&variable);
      }
    });
  });
  uselocale(before);
}

// A domain's threads start with the thread variables of a new thread of the program.
inline bool copy_thread_variables() {
  constexpr u64 kStaticReach = u64{16} << 20;
  const u64 control = address_of(__builtin_thread_pointer());
  u64 size = control - address_of(&runs_in_domain);
  for_each_object([&](const HostObject& object) {
    if (control - object.tls < kStaticReach) size = std::max(size, control - object.tls);
  });
  size = round_up(size, 64);
  const u64 image = map_keyed(size, the().public_key);
  if (image == 0) return false;
  for_each_object([&](const HostObject& object) {
    if (control - object.tls > size) return;
    object.for_each(PT_TLS, [&](const Elf64_Phdr& header, u64 start, u64) {
      std::memcpy(pointer_to<void>(image + size - (control - object.tls)), pointer_to<void>(start),
                  header.p_filesz);
    });
  });
  *pointer_to<bool>(image + size - (control - address_of(&runs_in_domain))) = true;
  give_c_locale(image + size);
  the().tls_image = image;
  the().tls_size = size;
  return true;
}

}  // namespace privbox::monitor
