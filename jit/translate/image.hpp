// SPDX-License-Identifier: MIT
// The translator's product: an image in the kernel's format, and the marks that go with it.
#pragma once

#include <span>

#include "../common/vector.hpp"
#include "../common/verifier.hpp"
#include "emitter.hpp"

namespace privbox::jit {

class Image {
 public:
  Image(u32 start, u64 code_capacity, u32 flags = 0)
      : capacity_(std::min<u64>(round_up(code_capacity, kPage), PRIVBOX_IMAGE_MAX_CODE)),
        storage_(static_cast<u8*>(PagePool::take(allocation()))) {
    header() = {PRIVBOX_IMAGE_MAGIC, PRIVBOX_IMAGE_VERSION, start, 0, 0, flags};
  }
  Image(Image&& other) noexcept
      : marks(std::move(other.marks)),
        capacity_(other.capacity_),
        storage_(std::exchange(other.storage_, nullptr)) {}
  Image& operator=(Image&&) = delete;
  ~Image() {
    if (storage_ != nullptr) PagePool::give(storage_, allocation());
  }

  privbox_image& header() const { return *reinterpret_cast<privbox_image*>(storage_); }
  std::span<u8> code_buffer() const { return {storage_ + sizeof(privbox_image), capacity_}; }
  std::span<const u8> code() const { return code_buffer().first(header().code_size); }
  std::span<privbox_slot> slots() const {
    return {reinterpret_cast<privbox_slot*>(code_buffer().data() + header().code_size),
            header().slot_count};
  }
  u64 size() const { return sizeof(privbox_image) + code().size() + slots().size_bytes(); }

  // Ends the code with traps up to a page boundary. False if it could not be written.
  bool seal(Emitter& out) {
    out.pad_to(round_up(out.offset() + 2, kPage));
    header().code_size = out.offset() - header().start;
    marks = out.take_marks();
    return out.finish();
  }

  // Only after the code is complete, and once for each index.
  void add_slot(privbox_slot slot) const {
    ++header().slot_count;
    slots().back() = slot;
  }

  Vector<Mark> marks;

 private:
  u64 allocation() const {
    return sizeof(privbox_image) + capacity_ + PRIVBOX_SLOTS * sizeof(privbox_slot);
  }

  u64 capacity_;
  u8* storage_;
};

}  // namespace privbox::jit
