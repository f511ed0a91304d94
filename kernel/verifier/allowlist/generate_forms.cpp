// SPDX-License-Identifier: GPL-2.0 OR MIT
// Prints kernel/verifier/forms.h: asks Zydis about every opcode, and merges equal answers.
#include <algorithm>
#include <cstdio>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "../form.h"
#include "allowlist.hpp"

namespace privbox::allowlist {
namespace {

// The groups of which an encoding has exactly one trait.
enum Group { kPrefix, kW, kL, kDirect, kReg, kRm, kGroups };
using Point = std::array<unsigned, kGroups>;

struct Effects {
  std::string options;  // letters, as in form.h
  bool has_modrm = false;
  unsigned immediate = 0;
  std::string kind;
  std::array<std::string, PRIVBOX_FIELDS> uses = {"_", "_", "_"};
  unsigned implicit = 0;
  bool operator==(const Effects&) const = default;
};

struct Row {
  Point sets{};  // for each group, a bit set
  Effects effects;
  std::set<std::string> mnemonics;
};

// `options` holds those letters of form.h that the encoding is to have.
std::vector<uint8_t> encode(unsigned map, unsigned opcode, const Point& p,
                            const std::string& options) {
  const auto has = [&](char letter) { return options.find(letter) != std::string::npos ? 1U : 0U; };
  std::vector<uint8_t> code;
  const auto put = [&](unsigned byte) { code.push_back(static_cast<uint8_t>(byte)); };
  if (map >= PRIVBOX_MAP_EVEX) {
    put(0x62);
    put(0xf0 | (map - PRIVBOX_MAP_EVEX + 1));
    put(p[kW] << 7 | 0x7c | p[kPrefix]);
    put(has('z') << 7 | p[kL] << 5 | (has('c') | has('e')) << 4 | 8 | has('k') | has('z'));
  } else if (map >= PRIVBOX_MAP_VEX) {
    put(0xc4);
    put(0xe0 | (map - PRIVBOX_MAP_VEX + 1));
    put(p[kW] << 7 | 0x78 | p[kL] << 2 | p[kPrefix]);
  } else {
    if (has('l') != 0) put(0xf0);
    if (p[kPrefix] == 1 || p[kPrefix] >= 4) put(0x66);
    if (p[kPrefix] >= 2) put(p[kPrefix] % 2 == 0 ? 0xf3 : 0xf2);
    if ((p[kW] | has('b')) != 0) put(0x40 | p[kW] << 3 | has('b'));
    if (map != PRIVBOX_MAP_PLAIN) put(0x0f);
    if (map >= PRIVBOX_MAP_0F38) put(map == PRIVBOX_MAP_0F38 ? 0x38 : 0x3a);
  }
  put(opcode);
  put(p[kDirect] * 0xc0 | p[kReg] << 3 | p[kRm]);
  code.resize(code.size() + 8);
  return code;
}

class Opcode {
 public:
  Opcode(unsigned map, unsigned opcode) : map_(map), opcode_(opcode) {}

  [[nodiscard]] std::vector<Row> rows() const {
    std::vector<Row> result = rows_with("");
    if (map_ == PRIVBOX_MAP_PLAIN && opcode_ == 0x90) {
      // With REX.B this is no nop but an exchange. The first form that matches wins.
      for (const Row& row : rows_with("b")) {
        if (row.mnemonics.contains("xchg")) result.push_back(row);
      }
    }
    return result;
  }

 private:
  [[nodiscard]] bool is_legacy() const { return map_ < PRIVBOX_MAP_VEX; }

  [[nodiscard]] std::optional<Decoded> decode(const Point& p, const std::string& options) const {
    static const Disassembler zydis;
    Decoded d{};
    const auto code = encode(map_, opcode_, p, options);
    if (!zydis.decode(code, d) || d.insn.opcode != opcode_) return std::nullopt;
    // The byte that stands for the opcode may be a prefix or an escape.
    const size_t end = code.size() - 9;
    if (is_legacy() && (d.insn.encoding != ZYDIS_INSTRUCTION_ENCODING_LEGACY ||
                        static_cast<unsigned>(d.insn.opcode_map) != map_ ||
                        d.insn.raw.prefix_count + std::min(map_, 2U) + 1 != end)) {
      return std::nullopt;
    }
    return d;
  }

