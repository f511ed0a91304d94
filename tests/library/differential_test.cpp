// SPDX-License-Identifier: MIT
// Runs each form on the allowlist natively and translated, on random state, and compares the
// registers, flags, vector state, memory and signal. PRIVBOX_TEST_SEED picks another sample.
#include <cpuid.h>

#include <algorithm>
#include <cstring>
#include <iomanip>
#include <sstream>

#include "forms.hpp"
#include "machine.hpp"
#include "support.hpp"

namespace {

using Memory = std::array<std::uint8_t, 1024>;
alignas(64) thread_local Memory memory;  // so that an fs prefix can reach it too
alignas(64) Memory global_memory;        // within reach of rip

std::uint64_t address_of(const void* pointer) { return reinterpret_cast<std::uint64_t>(pointer); }

int number_of(ZydisRegister reg) {
  return reg >= ZYDIS_REGISTER_RAX && reg <= ZYDIS_REGISTER_R15 ? reg - ZYDIS_REGISTER_RAX : -1;
}

struct Case {
  Bytes bytes;
  MachineState state;
  std::uint64_t compared_flags;
};

// What differs from one run to the next, or shows the box.
bool is_comparable(const ZydisDecodedInstruction& in) {
  constexpr std::array kVolatile{ZYDIS_MNEMONIC_RDTSC, ZYDIS_MNEMONIC_RDTSCP, ZYDIS_MNEMONIC_RDRAND,
                                 ZYDIS_MNEMONIC_RDSEED, ZYDIS_MNEMONIC_RDPID};
  const bool reads_cs = in.mnemonic == ZYDIS_MNEMONIC_MOV && in.opcode == 0x8c;
  return std::ranges::count(kVolatile, in.mnemonic) == 0 && !reads_cs;
}

class Generator {
 public:
  explicit Generator(std::uint64_t seed) : random_(seed) {}

  Case make(const Bytes& form, CodeArena& arena) {
    Case made{vary(form, random_), random_state(), 0xd501};
    Decoded decoded{};
    decode(made.bytes, decoded);
    for (const auto& operand :
         std::span(decoded.operands).first(decoded.instruction.operand_count)) {
      if (operand.type == ZYDIS_OPERAND_TYPE_MEMORY) aim(made, decoded, operand, arena.next());
    }
    const std::uint32_t undefined = decoded.instruction.cpu_flags->undefined;
    made.compared_flags &= ~((undefined & 0xff) << 8 | (undefined >> 11 & 1));
    // fcomi and its kin clear SF, AF and OF, but not under QEMU 7.2.
    constexpr std::uint64_t kSignAuxiliaryOverflow = 0x9001;
    if (wants_ring_0() && decoded.instruction.meta.isa_ext == ZYDIS_ISA_EXT_X87 &&
        decoded.instruction.cpu_flags->modified != 0) {
      made.compared_flags &= ~kSignAuxiliaryOverflow;
    }
    Bytes code = made.bytes;
    // With the flags dead afterwards, or all but ZF, the translator picks its other guard.
    const std::uint64_t ending = random_() % 3;
    const bool defines_zero_flag = (undefined & ZYDIS_CPUFLAG_ZF) == 0;
    if (ending == 1 && defines_zero_flag) code.insert(code.end(), {0x0f, 0x94, 0xc0});  // sete al
    if (ending != 0) code.insert(code.end(), {0x39, 0xc0});  // cmp eax, eax
    made.state.pc = arena.add(code);
    return made;
  }

