// SPDX-License-Identifier: MIT
// What `privbox confine` allows, and how it reports what it does not.
#pragma once

#include <sys/select.h>

#include "../paths.hpp"

namespace privbox::monitor {

inline int& log_descriptor(Confinement& confinement, Thread& thread) {
  return thread.vfork_actions != nullptr ? thread.vfork_log : confinement.log_descriptor;
}

// Duplicates the log's descriptor to where few programs look: beyond select()'s reach, or else as
// high as the limit allows. Returns the number, or -errno.
inline i64 duplicate_log(int descriptor) {
  i64 copy = -EMFILE;
  for (int lowest = FD_SETSIZE; copy < 0 && lowest > 2; --lowest) {
    copy = system_call(SYS_fcntl, descriptor, F_DUPFD, lowest);
  }
  return copy < 0 ? -EMFILE : copy;
}

inline bool is_allowed(Confinement& confinement, const char* path, bool writes) {
  return std::ranges::any_of(confinement.policy.roots, [&](const char* root) {
    return (root[0] == 'w' || !writes) && is_beneath(path, root + 1);
  });
}

inline bool is_first_time(Confinement& confinement, std::string_view what, u64 hash = 0) {
  if (confinement.policy.logged == nullptr) return false;
  for (const char letter : what) hash = (hash ^ static_cast<u8>(letter)) * 0x100000001b3 + 1;
  for (u64 probe = 0; probe < Policy::kLogSlots; ++probe) {
    u64 seen = 0;
    std::atomic<u64>& slot = confinement.policy.logged[(hash + probe) % Policy::kLogSlots];
    if (slot.compare_exchange_strong(seen, hash)) return true;
    if (seen == hash) return false;
  }
  return false;
}

inline void report_once(Confinement& confinement, const char* denied) {
  if (is_first_time(confinement, denied)) say("denied ", denied);
}

inline void report_call(Confinement& confinement, const char* name, i64 number) {
  if (!is_first_time(confinement, "call", number)) return;
  if (name != nullptr) return say("denied the system call ", name, ". No flag allows it.");
  say("denied the unknown system call ", number, ". No flag allows it.");
}

// As one word for a shell, and harmless on a terminal.
inline void quote(std::string_view text, char (&word)[kMaxPath / 2]) {
  const auto is_plain = [](char letter) {
    return (letter >= '+' && letter <= ':') || letter == '_' ||
           ((letter | 0x20) >= 'a' && (letter | 0x20) <= 'z');
  };
  const bool plain = std::ranges::all_of(text, is_plain);
  Writer writer(word);
  if (!plain) writer << "$'";
  for (const char letter : text) {
    const auto byte = static_cast<u8>(letter);
    if (byte >= ' ' && byte < 0x7f && letter != '\'' && letter != '\\') {
      writer << letter;
    } else {
      writer << "\\x"
             << "0123456789abcdef"[byte / 16] << "0123456789abcdef"[byte % 16];
    }
  }
  if (!plain) writer << '\'';
}

// `allowing` is the path that a flag would have to name.
inline void report_path(Confinement& confinement, const char* path, bool writes,
                        std::string_view allowing) {
  const bool hopeless = is_beneath(path, "/proc") || allowing == "/";
  // Each process has a number of its own there.
  const char* name = is_beneath(path, "/proc") ? std::strrchr(path, '/') : path;
  if (!is_first_time(confinement, name, writes ? 1 : 2)) return;
  char shown[kMaxPath / 2];
  char flag[kMaxPath / 2];
  quote(path, shown);
  quote(allowing, flag);
  const char* action = writes ? "denied writing " : "denied reading ";
  if (hopeless) return say(action, shown, ". No flag allows it.");
  say(action, shown, ". To allow it: ", writes ? "--dir " : "--read ", flag);
}

}  // namespace privbox::monitor
