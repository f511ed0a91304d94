// SPDX-License-Identifier: MIT
// The least runtime that can use the kernel's ABI: a twin, an assembler and a way in and out.
#pragma once

#include <asmjit/x86.h>

#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "kernel/abi/privbox.h"

namespace harness {

constexpr uint64_t ring0_cs = 0x10;
constexpr uint64_t ring3_cs = 0x33;
constexpr uint64_t flag_tf = 0x100;
constexpr uint64_t flag_df = 0x400;
constexpr uint64_t flag_nt = 0x4000;
constexpr uint64_t flag_ac = 0x40000;

// doors.S relies on this order.
struct Registers {
  uint64_t rax = 0, rcx = 0, rdx = 0, rbx = 0, rsp = 0, rbp = 0, rsi = 0, rdi = 0;
  uint64_t r8 = 0, r9 = 0, r10 = 0, r11 = 0, r12 = 0, r13 = 0, r14 = 0, r15 = 0;
  uint64_t flags = 0x202;
};

// The registers at PRIVBOX_LEAVE, or why the invoke failed.
struct Exit : Registers {
  long error = 0;
};

struct Result {
  int error = 0;
  std::string reason;
  uint32_t offset = 0;
};

using Bytes = std::vector<uint8_t>;

template <typename T>
uint64_t address(T* pointer) {
  return reinterpret_cast<uint64_t>(pointer);
}

// arch_prctl(), returning -errno.
long control(int option, uint64_t argument);
Result create(uint64_t twin, uint32_t abi_version = PRIVBOX_ABI_VERSION, uint32_t flags = 0);
Result load(uint64_t image, uint64_t size, uint32_t flags = 0);
privbox_counts counts();
Bytes make_image(uint32_t start, Bytes code, std::span<const privbox_slot> slots = {},
                 uint32_t flags = 0);

// An assembler that knows where its code will lie, and the sandbox's sequences.
class Code : public asmjit::x86::Assembler {
 public:
  explicit Code(uint32_t start);
  [[nodiscard]] uint32_t here() const { return start_ + offset(); }
  [[nodiscard]] Bytes image() const;

  void bytes(const Bytes& raw) { embed(raw.data(), raw.size()); }
  uint32_t entry();
  void slot(uint32_t index, uint32_t target) { slots_.push_back({index, target}); }
  void reset_slots() { flags_ = PRIVBOX_IMAGE_RESET; }
  void landing(const asmjit::Label& label);
  void dispatch();
  void jump_to(uint32_t target) { relative({0xe9}, target); }
  void call_to(uint32_t target) { relative({0xe8}, target); }
  void side_exit() { jump_to(PRIVBOX_LEAVE); }
  void system_call(uint32_t number);
  // The one form of mov that makes a register safe.
  void constant(const asmjit::x86::Gp& reg, uint64_t value) { long_().mov(reg, value); }
  void mask(const asmjit::x86::Gp& to, const asmjit::x86::Gp& from);
  void read_cs(const asmjit::x86::Gp& to) { mov(to.r32(), asmjit::x86::cs); }
  // Loops until the 32 bits at the flag are not 0. Uses rax.
  void spin_until(const volatile void* flag);
  // Uses rax.
  void store(volatile void* to, int32_t value);

 private:
  void relative(const Bytes& opcode, uint32_t target);

  asmjit::CodeHolder holder_;
  uint32_t start_;
  uint32_t flags_ = 0;
  std::vector<privbox_slot> slots_;
};

using Writer = std::function<void(Code&)>;

// Creates the process's box. Throws where a test cannot go on.
class Box {
 public:
  Box();
  [[nodiscard]] uint64_t twin() const { return address(twin_); }
  [[nodiscard]] uint32_t end() const { return end_; }

  Result try_load(const Bytes& image);
  // Loads an entry, the writer's code, `mov r15d, cs` and a side exit. Returns the entry.
  Result try_add(const Writer& write);
  uint32_t add(const Writer& write);

  // rsp, and r9 and r10 unless set, point at memory of the calling thread.
  [[nodiscard]] static Exit run(uint64_t entry, const Registers& registers = {});
  [[nodiscard]] Exit run_in_twin(uint32_t entry, const Registers& registers = {}) const;
  Exit run(const Writer& write, const Registers& registers = {}) {
    return run(add(write), registers);
  }

 private:
  uint8_t* twin_;
  uint32_t end_ = PRIVBOX_CODE;
};

std::string read_file(const std::string& path);
void write_file(const std::string& path, const std::string& text);

Bytes audit_message(uint16_t type, const void* payload, size_t size);
// Through a socket of NETLINK_AUDIT. With `daemon` 0 the records go to the kernel's log.
void set_audit(int link, bool enabled, uint32_t daemon);

}  // namespace harness
