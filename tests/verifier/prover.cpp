// SPDX-License-Identifier: MIT
#include "prover.hpp"

#include <algorithm>
#include <cstring>

namespace privbox::testing {
namespace {

// With LAM, any address without bit 63 may be user memory.
constexpr int64_t kUserEnd = INT64_MIN;
// The kernel's half with five-level paging, which contains that with four.
constexpr int64_t kKernelStart = -(int64_t{1} << 56);
constexpr int64_t kKernelEnd = -0x200000;  // the rest is never mapped

constexpr int kRsp = 4;
constexpr int kR9 = 9;
constexpr int kR10 = 10;

bool is_register(const ZydisDecodedOperand& op, ZydisRegisterClass type) {
  return op.type == ZYDIS_OPERAND_TYPE_REGISTER && ZydisRegisterGetClass(op.reg.value) == type;
}

}  // namespace

z3::expr Prover::unknown(unsigned bits) {
  return z3_.bv_const(("x" + std::to_string(unknowns_++)).c_str(), bits);
}

// A 64-bit constant stands for all that have its top byte.
z3::expr Prover::any_like(int64_t constant) {
  return z3::concat(number(constant).extract(63, 56), unknown(56));
}

z3::expr Prover::is_safe(const z3::expr& x) {
  const z3::expr slack = number(int64_t{2} * PRIVBOX_REACH);
  return z3::ult(x + slack, number(INT64_MIN) + slack + slack);
}

// What holds at each label. Only a landing admits a stack with no room for another call.
z3::expr Prover::invariant(bool may_be_full) {
  const auto& r = state_.registers;
  const z3::expr depth = r[kRsp] - stack_;
  return r[kR9] == context_ && is_safe(r[kR10]) && (depth & number(7)) == number(0) &&
         z3::uge(depth, number(PRIVBOX_STACK_ROOM - (may_be_full ? 8 : 0))) &&
         z3::ule(depth, number(PRIVBOX_STACK_FLOOR));
}

privbox_label Prover::label(int64_t at) const {
  return at >= 0 && at / 4 < std::ssize(labels_) ? privbox_label_at(labels_.data(), at)
                                                 : PRIVBOX_LABEL_NONE;
}

bool Prover::may_be_full(int64_t at) const { return label(at) == PRIVBOX_LABEL_CALL; }

void Prover::require(const z3::expr& claim, const char* what) {
  ++obligations_;
  const z3::expr counterexample = (state_.given && !claim).simplify();
  auto known = known_.find(counterexample.id());
  if (known == known_.end()) {
    z3::solver solver(z3_, z3::solver::simple());
    solver.add(counterexample);
    known =
        known_.emplace(counterexample.id(), std::pair(counterexample, solver.check() == z3::unsat))
            .first;
  }
  if (!known->second.second && failure_.empty()) failure_ = what;
}

z3::expr Prover::address(const ZydisDecodedOperand& op, uint32_t next) {
  z3::expr sum = number(op.mem.disp.value);
  if (range_ && op.mem.disp.value == range_->value) {
    sum = z3::sext(z3::concat(unknown(31), z3_.bv_val(range_->value & 1, 1)), 32);
    state_.given = state_.given && sum >= number(range_->low) && sum <= number(range_->high);
  }
  for (const auto& [name, scale] :
       {std::pair<ZydisRegister, int>{op.mem.base, 1}, {op.mem.index, op.mem.scale}}) {
    if (name == ZYDIS_REGISTER_RIP) {
      sum = sum + box_ + number(PRIVBOX_CODE + next);
    } else if (ZydisRegisterGetClass(name) == ZYDIS_REGCLASS_GPR64) {
      sum = sum + reg(name) * number(scale);
    } else if (name != ZYDIS_REGISTER_NONE) {
      return unknown();
    }
  }
  const bool based = op.mem.segment == ZYDIS_REGISTER_FS || op.mem.segment == ZYDIS_REGISTER_GS;
  return based ? unknown() : sum;
}

// An operand, zero-extended. Memory may hold anything, at any time.
z3::expr Prover::value(const ZydisDecodedOperand& op) {
  if (op.type == ZYDIS_OPERAND_TYPE_IMMEDIATE) {
    return op.size == 64 ? any_like(op.imm.value.s) : number(op.imm.value.s);
  }
  if (is_register(op, ZYDIS_REGCLASS_GPR64)) return reg(op.reg.value);
  if (is_register(op, ZYDIS_REGCLASS_GPR32)) return reg(op.reg.value) & number(0xffffffff);
  if (is_register(op, ZYDIS_REGCLASS_GPR16)) return reg(op.reg.value) & number(0xffff);
  return unknown();
}

// What an operand reads, if that is eight bytes of the image, which nothing can change.
std::optional<int64_t> Prover::word_of_image(const ZydisDecodedOperand& op, uint32_t next) const {
  if (op.type != ZYDIS_OPERAND_TYPE_MEMORY || op.mem.base != ZYDIS_REGISTER_RIP ||
      op.mem.segment != ZYDIS_REGISTER_DS || op.size != 64 ||
      op.actions != ZYDIS_OPERAND_ACTION_READ) {
    return std::nullopt;
  }
  const int64_t at = next + op.mem.disp.value;
  if (at < 0 || at + 8 > std::ssize(code_)) return std::nullopt;
  int64_t word = 0;
  std::memcpy(&word, &code_[at], sizeof word);
  return word;
}

void Prover::access(const Decoded& d, const ZydisDecodedOperand& op, uint32_t next) {
  if (word_of_image(op, next)) return;
  const z3::expr first = address(op, next);
  if (d.insn.meta.category == ZYDIS_CATEGORY_STRINGOP) {
    // Each round but the first follows one that did not fault, in either direction.
    const z3::expr before = unknown();
    for (const int move : {-op.size / 8, op.size / 8}) {
      require(z3::implies(z3::ult(before, number(kUserEnd)), is_safe(before + number(move))),
              "a string's next round");
    }
  }
  for (const z3::expr& byte : {first, first + number(std::max(op.size / 8, 1) - 1)}) {
    require(z3::ult(byte, number(kKernelStart)) || z3::uge(byte, number(kKernelEnd)),
            "an access misses the kernel");
  }
  if (d.insn.mnemonic == ZYDIS_MNEMONIC_MOV || d.insn.mnemonic == ZYDIS_MNEMONIC_CMP) {
    state_.given = state_.given && z3::ult(first, number(kUserEnd));  // or it faulted
  }
}

// The few instructions that guards use have their meaning. Any other writes unknown values.
void Prover::compute(const Decoded& d, uint32_t next) {
  const auto& op = d.storage;
  std::optional<z3::expr> result;
  const bool wide = is_register(op[0], ZYDIS_REGCLASS_GPR64);
  if (d.insn.operand_count > 0 && (wide || is_register(op[0], ZYDIS_REGCLASS_GPR32))) {
    switch (d.insn.mnemonic) {
      case ZYDIS_MNEMONIC_MOV:
      case ZYDIS_MNEMONIC_MOVZX: result = value(op[1]); break;
      case ZYDIS_MNEMONIC_LEA: result = address(op[1], next); break;
      case ZYDIS_MNEMONIC_OR: result = value(op[0]) | value(op[1]); break;
      case ZYDIS_MNEMONIC_AND: {
        const std::optional<int64_t> word = word_of_image(op[1], next);
        result = value(op[0]) & (word ? any_like(*word) : unknown());
        break;
      }
      case ZYDIS_MNEMONIC_ADC:
      case ZYDIS_MNEMONIC_ADD:
      case ZYDIS_MNEMONIC_SBB:
      case ZYDIS_MNEMONIC_SUB:
      case ZYDIS_MNEMONIC_XOR: result = unknown(); break;
      case ZYDIS_MNEMONIC_BTR:
        if (wide) result = value(op[0]) & ~z3::shl(number(1), value(op[1]) & number(63));
        break;
      case ZYDIS_MNEMONIC_SARX:
        if (wide) result = z3::ashr(value(op[1]), value(op[2]) & number(63));
        break;
      case ZYDIS_MNEMONIC_SHRX:
        if (wide) result = z3::lshr(value(op[1]), value(op[2]) & number(63));
        break;
      case ZYDIS_MNEMONIC_RORX:
        if (wide) result = value(op[1]).rotate_right(op[2].imm.value.u % 64);
        break;
      default: break;
    }
  }
  if (result && !wide) result = *result & number(0xffffffff);
  for (const auto& operand : d.operands()) {
    if (operand.type == ZYDIS_OPERAND_TYPE_MEMORY &&
        d.insn.meta.category == ZYDIS_CATEGORY_STRINGOP) {
      reg(operand.mem.base) = unknown();
    } else if (operand.type == ZYDIS_OPERAND_TYPE_REGISTER &&
               general_register(operand.reg.value) >= 0 &&
               (operand.actions & ZYDIS_OPERAND_ACTION_MASK_WRITE) != 0) {
      reg(operand.reg.value) = result && &operand == op.data() ? *result : unknown();
    }
  }
}

void Prover::arrive(int64_t target) {
  const bool leaves = target == PRIVBOX_LEAVE - PRIVBOX_CODE;
  require(z3_.bool_val(leaves || label(target) != PRIVBOX_LABEL_NONE), "a branch reaches a label");
  require(invariant(may_be_full(target)), "the invariant at a label");
}

// Returns whether control may go on to `next`.
bool Prover::branch(const Decoded& d, uint32_t next) {
  const auto& op = d.storage[0];
  z3::expr& rsp = state_.registers[kRsp];
  if (d.insn.mnemonic == ZYDIS_MNEMONIC_RET) {
    // It pops the floor, whose door resets rsp, or else what a call pushed.
    require(invariant(false), "the invariant at a ret");
    state_.given = state_.given && rsp != stack_ + number(PRIVBOX_STACK_FLOOR);
    rsp = rsp + number(8);
    require(invariant(false), "the invariant after a ret");
    return false;
  }
  if (op.type != ZYDIS_OPERAND_TYPE_IMMEDIATE) {
    const bool jumps =
        d.insn.mnemonic == ZYDIS_MNEMONIC_JMP && op.type == ZYDIS_OPERAND_TYPE_MEMORY;
    const z3::expr slot = (jumps ? address(op, next) : unknown()) - box_ - number(PRIVBOX_TABLE);
    require(z3::ult(slot, number(int64_t{8} * PRIVBOX_SLOTS)) && (slot & number(7)) == number(0),
            "a dispatch reads a slot");
    require(invariant(false), "the invariant at a dispatch");
    return false;
  }
  const int64_t target = next + op.imm.value.s;
  if (d.insn.mnemonic == ZYDIS_MNEMONIC_CALL) {
    rsp = rsp - number(8);
    require(z3::ult(rsp - stack_ - number(PRIVBOX_STACK_ROOM - 8),
                    number(PRIVBOX_STACK_FLOOR - PRIVBOX_STACK_ROOM + 8)),
            "a call pushes inside the stack, and spares the floor");
    if (target == PRIVBOX_GATE - PRIVBOX_CODE) {
      require(invariant(true), "the invariant at the gate");
    } else {
      arrive(target);
    }
    starts_.push_back(next);
    return false;
  }
  arrive(target);
  return d.insn.mnemonic != ZYDIS_MNEMONIC_JMP;
}

bool Prover::step(const Decoded& d, uint32_t at) {
  if (d.insn.mnemonic == ZYDIS_MNEMONIC_UD2) return false;
  require(z3_.bool_val(may_appear(d)), "the instruction is on the allowlist");
  if (d.insn.meta.branch_type != ZYDIS_BRANCH_TYPE_NONE) return branch(d, at + d.insn.length);
  for (const auto& op : d.operands()) {
    const bool memory =
        op.type == ZYDIS_OPERAND_TYPE_MEMORY && op.mem.type != ZYDIS_MEMOP_TYPE_AGEN;
    if (memory && d.insn.mnemonic != ZYDIS_MNEMONIC_NOP) access(d, op, at + d.insn.length);
  }
  compute(d, at + d.insn.length);
  return true;
}

// From any state that the invariant admits, up to the next label.
void Prover::run_from(uint32_t at) {
  unknowns_ = 0;
  state_.registers.clear();
  for (int i = 0; i < 16; ++i) state_.registers.push_back(i == kR9 ? context_ : unknown());
  state_.given = is_safe(context_) && invariant(may_be_full(at));
  for (Decoded d{};;) {
    if (at >= code_.size() || !zydis_.decode(std::span(code_).subspan(at), d)) {
      require(z3_.bool_val(false), "control stays on instructions");
      return;
    }
    if (!step(d, at)) return;
    at += d.insn.length;
    if (label(at) != PRIVBOX_LABEL_NONE) {
      arrive(at);
      return;
    }
  }
}

std::string Prover::prove(const Bytes& code, const Bytes& labels) {
  code_ = image_of(code);
  code_.erase(code_.begin(), code_.begin() + sizeof(privbox_image));
  labels_ = labels;
  failure_.clear();
  starts_ = {0};
  for (uint32_t at = 1; at < code_.size(); ++at) {
    if (label(at) != PRIVBOX_LABEL_NONE) starts_.push_back(at);
  }
  while (!starts_.empty()) {
    const uint32_t at = starts_.back();
    starts_.pop_back();
    run_from(at);
  }
  return failure_;
}

}  // namespace privbox::testing
