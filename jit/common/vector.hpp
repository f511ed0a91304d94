// SPDX-License-Identifier: MIT
// A vector over the page pool. Each file that includes <privbox.hpp> compiles the runtime, and
// std::vector's three dozen instances took a third of that time.
#pragma once

#include <utility>

#include "page_pool.hpp"

namespace privbox::jit {

// What does not depend on the items' type.
class Bytes {
 public:
  Bytes() = default;
  Bytes(Bytes&& other) noexcept { swap(other); }
  ~Bytes() {
    if (start_ != nullptr) PagePool::give(start_, room_);
  }

  void swap(Bytes& other) noexcept {
    std::swap(start_, other.start_);
    std::swap(used_, other.used_);
    std::swap(room_, other.room_);
  }

  char* start() const { return start_; }
  u64 used() const { return used_; }

  [[gnu::noinline]] void reserve(u64 room) {
    if (room <= room_) return;
    Bytes larger;
    larger.room_ = std::bit_ceil(std::max(room, kPage));
    larger.start_ = static_cast<char*>(PagePool::take(larger.room_));
    larger.used_ = used_;
    if (used_ != 0) std::memcpy(larger.start_, start_, used_);
    swap(larger);
  }

  void* extend(u64 size) {
    if (used_ + size > room_) reserve(used_ + size);
    used_ += size;
    return start_ + used_ - size;
  }

  // Makes `added` bytes of room at `offset`, in place of `removed` bytes.
  [[gnu::noinline]] void* splice(u64 offset, u64 removed, u64 added) {
    const u64 rest = used_ - offset - removed;
    reserve(offset + added + rest);
    if (rest != 0) std::memmove(start_ + offset + added, start_ + offset + removed, rest);
    used_ = offset + added + rest;
    return start_ + offset;
  }

  void shrink_to(u64 size) { used_ = size; }

 private:
  char* start_ = nullptr;
  u64 used_ = 0;
  u64 room_ = 0;
};

// Growing moves the items as bytes, so none may point into itself.
template <class T>
class Vector {
 public:
  Vector() = default;
  explicit Vector(std::size_t count) { resize(count); }
  Vector(const Vector& other) { insert(end(), other.begin(), other.end()); }
  Vector(Vector&&) noexcept = default;
  Vector& operator=(Vector other) noexcept {
    swap(other);
    return *this;
  }
  ~Vector() { clear(); }

  void swap(Vector& other) noexcept { bytes_.swap(other.bytes_); }

  std::size_t size() const { return bytes_.used() / kItem; }
  bool empty() const { return bytes_.used() == 0; }

  T* data() { return reinterpret_cast<T*>(bytes_.start()); }
  T* begin() { return data(); }
  T* end() { return reinterpret_cast<T*>(bytes_.start() + bytes_.used()); }
  T& operator[](std::size_t index) { return data()[index]; }
  T& back() { return end()[-1]; }

  const T* data() const { return reinterpret_cast<const T*>(bytes_.start()); }
  const T* begin() const { return data(); }
  const T* end() const { return reinterpret_cast<const T*>(bytes_.start() + bytes_.used()); }
  const T& operator[](std::size_t index) const { return data()[index]; }
  const T& back() const { return end()[-1]; }

  void reserve(std::size_t count) { bytes_.reserve(count * kItem); }

  // By value, since the item may be one of ours.
  T& push_back(T item = {}) { return *new (bytes_.extend(kItem)) T(std::move(item)); }
  void pop_back() { shrink_to(size() - 1); }
  void clear() { shrink_to(0); }

  void resize(std::size_t count) {
    if (count <= size()) return shrink_to(count);
    const std::size_t added = count - size();
    auto* first = static_cast<T*>(bytes_.extend(added * kItem));
    for (T* item = first; item != first + added; ++item) new (item) T();
  }

  // The items come from elsewhere.
  void insert(const T* place, const T* first, const T* last) {
    auto* item =
        static_cast<T*>(bytes_.splice((place - data()) * kItem, 0, (last - first) * kItem));
    while (first != last) new (item++) T(*first++);
  }

  void remove_at(std::size_t index) {
    data()[index].~T();
    bytes_.splice(index * kItem, kItem, 0);
  }

 private:
  static constexpr u64 kItem = sizeof(T);  // NOLINT(bugprone-sizeof-expression): may be a pointer

  void shrink_to(std::size_t count) {
    if constexpr (!std::is_trivially_destructible_v<T>) {
      for (T* item = data() + count; item != end(); ++item) item->~T();
    }
    bytes_.shrink_to(count * kItem);
  }

  Bytes bytes_;
};

// Only the pages that get used cost anything, while each regrowth is a copy.
template <class T>
Vector<T> vector_with_room(std::size_t count) {
  Vector<T> items;
  items.reserve(count);
  return items;
}

}  // namespace privbox::jit
