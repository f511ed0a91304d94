// SPDX-License-Identifier: MIT
// What the translator knows of one native instruction.
#pragma once

#include "../common/context.hpp"
#include "../common/registers.hpp"

namespace privbox::jit {

enum class Kind : u8 {
  plain,  // on the allowlist: kept, with its operands rewritten
  nop,
  copy,  // mov between 64-bit registers
  lea,
  string,
  bit_string,    // bt and its kin on memory, with the bit's number in a register
  xtest,         //
  push,          // of `reg`, of memory, or of `value`
  pop,           // into `reg`
  leave,         //
  adjust_stack,  // add or sub of `value` to rsp
  jump,          // to `target`
  branch,        // on `condition`
  jump_if_rcx_zero,
  loop,
  call,
  jump_indirect,  // through `reg` or memory; `target` is a guess, or 0
  call_indirect,
  ret,  // popping `value` bytes more
  system_call,
  guess,         // goes on if the operand of an indirect branch is `target`, and else branches
  inlined_call,  // pushes its return address and jumps
  inlined_ret,   // pops it and jumps
  step,          // a side exit: run natively, then come back
  stop,          // a side exit with no known successor
};

// Why the first translation counts the runs of an instruction. The last two are heads.
enum class Role : u8 { none, block, entrance, loop };

enum class Encoding : u8 { legacy, vex2, vex3, evex };

// The six status flags in the low bits. In a liveness set, the six above them are the flags that
// are only assumed to be live, because the code that follows is unknown.
using FlagSet = u16;
inline constexpr FlagSet kStatusFlags = 0x3f;
inline constexpr FlagSet kZeroFlag = 0x08;
inline constexpr FlagSet kAssumedFlags = kStatusFlags << 6;

// Where the parts of an instruction lie, for encoding it again.
struct Layout {
  Encoding encoding;
  u8 opcode_at;     // past the prefixes and REX
  u8 modrm_at;      // 0 if it has none
  u8 immediate_at;  // its length if it has none
  u8 rex;
  u8 repeat;  // 0xf2, 0xf3 or 0
  bool lock : 1;
  bool operand_size : 1;
  bool reversed : 1;   // to be encoded with its direction bit flipped
  bool high_byte : 1;  // names ah, ch, dh or bh, and so cannot take a REX
};

// The general registers in each field of the encoding. `rm` also stands for the opcode's low bits.
struct Fields {
  Reg reg = no_reg;
  Reg rm = no_reg;
  Reg vvvv = no_reg;
};

// Whether xtest is an instruction here. It is set at start-up.
constinit inline bool cpu_has_transactions = false;

inline constexpr u32 kNoIndex = ~u32{0};

struct Instruction {
  u64 pc = 0;
  u64 target = 0;
  union {
    i64 value = 0;  // an immediate
    u64 absolute;   // the address of a memory operand with no base and no index
  };
  Address address;
  u32 target_index = kNoIndex;  // in the region
  u32 next_index = kNoIndex;
  RegSet reads = 0;  // as operands, not as parts of an address
  RegSet writes = 0;
  FlagSet live_flags = 0;  // before it
  FlagSet live_after = 0;
  u8 flags_read = 0;
  u8 flags_written = 0;
  u8 length = 0;
  Kind kind = Kind::stop;
  Exit exit = Exit::instruction;
  u8 condition = 0;
  Role role = Role::none;
  Reg reg = no_reg;
  Fields fields;
  Layout layout{};
  bool has_memory : 1 = false;
  bool thread_local_memory : 1 = false;
  bool may_keep_flags : 1 = false;
  bool prefetch : 1 = false;
  bool takes_memory : 1 = false;  // does the same with memory in place of its `rm` register
  bool reversible : 1 = false;    // has a direction bit, which swaps `reg` and `rm`
  bool plain_move : 1 = false;    // its access shows the verifier that the base is near user memory
  bool narrows : 1 = false;       // the verifier knows that what it writes is below 2^32
  bool jumped_to : 1 = false;
  bool called : 1 = false;
  bool return_site : 1 = false;
  bool entry : 1 = false;            // the table can reach it
  bool hot_entry : 1 = false;        // and is expected to
  bool checked_call : 1 = true;      // a system call whose number is unknown
  bool ordinary_number : 1 = false;  // sets eax to the number of a call that the gate may make
  bool inlined : 1 = false;
  bool floating : 1 = false;          // a label where r10 need not be rsp
  bool runs_into_target : 1 = false;  // which is laid out right after it

  // The program is at `pc`, in code that lies elsewhere.
  static Instruction jump_to(u64 pc) {
    Instruction jump;
    jump.pc = jump.target = pc;
    jump.kind = Kind::jump;
    return jump;
  }

  void stop(Exit reason) {
    kind = Kind::stop;
    exit = reason;
    target = 0;
  }
  void make_direct(u64 to) {
    kind = is_call() ? Kind::call : Kind::jump;
    target = to;
    has_memory = false;
    reads = writes = 0;
  }
  void make_guess(u64 guessed) {
    kind = Kind::guess;
    target = guessed;
    flags_written = kStatusFlags;
  }
  void promote_to(Role least) { role = role < least ? least : role; }

  u64 next() const { return pc + length; }
  const u8* bytes() const { return pointer_to<const u8>(pc); }
  bool has_absolute_memory() const {
    return has_memory && address.base == no_reg && address.index == no_reg;
  }
  bool has_fixed_memory() const { return has_absolute_memory() && !thread_local_memory; }
  // Of a bit string: its words have 2^n bits.
  u32 word_order() const { return (layout.rex & 8) != 0 ? 6 : layout.operand_size ? 4 : 5; }
  RegSet all_registers() const {
    return reads | writes | (has_memory ? bit(address.base) | bit(address.index) : 0);
  }
  bool falls_through() const {
    return kind != Kind::jump && kind != Kind::jump_indirect && kind != Kind::ret &&
           kind != Kind::stop && kind != Kind::inlined_call && kind != Kind::inlined_ret;
  }
  bool is_call() const { return kind == Kind::call || kind == Kind::call_indirect; }
  bool is_indirect() const { return kind == Kind::jump_indirect || kind == Kind::call_indirect; }
  bool is_conditional() const {
    return kind == Kind::branch || kind == Kind::jump_if_rcx_zero || kind == Kind::loop;
  }
  // The thread may run it in ring 3, and come back after it.
  bool may_leave() const { return kind == Kind::step || kind == Kind::system_call; }
};

}  // namespace privbox::jit
