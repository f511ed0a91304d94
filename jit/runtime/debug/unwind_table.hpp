// SPDX-License-Identifier: MIT
// An ELF file, for a debugger, whose unwind table makes the twin a frame "called" from the
// program's native state. Its rules look up the mark and do what native_state() does, so one table
// serves all the code that the twin will ever hold.
#pragma once

#include <elf.h>

#include "../state/threads.hpp"
#include "../state/twin.hpp"
#include "dwarf.hpp"

namespace privbox::jit {

class UnwindTable {
 public:
  explicit UnwindTable(const Twin& twin) : base_(twin.base()) {
    const u64 header = out_.put(Elf64_Ehdr{});
    const u64 table = out_.size();
    write_common_entry();
    write_rules(table, PRIVBOX_DOORS, Twin::kThunks, twin.marks());
    write_rules(table, Twin::kThunks, PRIVBOX_SIZE, twin.thunk_marks());
    out_.put<u64>(0);
    out_.replace(header, write_sections(table));
  }

  std::span<const u8> file() { return out_.bytes(); }

 private:
  using Op = dwarf::Op;

  // Some bits of a Mark.
  struct Field {
    int first;
    int width;

    Field part(int from, int bits) const { return {first + from, bits}; }
  };

  // `fill` sets all the bits of one member, which shows where the compiler put it.
  static Field field(void (*fill)(Mark&)) {
    using Words = std::array<u64, 2>;
    auto mark = std::bit_cast<Mark>(Words{});
    fill(mark);
    const auto [low, high] = std::bit_cast<Words>(mark);
    return {low != 0 ? std::countr_zero(low) : 64 + std::countr_zero(high),
            std::popcount(low | high)};
  }

  // "S", a signal frame, says that the caller's pc is exact and no return address.
  void write_common_entry() {
    out_.record([&] {
      constexpr u8 kVersion = 1;
      out_.put<u32>(0);
      out_.put(std::array<u8, 8>{kVersion, 'z', 'S', 0, 1, 1, dwarf::kPcColumn, 0});
    });
  }

  void write_rules(u64 common_entry, u32 start, u32 end, const Log<Mark>& marks) {
    const auto rule = [&](auto push_value) {
      out_.block([&] {
        push_mark(marks);
        push_value();
      });
    };
    out_.record([&] {
      out_.put<u32>(out_.size() - common_entry);
      out_.put<u64>(base_ + start);
      out_.put<u64>(end - start);
      out_.put<u8>(0);
      out_.put(dwarf::kDefineCfaExpression);
      rule([&] { push_native(rsp); });
      for (u8 reg = 0; reg < 16; ++reg) {
        if (reg == rsp) continue;
        out_.put(std::array{dwarf::kValueExpression, dwarf::kColumns[reg]});
        rule([&] { push_native(Reg(reg)); });
      }
      out_.put(std::array{dwarf::kValueExpression, dwarf::kPcColumn});
      rule([&] { push_native_pc(); });
    });
  }

  // A binary search for the last mark at or before the pc. The comments show the stack.
  void push_mark(const Log<Mark>& marks) {
    out_.run(address_of(marks.items().data()), marks.address_of_size(), Op::deref);
    const u64 loop = out_.size();  // first count
    out_.run(Op::dup, 1, Op::gt);
    out_.when([&] {
      out_.run(Op::dup, 1, Op::shr, Op::swap, Op::over, Op::minus, Op::rot);  // rest first half
      out_.run(sizeof(Mark), Op::mul, Op::over, Op::over, Op::plus);  // rest first step middle
      push(field([](Mark& mark) { --mark.offset; }), 0);
      out_.run(Op::swap, Op::drop, base_, Op::plus);
      out_.push_register(dwarf::kPcColumn);
      out_.run(Op::le, Op::mul, Op::plus, Op::swap);
      out_.jump_back(loop);
    });
    out_.run(Op::drop);
  }

  // Of the mark whose address lies `depth` entries below the top. No shift to the left, which gdb
  // 16 gets wrong when it overflows a negative number.
  void push(Field bits, u8 depth) {
    out_.pick(depth);
    out_.run(bits.first / 64 * 8, Op::plus, Op::deref);
    out_.run(bits.first % 64, Op::shr, (i64{1} << bits.width) - 1, Op::bit_and);
  }

