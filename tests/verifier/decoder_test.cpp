// SPDX-License-Identifier: MIT
// Compares what the decoder says of each encoding that it accepts with Zydis and objdump.
// With PRIVBOX_TEST_FULL=1 the sweeps are whole; otherwise every plain head and a sample of the
// rest.
#include <gtest/gtest.h>

#include <iostream>
#include <privbox/verify.hpp>

#include "encodings.hpp"
#include "harness.hpp"
#include "oracle.hpp"

namespace privbox::testing {
namespace {

int address_register(ZydisRegister reg) {
  if (reg == ZYDIS_REGISTER_NONE) return PRIVBOX_NO_REGISTER;
  if (reg == ZYDIS_REGISTER_RIP) return PRIVBOX_RIP;
  return ZydisRegisterGetClass(reg) == ZYDIS_REGCLASS_GPR64 ? general_register(reg) : -1;
}

bool same_address(const privbox_insn& ours, const Decoded& d, const ZydisDecodedOperand& op) {
  const bool scaled =
      d.insn.encoding == ZYDIS_INSTRUCTION_ENCODING_EVEX && d.insn.raw.disp.size == 8;
  bool displacement = false;
  for (int n = 1; n <= (scaled ? 64 : 1); n *= 2)
    displacement |= op.mem.disp.value == int64_t{ours.displacement} * n;
  const bool accesses =
      op.mem.type == ZYDIS_MEMOP_TYPE_MEM && d.insn.mnemonic != ZYDIS_MNEMONIC_NOP;
  return displacement && accesses == (ours.form->kind != PRIVBOX_KIND_ADDRESS) && op.size <= 512 &&
         address_register(op.mem.base) == static_cast<int>(ours.base) &&
         address_register(op.mem.index) == static_cast<int>(ours.index) &&
         (ours.index == PRIVBOX_NO_REGISTER || op.mem.scale == 1U << ours.scale) &&
         op.mem.segment != ZYDIS_REGISTER_FS && op.mem.segment != ZYDIS_REGISTER_GS;
}

struct Footprint {
  uint32_t named = 0;
  uint32_t written = 0;
  uint32_t hidden_bases = 0;
  bool memory = false;
  bool branches = false;
};

const char* survey(const privbox_insn& ours, const Decoded& d, Footprint& f) {
  for (const auto& op : d.operands()) {
    const bool writes = (op.actions & ZYDIS_OPERAND_ACTION_MASK_WRITE) != 0;
    if (op.type == ZYDIS_OPERAND_TYPE_MEMORY && op.visibility == ZYDIS_OPERAND_VISIBILITY_HIDDEN) {
      f.hidden_bases |= 1U << general_register(op.mem.base);
    } else if (op.type == ZYDIS_OPERAND_TYPE_MEMORY) {
      if (f.memory || !same_address(ours, d, op)) return "the memory operand";
      f.memory = true;
    } else if (op.type == ZYDIS_OPERAND_TYPE_REGISTER) {
      const int number = general_register(op.reg.value);
      if (number >= 0) f.named |= 1U << number;
      if (number >= 0 && writes) f.written |= 1U << number;
      if (op.reg.value == ZYDIS_REGISTER_RIP) f.branches = true;
      if (writes && ZydisRegisterGetClass(op.reg.value) == ZYDIS_REGCLASS_SEGMENT)
        return "a segment's write";
    }
  }
  return nullptr;
}

// What the two disagree on, if anything.
const char* difference(const privbox_insn& ours, const Decoded& d) {
  constexpr uint32_t kRsp = 1U << PRIVBOX_RSP;
  constexpr uint32_t kStrings = 1U << PRIVBOX_RSI | 1U << PRIVBOX_RDI;
  constexpr auto kSystemFlags = ZYDIS_CPUFLAG_TF | ZYDIS_CPUFLAG_IF | ZYDIS_CPUFLAG_IOPL |
                                ZYDIS_CPUFLAG_NT | ZYDIS_CPUFLAG_AC;
  const unsigned kind = ours.form->kind;
  if (ours.length != d.insn.length) return "the length";
  if ((d.insn.attributes & ZYDIS_ATTRIB_IS_PRIVILEGED) != 0) return "privilege";
  const ZydisAccessedFlags& flags = *d.insn.cpu_flags;
  if (((flags.modified | flags.set_0 | flags.set_1 | flags.undefined) & kSystemFlags) != 0)
    return "a system flag";
  const bool has_rex = (d.insn.attributes & ZYDIS_ATTRIB_HAS_REX) != 0;
  const auto& rex = d.insn.raw.rex;
  if (kind == PRIVBOX_KIND_STRING && has_rex &&
      (d.insn.operand_width != 64 || (rex.R | rex.X | rex.B) != 0)) {
    return "the need for a REX";
  }
  Footprint f;
  if (const char* wrong = survey(ours, d, f)) return wrong;
  if (f.memory != (ours.has_memory != 0)) return "whether there is a memory operand";
  if (f.branches != (kind >= PRIVBOX_KIND_RET)) return "whether it branches";
  if (kind >= PRIVBOX_KIND_JCC && d.insn.raw.imm[0].size != 8U * ours.form->immediate) {
    return "the branch's distance";
  }
  if (kind == PRIVBOX_KIND_CALL || kind == PRIVBOX_KIND_RET) {
    return f.written == kRsp && f.hidden_bases == kRsp ? nullptr : "the use of the stack";
  }
  if (f.hidden_bases != (kind == PRIVBOX_KIND_STRING ? ours.form->implicit & kStrings : 0))
    return "a hidden access";
  // Zydis 4.0 leaves out that cmps and scas move their pointers.
  if ((f.written | f.hidden_bases) != privbox_registers(&ours, PRIVBOX_USE_WRITTEN))
    return "the registers written";
  if ((f.named & kRsp) != (privbox_registers(&ours, PRIVBOX_USE_NAMED) & kRsp))
    return "whether it names rsp";
  return nullptr;
}

class Sweep : public ::testing::Test {
 protected:
  // Each opcode after `head`, with each ModRM, and each SIB if the head can bear on an address.
  void sweep(const Head& head) {
    const bool evex = !head.bytes.empty() && head.bytes[0] == 0x62;
    if (!full_ && !head.plain && scatter(++heads_) % (evex ? 64 : 4) != 0) return;
    Encoding e(head);
    if (is_undefined(e)) return;
    for (unsigned opcode = 0; opcode < 256; ++opcode) {
      if (extends_head(head, opcode)) continue;
      e.opcode() = opcode;
      if (!has_forms(e)) continue;
      if (evex && !head.addressing) {
        sweep_modrm_classes(e);
      } else {
        sweep_modrm(head, e);
      }
    }
  }