  // bt, bts, btr or btc of a bit within 250 bytes of its operand.
  Case make_bit_string(CodeArena& arena) {
    for (;;) {
      Bytes bytes;
      for (const std::uint8_t prefix : {0x66, 0xf0}) {
        if (random_() % 2 == 0) bytes.push_back(prefix);
      }
      const std::uint64_t rex = 0x40 | random_() % 16;
      const std::uint64_t modrm = random_() % 0xc0;
      for (const std::uint64_t byte : {rex, 0x0fUL, 0xa3 + 8 * (random_() % 4), modrm})
        bytes.push_back(byte);
      while (bytes.size() < 15) bytes.push_back(random_());
      Decoded decoded{};
      if (!decode(bytes, decoded)) continue;
      bytes.resize(decoded.instruction.length);
      const auto number = static_cast<int>((modrm >> 3 & 7) | (rex & 4) << 1);
      const auto& word = decoded.operands[0].mem;
      if (number == 4 || number == number_of(word.base) || number == number_of(word.index) ||
          word.base == ZYDIS_REGISTER_NONE) {
        continue;
      }
      Case made = make(bytes, arena);
      const std::uint64_t unused = ~0UL << (decoded.instruction.operand_width - 1) << 1;
      made.state.regs[number] = (random_() % 4000 - 2000) ^ (random_() & unused);
      return made;
    }
  }

  void fill(Memory& bytes) { std::ranges::generate(bytes, std::ref(random_)); }

 private:
  MachineState random_state() {
    MachineState state{};
    for (std::uint64_t& reg : state.regs)
      reg = random_() >> (random_() % 4 == 0 ? random_() % 64 : 0);
    state.regs[4] >>= 20;
    state.flags = random_() & 0xd501;
    unsigned low = 0;
    unsigned high = 0;
    asm volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
    std::generate(state.vectors.begin() + 32, state.vectors.begin() + 416, std::ref(random_));
    std::generate(state.vectors.begin() + 576, state.vectors.end(), std::ref(random_));
    const auto set = [&state](std::size_t at, std::uint32_t value) {
      std::memcpy(&state.vectors[at], &value, sizeof value);
    };
    set(0, 0x37f);         // x87 control
    set(4, 0x3f);          // six x87 registers in use
    set(24, 0x1f80);       // MXCSR
    set(512, low & 0xe7);  // the components present
    return state;
  }

  // Sets the registers or the displacement so that the operand lies in the test's memory.
  void aim(Case& made, const Decoded& decoded, const ZydisDecodedOperand& operand,
           std::uint64_t pc) {
    const std::uint64_t offset =
        256 + 64 * (random_() % 4) + (random_() % 8 == 0 ? random_() % 64 : 0);
    const auto& regs = made.state.regs;
    const int base = number_of(operand.mem.base);
    const int index = number_of(operand.mem.index);
    if (operand.mem.base == ZYDIS_REGISTER_RIP) {
      const auto distance = static_cast<std::uint32_t>(address_of(&global_memory[offset]) - pc -
                                                       decoded.instruction.length);
      std::memcpy(&made.bytes[decoded.instruction.raw.disp.offset], &distance, sizeof distance);
      return;
    }
    std::uint64_t target = address_of(&memory[offset]) - operand.mem.disp.value;
    if (operand.encoding != ZYDIS_OPERAND_ENCODING_MODRM_RM) {
      made.state.regs[1] %= 16;  // a string's count
    } else if (random_() % 8 == 0 && operand.mem.type == ZYDIS_MEMOP_TYPE_MEM && base != 4) {
      made.bytes.insert(made.bytes.begin(), 0x64);
      target -= address_of(__builtin_thread_pointer());
    }
    if (base < 0 || base == index) {
      if (index >= 0)
        made.state.regs[index] = target / (operand.mem.scale + (base == index ? 1 : 0));
      return;
    }
    if (index >= 0) made.state.regs[index] = random_() % 2000 - 1000;
    made.state.regs[base] = target - (index >= 0 ? regs[index] * operand.mem.scale : 0);
  }

