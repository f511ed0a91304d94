// SPDX-License-Identifier: MIT
// Ordinary code that knows nothing of boxes. Each function does `count` operations, and throws
// if one goes wrong.
#pragma once

#include <array>
#include <cstddef>
#include <memory>
#include <string>

#include "../support/posix.hpp"
#include "../support/ring.hpp"

struct sqlite3;
struct sqlite3_stmt;

namespace bench {

inline constexpr int ring_batch = 32;
inline constexpr int known_loop_instructions = 1000;

// An operation is known_loop_instructions long, to check a clock that counts instructions.
void known_loop(int count);

// An operation hashes 64 KiB, and makes one system call.
void rare_calls(int count);

// Gives this thread a seccomp filter that looks at a call's number alone, as a systemd unit's does.
void forbid_reboot();

void null_calls(int count);
void null_requests(Ring& ring, int count);

// An operation writes `size` bytes to a Unix socket and reads them from its peer.
class SocketPair {
 public:
  explicit SocketPair(size_t size);
  [[nodiscard]] std::array<int, 2> descriptors() const { return {writer_.get(), reader_.get()}; }

  void transfer(int count);
  void transfer(Ring& ring, int count);

 private:
  File writer_;
  File reader_;
  std::string sent_;
  std::string received_;
};

// An operation updates one row of a database file and selects it, each in its own transaction.
class Database {
 public:
  Database();
  Database(const Database&) = delete;
  Database& operator=(const Database&) = delete;
  ~Database();

  void update_and_select(int count);

 private:
  using Statement = std::unique_ptr<sqlite3_stmt, int (*)(sqlite3_stmt*)>;
  Statement prepare(const char* sql);
  void require(bool succeeded) const;

  std::string directory_;
  std::unique_ptr<sqlite3, int (*)(sqlite3*)> connection_;
  Statement update_;
  Statement select_;
  long operations_ = 0;
};

}  // namespace bench