  void TearDown() override {
    compare_with_objdump();
    std::cout << encodings_ << " encodings agree with Zydis in both modes, " << dumped_
              << " with objdump\n";
    EXPECT_EQ(failures_, 0U);
  }

  // So that a sweep which misses part of the table fails.
  void expect_forms_met(unsigned first_map, unsigned end_map) {
    for (size_t i = privbox_first_form[size_t{first_map} * 256];
         i < privbox_first_form[size_t{end_map} * 256]; ++i) {
      EXPECT_TRUE(met_[i]) << "form " << i;
    }
  }

 private:
  // These two skip what privbox_find_form() refuses whatever follows.
  static bool is_undefined(const Encoding& e) {
    privbox_insn insn;
    privbox_decode(e.bytes.data(), e.bytes.size(), &insn);
    return (insn.traits & PRIVBOX_T_UNDEFINED) != 0;
  }
  static bool has_forms(const Encoding& e) {
    constexpr uint64_t kOfModrm = (PRIVBOX_T_LOCK - PRIVBOX_T_L(0)) | PRIVBOX_T_RM_16 |
                                  PRIVBOX_T_ROUNDING | PRIVBOX_T_BROADCAST;
    privbox_insn insn;
    privbox_decode(e.bytes.data(), e.bytes.size(), &insn);
    return privbox_find_form(insn.opcode, insn.traits & ~kOfModrm) != nullptr;
  }

  void sweep_modrm(const Head& head, Encoding& e) {
    for (unsigned modrm = 0; modrm < 256; ++modrm) {
      e.modrm() = modrm;
      const bool has_sib = modrm < 0xc0 && modrm % 8 == 4;
      const unsigned sibs = has_sib && head.addressing ? (full_ ? 256 : 4) : 1;
      for (unsigned i = 0; i < sibs; ++i) {
        e.sib() = sibs == 256 ? i : scatter(encodings_);
        const privbox_form* form = check(e, head.plain && i == 0 && (full_ || modrm % 9 == 0));
        if (form == nullptr) break;
        if (form->has_modrm == 0) return;
      }
    }
  }