  std::mt19937_64 random_;
};

struct Outcome {
  MachineState state;
  Memory local;
  Memory global;
  bool boxed;
};

Outcome run(const Case& test, const Memory& contents) {
  memory = global_memory = contents;
  MachineState state = test.state;
  run_machine(state);
  // The x87 unit records the address of its last instruction and operand.
  std::fill(state.vectors.begin() + 6, state.vectors.begin() + 24, 0);
  std::fill(state.vectors.begin() + 512, state.vectors.begin() + 520, 0);
  state.flags &= state.signal == 0 ? test.compared_flags : 0;
  return {state, memory, global_memory, privbox::inside()};
}

std::string difference(const Outcome& native, const Outcome& boxed) {
  // No box has a stack pointer with bit 63 set.
  if (!boxed.boxed && native.state.regs[4] >> 63 == 0) return "left the box";
  if (native.state.signal != boxed.state.signal || native.state.pc != boxed.state.pc)
    return "signal";
  if (native.state.regs != boxed.state.regs) return "registers";
  if (native.state.flags != boxed.state.flags) return "flags";
  if (native.state.vectors != boxed.state.vectors) return "vector state";
  return native.local == boxed.local && native.global == boxed.global ? "" : "memory";
}

std::string hex(const Bytes& bytes) {
  std::ostringstream text;
  for (const int byte : bytes) text << std::hex << std::setw(2) << std::setfill('0') << byte << ' ';
  return text.str();
}

TEST(Differential, EveryAllowedForm) {
  const char* seed = std::getenv("PRIVBOX_TEST_SEED");
  Generator generator(seed != nullptr ? std::strtoull(seed, nullptr, 0) : 1);
  CodeArena arena;
  int forms = 0;
  int completed = 0;
  int faulted = 0;
  int failures = 0;
  std::vector<Case> batch;
  const auto run_batch = [&] {
    arena.commit();
    Memory contents;
    generator.fill(contents);
    for (const Case& test : batch) {
      const Outcome native = run(test, contents);
      const std::string problem = difference(native, privbox::boxed<run>(test, contents));
      ++(native.state.signal == 0 ? completed : faulted);
      if (!problem.empty() && ++failures < 30) ADD_FAILURE() << hex(test.bytes) << problem;
    }
    batch.clear();
  };
  for (const Bytes& form : allowed_forms()) {
    Decoded decoded{};
    decode(form, decoded);
    if (!is_comparable(decoded.instruction)) continue;
    if (wants_ring_0() && decoded.instruction.meta.isa_ext == ZYDIS_ISA_EXT_ADOX_ADCX) {
      std::printf("skipped %s: under QEMU 7.2 it can leave the trap flag set\n", hex(form).c_str());
      continue;
    }
    ++forms;
    const bool general = decoded.instruction.encoding == ZYDIS_INSTRUCTION_ENCODING_LEGACY;
    // The twin runs the same bytes, so emulation, which is slow, gets by with a part.
    const int emulated = general || forms % 16 == 0 ? 1 : 0;
    const int variants = wants_ring_0() ? emulated : general ? 24 : 4;
    for (int variant = 0; variant < variants; ++variant)
      batch.push_back(generator.make(form, arena));
    if (batch.size() > 500) run_batch();
  }
  run_batch();
  std::printf("%d forms: %d cases ran to their end, %d raised a signal\n", forms, completed,
              faulted);
  EXPECT_GT(forms, 5000);
  EXPECT_GT(completed, faulted);
  EXPECT_EQ(failures, 0);
}

TEST(Differential, BitStrings) {
  Generator generator(1);
  CodeArena arena;
  std::vector<Case> cases(wants_ring_0() ? 200 : 2000);
  for (Case& test : cases) test = generator.make_bit_string(arena);
  arena.commit();
  Memory contents;
  generator.fill(contents);
  std::size_t completed = 0;
  for (const Case& test : cases) {
    const Outcome native = run(test, contents);
    ASSERT_EQ(difference(native, privbox::boxed<run>(test, contents)), "") << hex(test.bytes);
    completed += native.state.signal == 0 ? 1 : 0;
  }
  EXPECT_GT(completed, cases.size() * 9 / 10);
}

}  // namespace
