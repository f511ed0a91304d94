// SPDX-License-Identifier: MIT
// Code that reaches the kernel without passing this library could overtake a held write. A process
// that has any is not batched.
#include <Zydis/Zydis.h>
#include <dlfcn.h>
#include <link.h>
#include <unwind.h>

#include "batching.hpp"

namespace privbox::preload {
namespace {

bool is_trusted(std::string_view path) {
  const std::string_view name = path.substr(path.rfind('/') + 1);
  return name == "libc.so.6" || name.starts_with("ld-linux") || name.starts_with("linux-vdso") ||
         name == "libprivbox-run.so" || name == "libprivbox-batch.so";
}

constinit ZydisDecoder decoder{};
constinit bool has_decoder = false;

// It loads Zydis, which a later chroot or filter could forbid.
[[gnu::constructor]] void make_decoder() {
  has_decoder =
      ZYAN_SUCCESS(ZydisDecoderInit(&decoder, ZYDIS_MACHINE_MODE_LONG_64, ZYDIS_STACK_WIDTH_64)) &&
      ZYAN_SUCCESS(ZydisDecoderEnableMode(&decoder, ZYDIS_DECODER_MODE_MINIMAL, ZYAN_TRUE));
}

// The two bytes are mostly part of something else, so their function is decoded from its start.
bool is_system_call(const char* bytes, const char* segment) {
  const char* at = static_cast<char*>(_Unwind_FindEnclosingFunction(const_cast<char*>(bytes + 1)));
  if (at == nullptr) {
    // Data, or assembly with no unwind table, which would have put a small number in eax.
    const std::string_view before(bytes - std::min<std::ptrdiff_t>(bytes - segment, 32), bytes);
    for (std::size_t index = 0; index + 5 <= before.size(); ++index) {
      const bool loads_eax = before[index] == '\xb8' || before.substr(index, 2) == "\xc7\xc0";
      const std::size_t number = index + (before[index] == '\xb8' ? 1 : 2);
      if (loads_eax && peek<u32>(address_of(before.data() + number)) < 512) return true;
    }
    return false;
  }
  if (!has_decoder) return true;
  ZydisDecodedInstruction found;
  while (at < bytes && ZYAN_SUCCESS(ZydisDecoderDecodeInstruction(&decoder, nullptr, at,
                                                                  bytes + 2 - at, &found))) {
    at += found.length;
  }
  return at == bytes;
}

bool makes_system_calls(const dl_phdr_info& object) {
  constexpr std::string_view kInstruction = "\x0f\x05";
  for (const ElfW(Phdr) & segment : std::span(object.dlpi_phdr, object.dlpi_phnum)) {
    if (segment.p_type != PT_LOAD || (~segment.p_flags & (PF_X | PF_R)) != 0) continue;
    const char* start = pointer_to<char>(object.dlpi_addr + segment.p_vaddr);
    const char* end = start + segment.p_filesz;
    for (const char* at = start; at < end; ++at) {
      at = static_cast<char*>(memmem(at, end - at, kInstruction.data(), kInstruction.size()));
      if (at == nullptr) break;
      if (is_system_call(at, start)) return true;
    }
  }
  return false;
}

constinit std::atomic<u64> loads_checked;

// From a thread's dlopen to its next dlsym.
constinit thread_local bool is_loading [[gnu::tls_model("initial-exec")]] = false;

struct Search {
  u64 loads;
  std::array<char, 256> culprit;
};

Search search_new_code() {
  Search search;
  search.culprit[0] = '\0';
  dl_iterate_phdr(
      [](dl_phdr_info* object, std::size_t, void* data) {
        auto& state = *static_cast<Search*>(data);
        state.loads = object->dlpi_adds;
        if (state.loads == loads_checked) return 1;
        if (is_trusted(object->dlpi_name) || !makes_system_calls(*object)) return 0;
        Writer(state.culprit.data(), state.culprit.size())
            << (*object->dlpi_name != '\0' ? object->dlpi_name : "it");
        return 1;
      },
      &search);
  return search;
}

void conclude(const Search& search) {
  if (search.culprit[0] != '\0') {
    end_batching(Text<512>(search.culprit.data(), " makes system calls without glibc").data());
  }
  if (loads_checked != search.loads) loads_checked = search.loads;
}

void before_load(const Call& call) {
  if ((call.arguments[1] & RTLD_DEEPBIND) != 0) end_batching("it loads code with RTLD_DEEPBIND");
  // Nothing more is held before the next turn, which checks the new code.
  deliver_everything();
  is_loading = true;
}

// Another thread may have begun a turn during the load, and seen the code half loaded or not at
// all.
void after_load() {
  constexpr u64 kNoCount = ~u64{0};
  if (loads_checked != 0) loads_checked = kNoCount;
  deliver_everything();
}

void before_lookup(const Call& call) {
  // clang-format off
  constexpr auto kWriters = std::to_array<std::string_view>({
      "write", "__write", "writev", "pwritev2", "pwritev64v2", "send", "__send", "sendto",
      "sendmsg", "sendmmsg", "sendfile", "sendfile64", "splice", "close", "__close", "close_range",
      "closefrom", "shutdown", "dup", "dup2", "dup3", "fcntl", "fcntl64", "fdopen", "dprintf",
      "vdprintf", "syscall"});
  // clang-format on
  if (std::exchange(is_loading, false)) after_load();
  const char* name = call.pointer<const char>(1);
  if (call.pointer<void>(0) == RTLD_DEFAULT || name == nullptr) return;
  if (std::ranges::find(kWriters, name) == kWriters.end()) return;
  Dl_info caller{};
  if (dladdr(call.caller, &caller) != 0 && is_trusted(caller.dli_fname)) return;
  end_batching(Text<128>("it looks up glibc's ", name, " by itself").data());
}

}  // namespace

void check_first_code() {
  if (loads_checked == 0) conclude(search_new_code());
}

// The loader's lock would stay taken in the child of a fork, or after a handler's jump. A fork
// waits for the loop's lock, and so do handlers.
void check_new_code(Loop& loop) {
  std::unique_lock locked(loop);
  if (forks_under_way != 0) return loop.stop_holding();
  const Search search = search_new_code();
  if (search.culprit[0] != '\0') loop.stop_holding();
  locked.unlock();
  conclude(search);
}

PRIVBOX_BEFORE(dlopen, before_load(call))
PRIVBOX_BEFORE(dlmopen, end_batching("it loads code with dlmopen"))
PRIVBOX_BEFORE(dlsym, before_lookup(call))

}  // namespace privbox::preload