  // A prefix that has no effect today is reserved, and may have one tomorrow.
  [[nodiscard]] bool prefixes_matter(const Decoded& d, Point p) const {
    for (unsigned i = 0; i < d.insn.raw.prefix_count; ++i) {
      const auto& prefix = d.insn.raw.prefixes[i];
      if (prefix.type == ZYDIS_PREFIX_TYPE_MANDATORY && kind(d) != "STRING") continue;
      if (prefix.value == 0xf2 || prefix.value == 0xf3) {
        const bool compares = (opcode_ & 0xf6) == 0xa6;
        if (kind(d) != "STRING" || (prefix.value == 0xf2 && !compares)) return false;
      } else if (prefix.value == 0x66) {
        p[kW] = 0;  // REX.W overrides it, by definition
        const auto narrow = decode(p, "");
        if (!narrow || narrow->insn.operand_width != 16 || !is_allowed(*narrow)) return false;
        p[kPrefix] = p[kPrefix] == 1 ? 0 : p[kPrefix] - 2;
        const auto plain = decode(p, "");
        const bool padding = narrow->insn.mnemonic == ZYDIS_MNEMONIC_NOP;
        if (!padding && (!plain || sizes(*plain) == sizes(*narrow))) return false;
      }
    }
    return true;
  }

  // Without an operand to extend, a REX must set W, to some effect, and nothing else. An idle one
  // on rep movsb derails some Intel CPUs (CVE-2023-23583).
  [[nodiscard]] std::optional<std::string> rex_options(const Decoded& d, Point p,
                                                       const std::string& bits) const {
    for (const auto& op : d.operands()) {
      if (op.encoding == ZYDIS_OPERAND_ENCODING_OPCODE) return "xb";
      const bool x87 = op.type == ZYDIS_OPERAND_TYPE_REGISTER &&
                       ZydisRegisterGetClass(op.reg.value) == ZYDIS_REGCLASS_X87;
      if (field_of(op) >= 0 && !x87) return "xi" + bits;
    }
    if (d.insn.mnemonic == ZYDIS_MNEMONIC_NOP) return "x";  // or the exchange's form would match
    if (p[kW] == 0) return "";
    const bool narrowed = p[kPrefix] == 1 || p[kPrefix] >= 4;
    p[kW] = 0;
    const auto plain = decode(p, "");
    if (narrowed || !plain || sizes(*plain) == sizes(d)) return std::nullopt;
    return "x";
  }

  // Intel calls a scalar instruction with VEX.L set unpredictable.
  [[nodiscard]] bool length_matters(const Decoded& d, Point p) const {
    if (map_ >= PRIVBOX_MAP_EVEX || p[kL] == 0) return true;
    p[kL] = 0;
    const auto scalar = decode(p, "");
    return !scalar || scalar->insn.mnemonic != d.insn.mnemonic || sizes(*scalar) != sizes(d);
  }

  // A 32-bit integer fits a double, so these have no rounding, though Zydis lets them ask for it.
  static bool is_exact(const Decoded& d) {
    static const auto conversions = words("vcvtdq2pd vcvtudq2pd vcvtsi2sd vcvtusi2sd");
    return conversions.contains(d.mnemonic()) && d.insn.raw.evex.W == 0;
  }

  static std::vector<unsigned> sizes(const Decoded& d) {
    std::vector<unsigned> result;
    for (const auto& op : d.operands()) result.push_back(op.size);
    return result;
  }

  static std::string kind(const Decoded& d) {
    if (d.insn.meta.category == ZYDIS_CATEGORY_STRINGOP) return "STRING";
    if (d.insn.meta.category == ZYDIS_CATEGORY_COND_BR) return "JCC";
    switch (d.insn.mnemonic) {
      case ZYDIS_MNEMONIC_LEA: return "ADDRESS";
      case ZYDIS_MNEMONIC_NOP: return d.insn.opcode == 0x1f ? "ADDRESS" : "PLAIN";
      case ZYDIS_MNEMONIC_ENDBR64: return "ENTRY";
      case ZYDIS_MNEMONIC_UD2: return "TRAP";
      case ZYDIS_MNEMONIC_RET: return "RET";
      case ZYDIS_MNEMONIC_JMP: return "JMP";
      case ZYDIS_MNEMONIC_CALL: return "CALL";
      default: return "PLAIN";
    }
  }

  static int field_of(const ZydisDecodedOperand& op) {
    switch (op.encoding) {
      case ZYDIS_OPERAND_ENCODING_MODRM_REG: return PRIVBOX_FIELD_REG;
      case ZYDIS_OPERAND_ENCODING_MODRM_RM:
      case ZYDIS_OPERAND_ENCODING_OPCODE: return PRIVBOX_FIELD_RM;
      case ZYDIS_OPERAND_ENCODING_NDSNDD: return PRIVBOX_FIELD_VVVV;
      default: return -1;
    }
  }

