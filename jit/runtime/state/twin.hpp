// SPDX-License-Identifier: MIT
// The ring 3 copy of the box, and the record of what it holds. Its top end, which the kernel's copy
// never reaches, has the thunks. No page is ever writable and executable at once.
#pragma once

#include "../../../base/box_and_domains.hpp"
#include "../../common/log.hpp"
#include "../../translate/image.hpp"

namespace privbox::jit {

class Twin {
 public:
  static constexpr u32 kThunks = PRIVBOX_SIZE - 0x2000000;

  Twin() : base_(OwnPages::map(PRIVBOX_SIZE, PROT_NONE)) {
    if (base_ == 0 || protect_pages(base_, PRIVBOX_PRIVATE, PROT_READ | PROT_WRITE) != 0) {
      run_out_of_memory();
    }
    std::ranges::fill(table(), base_ + PRIVBOX_LEAVE);
  }

  u64 base() const { return base_; }
  bool contains(u64 address) const { return address - base_ < PRIVBOX_SIZE; }
  u32 code_end() const { return code_end_; }
  const Log<Mark>& marks() const { return marks_; }
  const Log<Mark>& thunk_marks() const { return thunk_marks_; }

  // Safe in a signal handler.
  const Mark* mark_at(u64 address) const {
    if (!contains(address)) return nullptr;
    const u64 offset = address - base_;
    const std::span<const Mark> marks = (offset < kThunks ? marks_ : thunk_marks_).items();
    const auto after = std::ranges::upper_bound(marks, offset, {},
                                                [](const Mark& mark) { return u64{mark.offset}; });
    return after == marks.begin() || after[-1].pc_in == kPcUnknown ? nullptr : &after[-1];
  }

  // For the doors and the thunks too, which are not verified because only ring 3 runs them.
  Failure write_code(const Image& image) {
    const u32 start = image.header().start;
    const std::span<const u8> code = image.code();
    if (has_domains() && !admits_code.load()(code.data(), code.size(), base_ + start)) {
      return fail(EPERM,
                  "translated code could change protection keys, which domains do not allow");
    }
    i64 result = protect_pages(base_ + start, code.size(), PROT_READ | PROT_WRITE);
    if (result == 0) {
      std::ranges::copy(code, pointer_to<u8>(base_ + start));
      result = protect_pages(base_ + start, code.size(), PROT_READ | PROT_EXEC);
    }
    if (result != 0) {
      return fail(result, "this process may not make executable memory (", error_text(result), ")");
    }
    (start < kThunks ? marks_ : thunk_marks_).append(image.marks);
    return {};
  }

  // Mode `user` runs what the kernel would accept, and nothing else.
  Failure verify(const Image& image) {
    const privbox_host host{code_end_, this, &label_at, nullptr};
    const std::span<u8> labels = labels_.extend(PRIVBOX_LABEL_BYTES(image.header().code_size));
    const privbox_verdict verdict =
        privbox_verify(&image.header(), image.size(), &host, labels.data());
    if (verdict.outcome != PRIVBOX_ACCEPTED) {
      return fail(ENOEXEC, "the verifier rejected an image at +", Hex{verdict.offset}, ": ",
                  verdict.subject, " ", verdict.reason);
    }
    labels_.commit(labels.size());
    return {};
  }

  void publish(const Image& image) {
    headers_.append({&image.header(), 1});
    slots_.append(image.slots());
    code_end_ += image.header().code_size;
    if ((image.header().flags & PRIVBOX_IMAGE_RESET) != 0) {
      for (u32 index = 0; index < PRIVBOX_EMPTY_SLOT; ++index) set_slot({index, PRIVBOX_LEAVE});
    }
    for (const privbox_slot& slot : image.slots()) set_slot(slot);
  }

  // Visits the main line of each image: a native address, and the offsets of its translation.
  template <class Visit>
  void for_each_instruction(Visit visit) const {
    const Mark* first = nullptr;
    for (const Mark& mark : marks_.items()) {
      if (mark.boundary == 0) continue;
      if (first != nullptr && first->pc != 0) visit(first->pc, first->offset, mark.offset);
      first = &mark;
    }
  }

  // An image with no code, and every slot that is set.
  Image table_image() const {
    Image image(code_end_, 0);
    for (u32 index = 0; index < PRIVBOX_SLOTS; ++index) {
      const auto entry = static_cast<u32>(table()[index] - base_);
      if (entry != PRIVBOX_LEAVE) image.add_slot({index, entry});
    }
    return image;
  }

  // Visits each image from offset `first` on in load order, until one fails.
  template <class Visit>
  Failure for_each_image(Visit visit, u32 first = PRIVBOX_CODE) const {
    const privbox_slot* slot = slots_.items().data();
    for (const privbox_image& header : headers_.items()) {
      if (header.start < first) {
        slot += header.slot_count;
        continue;
      }
      const Image image(header.start, header.code_size, header.flags);
      image.header().code_size = header.code_size;
      std::copy_n(pointer_to<const u8>(base_ + header.start), header.code_size,
                  image.code_buffer().data());
      for (u32 count = 0; count < header.slot_count; ++count) image.add_slot(*slot++);
      if (Failure failure = visit(image)) return failure;
    }
    return {};
  }

 private:
  static privbox_label label_at(void* twin, u32 offset) {
    return privbox_label_at(static_cast<Twin*>(twin)->labels_.items().data(),
                            offset - PRIVBOX_CODE);
  }

  std::span<u64> table() const { return {pointer_to<u64>(base_ + PRIVBOX_TABLE), PRIVBOX_SLOTS}; }

  void set_slot(privbox_slot slot) {
    __atomic_store_n(&table()[slot.index], base_ + slot.entry, __ATOMIC_RELEASE);
  }

  u64 base_;
  u32 code_end_ = PRIVBOX_CODE;
  Log<Mark> marks_{PRIVBOX_SIZE / 16};
  Log<Mark> thunk_marks_{16 * (PRIVBOX_SIZE - kThunks) / kPage};
  Log<u8> labels_{PRIVBOX_LABEL_BYTES(PRIVBOX_SIZE)};
  Log<privbox_image> headers_{2 * PRIVBOX_SIZE / kPage};
  Log<privbox_slot> slots_{PRIVBOX_SIZE / 64};
};

}  // namespace privbox::jit
