// SPDX-License-Identifier: MIT
// A thunk runs one instruction natively, away from its own address, and takes the thread back in.
#pragma once

#include <optional>

#include "../../discover/decode.hpp"
#include "../../discover/mappings.hpp"
#include "doors.hpp"

namespace privbox::jit {

class ThunkWriter {
 public:
  ThunkWriter(u32 start, const Doors& doors)
      : doors_(doors), image_(start, kPage), out_(image_.code_buffer(), start) {}

  // Empty if the instruction can only run where it is, or if TLS is lost after it.
  std::optional<Image> step(u64 pc, u64 code_end) && {
    const Instruction instruction = decoder_.decode(pc, code_end);
    if (instruction.length == 0 || moves_tls()) return std::nullopt;
    const ZydisDecodedInstruction& details = decoder_.details();
    out_.mark(Mark::native(pc));
    if (!copy(instruction)) return std::nullopt;
    if (takes_key_check(instruction, code_end)) {
      out_.mark(Mark::native(instruction.next()));
      out_->embed(kXrstorCheck, sizeof kXrstorCheck);
    }
    if (details.mnemonic == ZYDIS_MNEMONIC_SYSCALL) after_system_call(instruction.next());
    come_back(instruction.next(), doors_.reenter);
    return finish();
  }

  // A child that shares memory goes on natively: it has no context, or its parent's. `*alive` is
  // zero in a child with memory of its own.
  std::optional<Image> clone(u64 pc, const void* alive) && {
    const u64 next = pc + 2;
    out_.mark(Mark::native(pc));
    out_->syscall();
    out_.mark(Mark::native(next));
    out_->mov(x86::rcx, x86::rax);
    const u32 child = out_.skip(Emitter::Skip::if_rcx_zero);
    after_system_call(next);
    come_back(next, doors_.reenter);

    out_.land(child);
    out_.mark(Mark::native(next));
    out_.load(rcx, address_of(alive));
    out_->mov(x86::rcx, memory(at(rcx)));
    const u32 forked = out_.skip(Emitter::Skip::if_rcx_zero);
    after_system_call(next);
    out_->jmp(x86::rcx);

    out_.land(forked);
    after_system_call(next);
    come_back(next, doors_.forked);
    return finish();
  }

 private:
  bool copy(const Instruction& instruction) {
    const ZydisDecodedInstruction& details = decoder_.details();
    if (instruction.kind == Kind::step && instruction.target != 0) {
      branch(instruction);
      return true;
    }
    const bool to_vault =
        instruction.kind == Kind::step && details.meta.branch_type == ZYDIS_BRANCH_TYPE_FAR;
    if ((details.meta.branch_type != ZYDIS_BRANCH_TYPE_NONE && !to_vault) ||
        details.meta.category == ZYDIS_CATEGORY_RET) {
      return false;
    }
    if ((details.attributes & ZYDIS_ATTRIB_IS_RELATIVE) != 0) return relative_to_rip(instruction);
    out_->embed(instruction.bytes(), instruction.length);
    return true;
  }

  // Beside domains, a twin can have no XRSTOR without the check. That changes nothing if the
  // program makes it next, or in the lazy binder: its mask passes, and its XOR has left the same
  // flags.
  static bool takes_key_check(const Instruction& instruction, u64 code_end) {
    constexpr u16 kClearEdx = 0xd231;
    const u64 start = instruction.next() - kStackXrstorSize;
    if (start - instruction.pc > 1 || !is_stack_xrstor(pointer_to<u8>(start))) return false;
    if (object_range(start).start == _r_debug.r_ldbase) return peek<u16>(start - 2) == kClearEdx;
    return code_end - instruction.next() >= 5 &&
           std::memcmp(pointer_to<u8>(instruction.next()), kXrstorCheck, 5) == 0;
  }

  bool moves_tls() const {
    const ZydisDecodedInstruction& details = decoder_.details();
    const ZydisDecodedOperand& first = decoder_.operand(0);
    return details.mnemonic == ZYDIS_MNEMONIC_WRFSBASE || details.mnemonic == ZYDIS_MNEMONIC_LFS ||
           (details.operand_count != 0 && first.type == ZYDIS_OPERAND_TYPE_REGISTER &&
            first.reg.value == ZYDIS_REGISTER_FS && first.actions != ZYDIS_OPERAND_ACTION_READ);
  }

  // loope, jecxz, xbegin: the offset is the instruction's last field.
  void branch(const Instruction& instruction) {
    const u32 width = instruction.length - instruction.layout.immediate_at;
    const u32 past_skip = 2;
    out_->embed(instruction.bytes(), instruction.layout.immediate_at);
    out_->embed(&past_skip, width);
    out_.mark(Mark::native(instruction.next()));
    const u32 not_taken = out_.skip(Emitter::Skip::always);
    come_back(instruction.target, doors_.reenter);
    out_.land(not_taken);
  }

  bool relative_to_rip(const Instruction& instruction) {
    const ZydisDecodedInstruction& details = decoder_.details();
    const bool reencodable = details.encoding != ZYDIS_INSTRUCTION_ENCODING_XOP &&
                             details.encoding != ZYDIS_INSTRUCTION_ENCODING_3DNOW;
    constexpr auto kSegments = ZYDIS_ATTRIB_HAS_SEGMENT_FS | ZYDIS_ATTRIB_HAS_SEGMENT_GS;
    if (!reencodable || details.address_width != 64 || (details.attributes & kSegments) != 0) {
      return false;
    }
    const auto free = static_cast<RegSet>(~(instruction.all_registers() | bit(rsp)));
    const Reg base = Reg(std::countr_zero(free));
    out_->mov(through_fs(home(base)), gp(base));
    out_.mark(Mark::native(instruction.pc).with_homes(bit(base)));
    out_.constant(base, instruction.absolute);
    out_.bytes(reencode(instruction, {}, at(base)));
    out_.mark(Mark::native(instruction.next()).with_homes(bit(base)));
    out_->mov(gp(base), through_fs(home(base)));
    return true;
  }

  void after_system_call(u64 next) {
    out_.mark(Mark::native(next));
    out_.constant(rcx, next);
  }

  void come_back(u64 pc, u32 door) {
    out_.mark(Mark::native(pc));
    out_->mov(through_fs(home(r11)), x86::r11);
    out_.mark(Mark::native(pc).with_homes(bit(r11)));
    out_.constant(r11, pc);
    out_->mov(through_fs(kPcHome), x86::r11);
    out_.jump(Label::at(door));
  }

  std::optional<Image> finish() {
    if (!image_.seal(out_)) return std::nullopt;
    return std::move(image_);
  }

  const Doors& doors_;
  Decoder decoder_;
  Image image_;
  Emitter out_;
};

}  // namespace privbox::jit