  // Fills in the registers, and returns the extension bits that they may have.
  [[nodiscard]] std::string describe_registers(const Decoded& d, Effects& e) const {
    std::array<std::string, PRIVBOX_FIELDS> bits = {"r", "b", ""};
    for (const auto& op : d.operands()) {
      if (e.kind == "STRING" && op.type == ZYDIS_OPERAND_TYPE_MEMORY) {
        e.implicit |= 1U << general_register(op.mem.base);
      }
      if (op.type != ZYDIS_OPERAND_TYPE_REGISTER) continue;
      const int field = field_of(op);
      const int number = general_register(op.reg.value);
      const bool written = (op.actions & ZYDIS_OPERAND_ACTION_MASK_WRITE) != 0;
      const auto type = ZydisRegisterGetClass(op.reg.value);
      if (field < 0) {
        if (number >= 0 && written && e.kind != "CALL" && e.kind != "RET")
          e.implicit |= 1U << number;
        continue;
      }
      if (number >= 0)
        e.uses[field] = std::string(written ? "W" : "R") + (type == ZYDIS_REGCLASS_GPR8 ? "8" : "");
      bits[field] = field == PRIVBOX_FIELD_VVVV ? "n" : "";
      if (type != ZYDIS_REGCLASS_MASK && type != ZYDIS_REGCLASS_SEGMENT)
        bits[field] += "rbv"[field];
      if (map_ >= PRIVBOX_MAP_EVEX && type != ZYDIS_REGCLASS_MASK && number < 0)
        bits[field] += "RBV"[field];
    }
    return bits[0] + bits[1] + bits[2];
  }

  [[nodiscard]] std::optional<Row> probe(const Point& p, const std::string& given) const {
    const auto d = decode(p, given);
    if (!d || !is_allowed(*d) || !prefixes_matter(*d, p) || !length_matters(*d, p))
      return std::nullopt;
    Row row;
    Effects& e = row.effects;
    row.mnemonics = {d->mnemonic()};
    e.kind = kind(*d);
    e.has_modrm = (d->insn.attributes & ZYDIS_ATTRIB_HAS_MODRM) != 0;
    e.immediate =
        d->insn.length - (encode(map_, opcode_, p, given).size() - 9) - (e.has_modrm ? 1 : 0);
    const std::string bits = describe_registers(*d, e);
    const auto accepts = [&](const std::string& letter) {
      const auto other = decode(p, letter);
      return other && other->insn.mnemonic == d->insn.mnemonic ? letter : "";
    };
    if (e.kind != "PLAIN" && e.kind != "ADDRESS" && e.kind != "STRING") {
      if (p[kW] != 0 || (p[kPrefix] != 0 && e.kind != "ENTRY")) return std::nullopt;
    } else if (is_legacy()) {
      const auto rex = rex_options(*d, p, bits);
      if (!rex) return std::nullopt;
      e.options = accepts("l") + *rex;
    } else {
      e.options = bits;
    }
    if (map_ >= PRIVBOX_MAP_EVEX) {
      e.options += accepts("k") + accepts("z");
      if (p[kDirect] == 0) e.options += accepts("c");
      if (p[kDirect] != 0 && p[kL] == 2 && !is_exact(*d)) e.options += accepts("e");
    }
    for (unsigned g = 0; g < kGroups; ++g) row.sets[g] = 1U << p[g];
    if (p[kDirect] == 0) row.sets[kRm] = 0xff;
    return row;
  }

  // Joins the rows that differ in one group alone.
  static void merge(std::vector<Row>& rows, Group group) {
    std::vector<Row> merged;
    for (const Row& row : rows) {
      const auto other = std::find_if(merged.begin(), merged.end(), [&](const Row& candidate) {
        Point sets = candidate.sets;
        sets[group] = row.sets[group];
        return sets == row.sets && candidate.effects == row.effects;
      });
      if (other == merged.end()) {
        merged.push_back(row);
      } else {
        other->sets[group] |= row.sets[group];
        other->mnemonics.insert(row.mnemonics.begin(), row.mnemonics.end());
      }
    }
    rows = merged;
  }

