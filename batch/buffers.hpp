// SPDX-License-Identifier: MIT
// A loop's buffers. Their number is fixed, and only those that it has needed are ever touched.
#pragma once

#include <utility>

#include "socket.hpp"

namespace privbox::batch::core {

// Its size is no power of two, so that the first bytes of many fall in different cache sets.
struct alignas(64) Buffer {
  static constexpr u32 kCapacity = 8192;

  u32 size() const { return end - start; }

  Socket* socket;
  int fd;
  u32 start;
  u32 end;
  bool is_all;  // whether it was read in this turn, and left the kernel with nothing
  std::array<char, kCapacity> bytes;
};

// Keeps the order in which they came.
class BufferList {
 public:
  Buffer** begin() { return items_.data(); }
  Buffer** end() { return items_.data() + size_; }
  u32 size() const { return size_; }
  bool empty() const { return size_ == 0; }
  Buffer* last() const { return items_[size_ - 1]; }
  void push(Buffer* buffer) { items_[size_++] = buffer; }
  Buffer* pop() { return items_[--size_]; }
  void clear() { size_ = 0; }
  void erase(Buffer* buffer) { size_ = std::remove(begin(), end(), buffer) - begin(); }

 private:
  u32 size_ = 0;
  std::array<Buffer*, kLargestGroup> items_;
};

class Buffers {
 public:
  u32 available() const { return free_.size() + all_.size() - touched_; }

  // The one that was given back last, which is still in the cache.
  Buffer* take(int fd, Socket& socket) {
    Buffer* buffer = free_.empty() ? &all_[touched_++] : free_.pop();
    buffer->socket = &socket;
    buffer->fd = fd;
    buffer->start = buffer->end = 0;
    return buffer;
  }

  // `place` is the socket's `unsent` or `unread`.
  void give_back(Buffer*& place) {
    Buffer* buffer = std::exchange(place, nullptr);
    free_.push(buffer);
    buffer->socket->release_if_empty();
  }

 private:
  u32 touched_ = 0;
  BufferList free_;
  std::array<Buffer, kLargestGroup> all_;
};

}  // namespace privbox::batch::core
