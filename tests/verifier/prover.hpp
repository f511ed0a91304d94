// SPDX-License-Identifier: MIT
// Proves with Z3 that a piece of accepted code keeps the sandbox's invariant. It reads the bytes
// with Zydis, and takes nothing from the verifier but the labels, where control may enter. Every
// conditional branch is free to go either way, as a mispredicted one is.
#pragma once

#include <z3++.h>

#include <array>
#include <optional>
#include <unordered_map>

#include "harness.hpp"
#include "oracle.hpp"

namespace privbox::testing {

class Prover {
 public:
  // `code` starts a box's first image, ud2 follows it, and `labels` is its label map.
  // Returns what could not be proved, or "".
  std::string prove(const Bytes& code, const Bytes& labels);

  // Makes a displacement that equals `value` stand for every one in [low, high] of its parity.
  void generalise(int32_t value, int32_t low, int32_t high) { range_ = {value, low, high}; }

  [[nodiscard]] size_t obligations() const { return obligations_; }
  [[nodiscard]] size_t theorems() const { return known_.size(); }

 private:
  struct State {
    std::vector<z3::expr> registers;
    z3::expr given;  // what is known on this path
  };
  struct Range {
    int32_t value, low, high;
  };

  void run_from(uint32_t at);
  bool step(const Decoded& d, uint32_t at);
  bool branch(const Decoded& d, uint32_t next);
  void access(const Decoded& d, const ZydisDecodedOperand& op, uint32_t next);
  void compute(const Decoded& d, uint32_t next);
  void arrive(int64_t target);
  void require(const z3::expr& claim, const char* what);

  z3::expr number(int64_t value) { return z3_.bv_val(value, 64); }
  z3::expr unknown(unsigned bits = 64);
  z3::expr any_like(int64_t constant);
  z3::expr& reg(ZydisRegister name) { return state_.registers.at(general_register(name)); }
  z3::expr address(const ZydisDecodedOperand& op, uint32_t next);
  z3::expr value(const ZydisDecodedOperand& op);
  z3::expr is_safe(const z3::expr& x);
  z3::expr invariant(bool may_be_full);
  [[nodiscard]] std::optional<int64_t> word_of_image(const ZydisDecodedOperand& op,
                                                     uint32_t next) const;
  [[nodiscard]] privbox_label label(int64_t at) const;
  [[nodiscard]] bool may_be_full(int64_t at) const;

  z3::context z3_;
  State state_{{}, z3_.bool_val(true)};
  z3::expr box_ = z3_.bv_const("box", 64);
  z3::expr stack_ = z3::concat(z3_.bv_const("stack", 52), z3_.bv_val(0, 12));
  z3::expr context_ = z3_.bv_const("context", 64);
  // By the formula's id. Holding the formula keeps Z3 from reusing the id.
  std::unordered_map<unsigned, std::pair<z3::expr, bool>> known_;
  std::optional<Range> range_;
  Disassembler zydis_;
  Bytes code_;
  Bytes labels_;
  std::vector<uint32_t> starts_;
  std::string failure_;
  unsigned unknowns_ = 0;
  size_t obligations_ = 0;
};

}  // namespace privbox::testing