  [[nodiscard]] std::vector<Row> rows_with(const std::string& given) const {
    const unsigned lengths = is_legacy() ? 1 : map_ < PRIVBOX_MAP_EVEX ? 2 : 3;
    std::vector<Row> result;
    Point p{};
    for (p[kPrefix] = 0; p[kPrefix] < (is_legacy() ? 6U : 4U); ++p[kPrefix]) {
      for (unsigned wl = 0; wl < 2 * lengths; ++wl) {
        p[kW] = wl / lengths;
        p[kL] = wl % lengths;
        // Eight memory forms, in which rm makes no difference, then 64 direct ones.
        for (unsigned i = 0; i < 72; ++i) {
          p[kDirect] = i >= 8 ? 1 : 0;
          p[kReg] = i < 8 ? i : (i - 8) / 8;
          p[kRm] = i < 8 ? 0 : i % 8;
          if (auto row = probe(p, given)) result.push_back(*row);
        }
      }
    }
    for (const Group group : {kRm, kReg, kDirect, kL, kW, kPrefix}) merge(result, group);
    return result;
  }

  unsigned map_;
  unsigned opcode_;
};

std::string hex(unsigned value) {
  std::array<char, 16> text{};
  std::snprintf(text.data(), text.size(), "%02x", value);
  return text.data();
}

class Printer {
 public:
  void add(unsigned map, unsigned opcode, const std::vector<Row>& rows) {
    static const std::array<std::string, PRIVBOX_MAPS> maps = {
        "",          "0f ",       "0f38 ",    "0f3a ",      "VEX 0f ",
        "VEX 0f38 ", "VEX 0f3a ", "EVEX 0f ", "EVEX 0f38 ", "EVEX 0f3a "};
    if (opcode == 0) index_ += "\t/* " + maps[map] + "00 to ff */\n";
    index_ +=
        (opcode % 16 == 0 ? "\t" : "") + std::to_string(count_) + (opcode % 16 == 15 ? ",\n" : ",");
    if (opcode % 16 == 7)
      index_ += "\n\t";
    else if (opcode % 16 != 15)
      index_ += " ";
    std::set<std::string> named;
    for (const Row& row : rows) named.insert(row.mnemonics.begin(), row.mnemonics.end());
    if (rows.empty()) return;
    std::string line = "\t/* " + maps[map] + hex(opcode) + ":";
    for (const std::string& name : named) {
      if (line.size() + name.size() > 86) {
        forms_ += line + " */\n";
        line = "\t/*";
      }
      line += " " + name;
    }
    forms_ += line + " */\n";
    for (const Row& row : rows) add(row);
  }

