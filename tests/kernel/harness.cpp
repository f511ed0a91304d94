// SPDX-License-Identifier: MIT
#include "harness.hpp"

#include <linux/audit.h>
#include <linux/netlink.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdio>
#include <cstring>
#include <fstream>
#include <sstream>
#include <stdexcept>

struct Crossing {
  harness::Registers registers;
  long error = 0;
  uint64_t host_sp = 0;
  uint64_t twin_entry = 0;
  uint64_t leave = 0;
};

extern "C" {
thread_local Crossing harness_crossing;
void harness_enter();
extern const uint8_t harness_doors[];
}

namespace harness {
namespace {

// Signal frames go below the return stack, and a test's forged frame above it.
constexpr size_t stack_size = 0x10000;
thread_local std::array<uint8_t, stack_size + 2UL * PRIVBOX_PAGE> thread_stack;
thread_local std::array<uint64_t, 512> thread_memory;
uint64_t current_twin = 0;

Exit cross(Registers registers, uint64_t twin_entry) {
  const size_t misalignment = address(thread_stack.data()) % PRIVBOX_PAGE;
  uint8_t* floor = &thread_stack[stack_size - misalignment + PRIVBOX_STACK_FLOOR];
  const uint64_t empty = current_twin + PRIVBOX_EMPTY;
  std::memcpy(floor, &empty, sizeof empty);
  registers.rsp = address(floor);
  if (registers.r9 == 0) registers.r9 = address(thread_memory.data());
  if (registers.r10 == 0) registers.r10 = address(&thread_memory[256]);
  harness_crossing = {.registers = registers, .twin_entry = twin_entry};
  harness_enter();
  return {harness_crossing.registers, harness_crossing.error};
}

struct ThrowOnError : asmjit::ErrorHandler {
  void handleError(asmjit::Error /*error*/, const char* message,
                   asmjit::BaseEmitter* /*origin*/) override {
    throw std::runtime_error(message);
  }
};
ThrowOnError throw_on_error;

}  // namespace

long control(int option, uint64_t argument) {
  const long result = syscall(SYS_arch_prctl, option, argument);
  return result < 0 ? -errno : result;
}

Result create(uint64_t twin, uint32_t abi_version, uint32_t flags) {
  privbox_create_args args{abi_version, flags, twin, {}};
  const long result = control(ARCH_PRIVBOX_CREATE, address(&args));
  return {static_cast<int>(-result), args.reason};
}

Result load(uint64_t image, uint64_t size, uint32_t flags) {
  privbox_load_args args{image, size, 0, flags, {}};
  const long result = control(ARCH_PRIVBOX_LOAD, address(&args));
  return {static_cast<int>(-result), args.reason, args.offset};
}

privbox_counts counts() {
  privbox_counts result{};
  if (control(ARCH_PRIVBOX_COUNTS, address(&result)) != 0) throw std::runtime_error("no counts");
  return result;
}

Bytes make_image(uint32_t start, Bytes code, std::span<const privbox_slot> slots, uint32_t flags) {
  if (code.size() % 2 != 0) code.push_back(0x90);
  if (!code.empty()) {
    do {
      code.insert(code.end(), {0x0f, 0x0b});
    } while (code.size() % PRIVBOX_PAGE != 0);
  }
  const privbox_image header{PRIVBOX_IMAGE_MAGIC,
                             PRIVBOX_IMAGE_VERSION,
                             start,
                             static_cast<uint32_t>(code.size()),
                             static_cast<uint32_t>(slots.size()),
                             flags};
  Bytes image(sizeof header + code.size() + slots.size_bytes());
  std::memcpy(image.data(), &header, sizeof header);
  auto after_code = std::copy(code.begin(), code.end(), image.begin() + sizeof header);
  std::copy_n(reinterpret_cast<const uint8_t*>(slots.data()), slots.size_bytes(), after_code);
  return image;
}

Code::Code(uint32_t start) : start_(start) {
  holder_.init(asmjit::Environment::host());
  holder_.setErrorHandler(&throw_on_error);
  holder_.attach(this);
}

Bytes Code::image() const {
  return make_image(start_, {bufferData(), bufferData() + offset()}, slots_, flags_);
}

uint32_t Code::entry() {
  const uint32_t at = here();
  endbr64();
  return at;
}

void Code::landing(const asmjit::Label& label) {
  bind(label);
  bytes({0x48, 0x81, 0xcc, 0x00, 0x08, 0x00, 0x00});
}

void Code::dispatch() {
  relative({0x41, 0x0f, 0xb7, 0xcb, 0x4c, 0x8d, 0x1d}, PRIVBOX_TABLE);
  bytes({0x41, 0xff, 0x24, 0xcb});
}

void Code::system_call(uint32_t number) {
  mov(asmjit::x86::eax, number);
  call_to(PRIVBOX_GATE);
}

void Code::mask(const asmjit::x86::Gp& to, const asmjit::x86::Gp& from) {
  lea(to, asmjit::x86::ptr(from, from));
  rorx(to, to, 1);
}

void Code::spin_until(const volatile void* flag) {
  const asmjit::Label again = newLabel();
  bind(again);
  constant(asmjit::x86::rax, address(flag));
  cmp(asmjit::x86::dword_ptr(asmjit::x86::rax), 0);
  je(again);
}

void Code::store(volatile void* to, int32_t value) {
  constant(asmjit::x86::rax, address(to));
  mov(asmjit::x86::dword_ptr(asmjit::x86::rax), value);
}

void Code::relative(const Bytes& opcode, uint32_t target) {
  bytes(opcode);
  embedUInt32(target - here() - 4);
}

Box::Box()
    : twin_(static_cast<uint8_t*>(mmap(nullptr, PRIVBOX_SIZE, PROT_READ | PROT_WRITE | PROT_EXEC,
                                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0))) {
  if (twin_ == MAP_FAILED) throw std::runtime_error("cannot map a twin");
  const Result result = create(twin());
  if (result.error != 0) {
    munmap(twin_, PRIVBOX_SIZE);
    throw std::runtime_error("cannot create a box: " + result.reason);
  }
  current_twin = twin();
  std::fill_n(reinterpret_cast<uint64_t*>(twin_), PRIVBOX_SLOTS, twin() + PRIVBOX_LEAVE);
  std::memcpy(twin_ + PRIVBOX_DOORS, harness_doors, PRIVBOX_PAGE);
}

Result Box::try_load(const Bytes& image) {
  const auto* header = reinterpret_cast<const privbox_image*>(image.data());
  const uint8_t* code = image.data() + sizeof *header;
  // The twin comes first: once the kernel has the image, a thread may fall into its copy.
  const size_t room = std::min<size_t>(image.size() - sizeof *header, PRIVBOX_SIZE - end_);
  std::memcpy(twin_ + end_, code, std::min<size_t>(header->code_size, room));
  Result result = load(address(image.data()), image.size());
  if (result.error != 0) return result;
  end_ += header->code_size;
  auto* table = reinterpret_cast<uint64_t*>(twin_);
  if (header->flags != 0) std::fill_n(table, PRIVBOX_EMPTY_SLOT, twin() + PRIVBOX_LEAVE);
  const auto* slots = reinterpret_cast<const privbox_slot*>(code + header->code_size);
  for (const privbox_slot& slot : std::span(slots, header->slot_count)) {
    table[slot.index] = twin() + slot.entry;
  }
  return result;
}

Result Box::try_add(const Writer& write) {
  Code code(end_);
  code.entry();
  write(code);
  code.read_cs(asmjit::x86::r15);
  code.side_exit();
  return try_load(code.image());
}

uint32_t Box::add(const Writer& write) {
  const uint32_t entry = end_;
  const Result result = try_add(write);
  if (result.error != 0) {
    throw std::runtime_error("refused at +" + std::to_string(result.offset) + ": " + result.reason);
  }
  return entry;
}

Exit Box::run(uint64_t entry, const Registers& registers) {
  Registers call = registers;
  call.rax = SYS_arch_prctl;
  call.rdi = ARCH_PRIVBOX_INVOKE;
  call.rsi = entry;
  return cross(call, 0);
}

Exit Box::run_in_twin(uint32_t entry, const Registers& registers) const {
  return cross(registers, twin() + entry);
}

std::string read_file(const std::string& path) {
  const std::ifstream file(path);
  if (!file) throw std::runtime_error("cannot read " + path);
  std::ostringstream text;
  text << file.rdbuf();
  return text.str();
}

void write_file(const std::string& path, const std::string& text) {
  std::ofstream file(path);
  if (!(file << text << std::flush)) throw std::runtime_error("cannot write " + path);
}

Bytes audit_message(uint16_t type, const void* payload, size_t size) {
  Bytes message(NLMSG_SPACE(size));
  const nlmsghdr header{static_cast<uint32_t>(message.size()), type, NLM_F_REQUEST, 0, 0};
  std::memcpy(message.data(), &header, sizeof header);
  std::memcpy(&message[NLMSG_HDRLEN], payload, size);
  return message;
}

void set_audit(int link, bool enabled, uint32_t daemon) {
  audit_status status{};
  status.mask = AUDIT_STATUS_ENABLED | AUDIT_STATUS_PID;
  status.enabled = enabled ? 1 : 0;
  status.pid = daemon;
  const Bytes message = audit_message(AUDIT_SET, &status, sizeof status);
  if (write(link, message.data(), message.size()) < 0) std::perror("audit");
}

}  // namespace harness