  void push_signed(Field bits, u8 depth) {
    const i64 sign = i64{1} << (bits.width - 1);
    push(bits, depth);
    out_.run(sign, Op::bit_xor, sign, Op::minus);
  }

  // Replaces a register's number with its value.
  void read_numbered_register() {
    out_.run(0);
    for (u8 reg = 0; reg < 16; ++reg) {
      out_.run(Op::over, reg, Op::eq);
      out_.push_register(dwarf::kColumns[reg]);
      out_.run(Op::mul, Op::plus);
    }
    out_.run(Op::swap, Op::drop);
  }

  // Not through fs, which gdb 13 cannot name here. The Thread lies in the page above rsp's.
  void push_from_homes(u64 offset) {
    const Thread thread;
    const u64 owner = Thread::kOffsetInPage + address_of(&thread.owner) - address_of(&thread);
    out_.push_register(dwarf::kColumns[rsp]);
    out_.run(kPage - 1, Op::bit_or, 1 + owner, Op::plus, Op::deref);
    out_.run(offsetof(Context, homes) + offset, Op::plus, Op::deref);
  }

  void push_native(Reg reg) {
    if (reg == rsp) {
      push(field([](Mark& mark) { --mark.stack_in; }), 0);
      read_numbered_register();
      push(field([](Mark& mark) { --mark.stack_doubled; }), 1);
      out_.run(Op::shr);
    } else {
      out_.push_register(dwarf::kColumns[reg]);
    }
    if (reg > r11) return;
    push(field([](Mark& mark) { --mark.in_homes; }).part(reg, 1), 1);
    out_.when([&] {
      out_.run(Op::drop);
      push_from_homes(offsetof(Homes, regs) + u64{8} * reg);
    });
    if (is_displaced(reg)) {
      const Field holder = field([](Mark& mark) { --mark.pending; }).part(4 * (reg - r9), 4);
      push(holder, 1);
      out_.run(rsp, Op::ne);
      out_.when([&] {
        out_.run(Op::drop);
        push(holder, 0);
        read_numbered_register();
      });
    }
    if (reg != rsp) return;
    push_signed(field([](Mark& mark) { --mark.stack_delta; }), 1);
    out_.run(Op::plus);
  }

  void push_native_pc() {
    const auto if_pc_is = [&](PcIn place, auto body) {
      push(field([](Mark& mark) { --mark.pc_in; }), 1);
      out_.run(place, Op::eq);
      out_.when(body);
    };
    push(field([](Mark& mark) { --mark.pc; }), 0);
    if_pc_is(kPcInHomes, [&] {
      push_from_homes(offsetof(Homes, pc));
      out_.run(Op::plus);
    });
    if_pc_is(kPcOnStack, [&] {
      out_.run(Op::drop);
      push_native(rsp);
      out_.run(8, Op::minus, Op::deref);
    });
  }

  Elf64_Ehdr write_sections(u64 table) {
    const u64 names = out_.put("\0.text\0.eh_frame\0.shstrtab\0\0\0\0\0");
    const std::array<Elf64_Shdr, 4> sections{{
        {},
        {1, SHT_NOBITS, SHF_ALLOC | SHF_EXECINSTR, base_ + PRIVBOX_DOORS, 0,
         PRIVBOX_SIZE - PRIVBOX_DOORS, 0, 0, kPage, 0},
        {7, SHT_PROGBITS, 0, 0, table, names - table, 0, 0, 8, 0},
        {17, SHT_STRTAB, 0, 0, names, out_.size() - names, 0, 0, 1, 0},
    }};
    Elf64_Ehdr header{};
    std::ranges::copy(
        std::array<u8, 7>{ELFMAG0, ELFMAG1, ELFMAG2, ELFMAG3, ELFCLASS64, ELFDATA2LSB, EV_CURRENT},
        header.e_ident);
    header.e_type = ET_EXEC;
    header.e_machine = EM_X86_64;
    header.e_version = EV_CURRENT;
    header.e_shoff = out_.put(sections);
    header.e_ehsize = sizeof header;
    header.e_shentsize = sizeof(Elf64_Shdr);
    header.e_shnum = sections.size();
    header.e_shstrndx = sections.size() - 1;
    return header;
  }

  u64 base_;
  dwarf::Writer out_;
};

}  // namespace privbox::jit