  void print() const {
    std::puts(R"(/* SPDX-License-Identifier: GPL-2.0 OR MIT */
/*
 * The allowlist. Generated by kernel/verifier/allowlist/generate_forms.cpp: do not edit.
 *
 * The columns of a form:
 *	prefixes	any of N (none), 66, F3, F2, 66F3, 66F2
 *	W, L		the values permitted
 *	ModRM		M memory, D direct, MD either, NO none
 *	reg, rm		the values permitted, as bit sets
 *	options		letters, as in form.h
 *	immediate	its size
 *	kind
 *	reg, rm, vvvv	R reads a general register, W writes one, 8 a byte of it
 *	implicit	the other general registers written
 */
#ifndef PRIVBOX_FORMS_H
#define PRIVBOX_FORMS_H

#include "form.h"

#define PRIVBOX_FORM(p, w, l, mod, reg, rm, options, imm, kind, u0, u1, u2, implicit) {	\
	PRIVBOX_FP_##p | PRIVBOX_FW_##w | PRIVBOX_FL_##l | PRIVBOX_FM_##mod |		\
	PRIVBOX_T_REG(0) * (reg) | PRIVBOX_T_RM(0) * (rm) | PRIVBOX_FO_##options,	\
	PRIVBOX_FH_##mod, imm, PRIVBOX_KIND_##kind,					\
	{ PRIVBOX_FU_##u0, PRIVBOX_FU_##u1, PRIVBOX_FU_##u2 }, PRIVBOX_FI_##implicit }
)");
    for (const auto& [name, terms] : macros_) {
      std::string line = "#define PRIVBOX_F" + name + " (";
      for (size_t i = 0; i < terms.size(); ++i) {
        if (line.size() + terms[i].size() > 86) {
          std::printf("%s\\\n", line.c_str());
          line = "\t";
        }
        line += terms[i] + (i + 1 < terms.size() ? " | " : "");
      }
      std::printf("%s%s)\n", line.c_str(), terms.empty() ? "0" : "");
    }
    std::printf("\nPRIVBOX_LOCAL const struct privbox_form privbox_forms[] = {\n%s};\n\n",
                forms_.c_str());
    for (const auto& [name, terms] : macros_) std::printf("#undef PRIVBOX_F%s\n", name.c_str());
    std::printf("#undef PRIVBOX_FORM\n\n");
    std::printf(
        "/* An opcode's forms end where the next opcode's start. */\n"
        "PRIVBOX_LOCAL const __u16 privbox_first_form[PRIVBOX_MAPS * 256 + 1] = {\n%s\t%u,\n};\n\n"
        "#endif /* PRIVBOX_FORMS_H */\n",
        index_.c_str(), count_);
  }

 private:
  std::string define(const std::string& column, std::string name, std::vector<std::string> terms) {
    if (name.empty()) name = "_";
    macros_[column + "_" + name] = std::move(terms);
    return name;
  }

  // Names a bit set by its members, and defines the name as the union of `macro`(member).
  std::string define_set(const std::string& column, unsigned set, const std::string& macro,
                         const std::vector<std::string>& members, const std::string& separator) {
    std::string name;
    std::vector<std::string> terms;
    for (unsigned i = 0; i < members.size(); ++i) {
      if ((set >> i & 1) == 0) continue;
      name += (name.empty() ? "" : separator) + members[i];
      terms.push_back(macro.empty() ? "1 << " + std::to_string(i)
                                    : macro + "(" + std::to_string(i) + ")");
    }
    return define(column, name, terms);
  }

  std::string define_letters(const std::string& column, const std::string& name,
                             const std::string& stem, const std::map<char, std::string>& meanings) {
    std::vector<std::string> terms;
    for (const char letter : name) {
      if (letter != '_') terms.push_back(stem + meanings.at(letter));
    }
    return define(column, name, terms);
  }

  void add(const Row& row) {
    static const std::map<char, std::string> options = {
        {'l', "LOCK"},    {'x', "REX"},       {'r', "REG_8"},    {'R', "REG_16"},  {'b', "RM_8"},
        {'B', "RM_16"},   {'n', "VVVV"},      {'v', "VVVV_8"},   {'V', "VVVV_16"}, {'k', "MASK"},
        {'z', "ZEROING"}, {'c', "BROADCAST"}, {'e', "ROUNDING"}, {'i', "REX_X"}};
    static const std::map<char, std::string> uses = {
        {'R', "NAMED"}, {'W', "NAMED | PRIVBOX_USE_WRITTEN"}, {'8', "BYTE"}};
    const Effects& e = row.effects;
    std::string mod = define_set("M", row.sets[kDirect], "PRIVBOX_T_DIRECT", {"M", "D"}, "");
    if (!e.has_modrm) mod = define("M", "NO", {"PRIVBOX_FM_" + mod});
    define("H", mod, {e.has_modrm ? "1" : "0"});
    const std::vector<std::string> columns = {
        define_set("P", row.sets[kPrefix], "PRIVBOX_T_PREFIX",
                   {"N", "66", "F3", "F2", "66F3", "66F2"}, "_"),
        define_set("W", row.sets[kW], "PRIVBOX_T_W", {"W0", "W1"}, ""),
        define_set("L", row.sets[kL], "PRIVBOX_T_L", {"L0", "L1", "L2"}, ""),
        mod,
        "0x" + hex(row.sets[kReg]),
        "0x" + hex(row.sets[kRm]),
        define_letters("O", e.options, "PRIVBOX_T_", options),
        std::to_string(e.immediate),
        e.kind,
        define_letters("U", e.uses[0], "PRIVBOX_USE_", uses),
        define_letters("U", e.uses[1], "PRIVBOX_USE_", uses),
        define_letters("U", e.uses[2], "PRIVBOX_USE_", uses),
        define_set("I", e.implicit, "", {"ax", "cx", "dx", "bx", "sp", "bp", "si", "di"}, "_")};
    forms_ += "\tPRIVBOX_FORM(";
    for (const std::string& column : columns)
      forms_ += column + (&column == &columns.back() ? "),\n" : ", ");
    ++count_;
  }

  std::map<std::string, std::vector<std::string>> macros_;
  std::string forms_;
  std::string index_;
  unsigned count_ = 0;
};

}  // namespace
}  // namespace privbox::allowlist

int main() {
  privbox::allowlist::Printer printer;
  for (unsigned map = 0; map < PRIVBOX_MAPS; ++map) {
    for (unsigned opcode = 0; opcode < 256; ++opcode) {
      printer.add(map, opcode, privbox::allowlist::Opcode(map, opcode).rows());
    }
  }
  printer.print();
}
