// SPDX-License-Identifier: MIT
// A domain's code: mapped from a file, or written at run time. Memory that it asks to both write
// and run is only ever one of the two. A fault turns the page, and each turn to running is a scan.
#pragma once

#include "../core/code/install.hpp"
#include "confined/descriptors.hpp"

namespace privbox::monitor {

// In a page fault's error code.
inline constexpr u64 kWriteFault = 2;
inline constexpr u64 kFetchFault = 16;

inline i64 deny_shared_code(Confinement& confinement) {
  report_once(confinement,
              "making shared memory executable, since another mapping could change it unscanned. "
              "No flag allows it: use private memory, or turn off the JIT compiler.");
  return -EACCES;
}

inline void report_made_code(Confinement& confinement) {
  report_once(confinement,
              "code made at run time, whose bytes could change protection keys. "
              "No flag allows it: turn off the JIT compiler.");
}

inline void report_file_code(Confinement& confinement, int descriptor, u64 offset) {
  char path[kMaxPath];
  if (real_path(descriptor, path) < 0 || !is_first_time(confinement, path, 3)) return;
  char shown[kMaxPath / 2];
  quote(path, shown);
  say("denied running ", shown, ": its bytes at offset ", Hex{offset},
      " could change protection keys. ", kCodeRemedy, ".");
}

// For a held descriptor: whether it is one of the system's files that no confined process can
// write, by whatever name. The device rules out a file system that a user serves, and the time a
// file that root has handed down open for writing.
inline bool is_roots_alone(const Policy& policy, int descriptor, const struct stat& status) {
  char path[kMaxPath];
  return FileVersion::of(status).changed < policy.unprivileged_since && status.st_uid == 0 &&
         (status.st_mode & (S_IFMT | S_IWGRP | S_IWOTH)) == S_IFREG &&
         status.st_dev == policy.libc.version.file.device && real_path(descriptor, path) > 0 &&
         is_beneath(path, "/usr") && ElfFile(descriptor).is_elf();
}

// Needs the lock. The pages are the caller's, and readable. Returns 0, or -errno.
inline i64 map_code(Call& call, Range pages, int descriptor, u64 offset) {
  const Policy& policy = call.monitor.confinement.policy;
  Regions& regions = call.monitor.regions;
  const int key = call.domain().key;
  const Range code = find_code_pages(descriptor, offset, pages);
  offset += code.start - pages.start;
  struct stat status {};
  const bool is_known = anchor.confines && system_call(SYS_fstat, descriptor, &status) == 0;
  // The monitor itself runs from that glibc's file.
  const bool is_libc = is_known && FileVersion::of(status) == policy.libc.version;
  const Loaded loaded =
      is_libc || (is_known && is_roots_alone(policy, descriptor, status))
          ? adopt_code(regions, code, is_libc ? policy.libc.unknown_in(code, offset) : code, key,
                       descriptor, offset)
          : load_code(regions, code, key, descriptor, offset);
  if (loaded.refused_at != 0)
    report_file_code(call.monitor.confinement, descriptor, offset + loaded.refused_at - code.start);
  return loaded.error;
}

// Needs the lock.
inline bool open_for_writing(Regions& regions, Range pages, int key) {
  if (!tag(pages.start, pages.size(), kReadWrite, key)) return false;
  regions.record({pages.start, pages.end, key, Region::written});
  return true;
}

// Needs the lock. Writers are stopped first, so that the copy loses nothing.
inline bool close_for_running(Monitor& monitor, u64 page, const Region& region) {
  if (region.kind == Region::written && !tag(page, kPage, PROT_READ, region.key)) return false;
  NewCode code(monitor.regions, page, kPage, region.key);
  code.forbid_rewrites();
  const i64 error = code.read_in_place() != 0 ? -ENOMEM : code.install();
  if (error == -EACCES) report_made_code(monitor.confinement);
  if (region.kind != Region::written) return error == 0;
  if (error != 0) return open_for_writing(monitor.regions, {page, page + kPage}, region.key), false;
  monitor.regions.record({page, page + kPage, region.key, Region::running});
  return true;
}

inline bool has_instruction(u64 page, u64 ip) {
  if (page_of(ip) == page) return true;
  u8 bytes[ZYDIS_MAX_INSTRUCTION_LENGTH];
  Instruction instruction;
  return page - ip < sizeof bytes && read_memory(bytes, ip, sizeof bytes) &&
         instruction.decode({{ip, ip + sizeof bytes}, bytes}, ip) && instruction.span.end > page;
}

// After a fault that a page's protection has caused. Returns whether the instruction can run again.
// Another thread may have turned the page already.
inline bool turn_page(Monitor& monitor, const Frame& frame, u64 address, u64 fault) {
  const u64 page = page_of(address);
  const Locked locked(monitor.lock);
  Regions& regions = monitor.regions;
  if (!regions.covers(page, page + kPage) || !regions.have_room()) return false;
  const Region region = *regions.from(page);
  const bool turns = region.kind == Region::written || region.kind == Region::running;
  if (!frame.domain->rules(region.key)) return false;
  if ((fault & kFetchFault) != 0) {
    // In a file's mapping, this is a page that its sections call data.
    return region.kind == Region::running ||
           ((turns || region.kind == Region::code) && close_for_running(monitor, page, region));
  }
  if (!turns || (fault & kWriteFault) == 0) return false;
  if (!has_instruction(page, frame.context.regs[REG_RIP]))
    return open_for_writing(regions, {page, page + kPage}, region.key);
  report_once(monitor.confinement,
              "code that writes to its own page, which cannot be writable and executable at once. "
              "No flag allows it.");
  return false;
}

}  // namespace privbox::monitor
