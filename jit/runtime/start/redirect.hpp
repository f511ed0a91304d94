// SPDX-License-Identifier: MIT
// A lookup can pass over the program's symbols: RTLD_DEEPBIND, RTLD_NEXT, dlsym on glibc's handle.
// All of these end in glibc's own symbol table, so the runtime puts its functions there.
#pragma once

#include <atomic>

#include "../../../base/box_and_domains.hpp"
#include "../../../base/symbols.hpp"
#include "../../common/types.hpp"

namespace privbox::jit {

// The table is writable while this lives. Where it cannot be, it stays as it is.
class Redirection {
 public:
  Redirection() : glibc_(Object::at(address_of(dlsym(RTLD_NEXT, kOnlyInGlibc)))) {
    if (glibc_.map == nullptr) return;
    const u64 symbol = address_of(Symbols(*glibc_.map).find(kOnlyInGlibc));
    const Range segment = glibc_.segment(symbol, PT_LOAD, PF_R | PF_W | PF_X, PF_R);
    const u64 start = segment.start & ~(kPage - 1);
    if (!segment.empty() &&
        protect_pages(start, segment.end - start, PROT_READ | PROT_WRITE) == 0) {
      writable_ = {start, segment.end};
    }
  }
  Redirection(const Redirection&) = delete;
  ~Redirection() {
    if (writable_.empty()) return;
    protect_pages(writable_.start, writable_.end - writable_.start, PROT_READ);
  }

  // `own` gets glibc's function.
  void redirect(const char* name, u64 stand_in, std::atomic<void*>& own) const {
    if (writable_.empty()) return;
    auto* symbol = const_cast<Elf64_Sym*>(Symbols(*glibc_.map).find(name));
    if (symbol == nullptr || ELF64_ST_TYPE(symbol->st_info) != STT_FUNC) return;
    own = pointer_to<void>(glibc_.map->l_addr + symbol->st_value);
    has_other_box = has_other_box || object_at(address_of(own.load())) != glibc_.map;
    __atomic_store_n(&symbol->st_value, stand_in - glibc_.map->l_addr, __ATOMIC_RELEASE);
  }

 private:
  static constexpr const char* kOnlyInGlibc = "gnu_get_libc_version";

  Object glibc_;
  Range writable_;
};

}  // namespace privbox::jit