  // Each reg, once direct and once in memory.
  void sweep_modrm_classes(Encoding& e) {
    for (unsigned i = 0; i < 16; ++i) {
      const uint32_t any = scatter(encodings_);
      e.modrm() = (i < 8 ? 3 : any % 3) << 6 | i % 8 << 3 | (any >> 8 & 7);
      e.sib() = any >> 16;
      check(e, false);
    }
  }

  const privbox_form* check(const Encoding& e, bool dump) {
    privbox_insn ours;
    if (privbox_decode(e.bytes.data(), e.bytes.size(), &ours) == 0) return nullptr;
    const std::span code(e.bytes.data(), ours.length);
    for (const Disassembler* zydis : {&intel_, &amd_}) {
      const char* wrong =
          zydis->decode(e.bytes, decoded_) ? difference(ours, decoded_) : "whether it is defined";
      if (wrong != nullptr) fail(code, std::string("Zydis differs on ") + wrong);
    }
    const size_t form = ours.form - privbox_forms;
    if (dump || !met_[form] || scatter(encodings_) % 256 == 0) {
      if (!is_allowed(decoded_)) fail(code, "not on the allowlist");
      queue_for_objdump(code);
    }
    met_[form] = true;
    ++encodings_;
    return ours.form;
  }

  void queue_for_objdump(std::span<const uint8_t> code) {
    if (code.back() == 0x9b) return;  // objdump takes fwait for a prefix of what follows
    starts_.push_back(dump_.size());
    dump_.insert(dump_.end(), code.begin(), code.end());
    if (starts_.size() == 200000) compare_with_objdump();
  }

  void compare_with_objdump() {
    if (starts_.empty()) return;
    const TemporaryDirectory directory;
    write_file(directory / "code", dump_);
    std::istringstream lines(run({"objdump", "-Dz", "-bbinary", "-mi386:x86-64",
                                  "--no-show-raw-insn", directory / "code"})
                                 .out);
    size_t next = 0;
    for (std::string line; std::getline(lines, line) && next < starts_.size();) {
      if (line.find(":\t") == std::string::npos) continue;
      const bool in_step = std::stoul(line, nullptr, 16) == starts_[next];
      if (!in_step || line.find("(bad)") != std::string::npos ||
          line.find("bad}") != std::string::npos) {
        fail(std::span(dump_).subspan(starts_[next - (in_step ? 0 : 1)], 8),
             "objdump differs: " + line);
        if (!in_step) break;
      }
      ++next;
    }
    EXPECT_EQ(next, starts_.size());
    dumped_ += next;
    starts_.clear();
    dump_.clear();
  }

  void fail(std::span<const uint8_t> code, const std::string& why) {
    if (++failures_ <= 20) ADD_FAILURE() << to_hex(code) << why;
  }

  const bool full_ = is_full_run();
  const Disassembler intel_{false};
  const Disassembler amd_{true};
  Decoded decoded_{};
  std::vector<bool> met_ = std::vector<bool>(std::size(privbox_forms));
  Bytes dump_;
  std::vector<size_t> starts_;
  uint64_t heads_ = 0;
  uint64_t encodings_ = 0;
  uint64_t dumped_ = 0;
  uint64_t failures_ = 0;
};

TEST_F(Sweep, Legacy) {
  for_each_legacy_head([&](const Head& head) { sweep(head); });
  expect_forms_met(PRIVBOX_MAP_PLAIN, PRIVBOX_MAP_VEX);
}

TEST_F(Sweep, Vex) {
  for_each_vex_head([&](const Head& head) { sweep(head); });
  expect_forms_met(PRIVBOX_MAP_VEX, PRIVBOX_MAP_EVEX);
}

TEST_F(Sweep, Evex) {
  for_each_evex_head([&](const Head& head) { sweep(head); });
  expect_forms_met(PRIVBOX_MAP_EVEX, PRIVBOX_MAPS);
}

}  // namespace
}  // namespace privbox::testing
