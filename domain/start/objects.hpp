// SPDX-License-Identifier: MIT
// All of the host's objects, under the loader's lock.
#pragma once

#include <link.h>

#include <span>

#include "../core/layout.hpp"

namespace privbox::monitor {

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

}  // namespace privbox::monitor
