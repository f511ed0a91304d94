// SPDX-License-Identifier: MIT
// Zydis, loaded apart and only when it is needed. Linked, it would join the program's global
// scope, and displace the Zydis of another version that a plug-in brings.
#include <Zydis/Zydis.h>
#include <dlfcn.h>

#include "../../base/system.hpp"
#include "next.hpp"

[[gnu::weak]] void any_sanitizer() asm("__sanitizer_print_stack_trace");

namespace {

struct Functions {
  decltype(&ZydisDecoderInit) init;
  decltype(&ZydisDecoderEnableMode) enable_mode;
  decltype(&ZydisDecoderDecodeInstruction) decode_instruction;
  decltype(&ZydisDecoderDecodeOperands) decode_operands;
  decltype(&ZydisEncoderEncodeInstruction) encode;
  decltype(&ZydisRegisterEncode) encode_register;
};

template <class Function>
void find(void* library, const char* name, Function*& function) {
  function = reinterpret_cast<Function*>(dlsym(library, name));
}

Functions load() {
  const privbox::base::Text<32> name("libZydis.so.", ZYDIS_VERSION_MAJOR(ZYDIS_VERSION), '.',
                                     ZYDIS_VERSION_MINOR(ZYDIS_VERSION));
  Functions found{};
  // A sanitizer ends the process at a deep binding.
  const int binding = any_sanitizer != nullptr ? 0 : RTLD_DEEPBIND;
  // Past a sanitizer's that is linked in and shows no such name, and past the batching library's.
  const auto open = reinterpret_cast<decltype(&dlopen)>(privbox::preload::find_next("dlopen"));
  void* library = open(name.data(), RTLD_NOW | RTLD_LOCAL | binding);
  if (library == nullptr) {
    privbox::base::complain("cannot load Zydis: ", dlerror(), ".");
    return found;
  }
  find(library, "ZydisDecoderInit", found.init);
  find(library, "ZydisDecoderEnableMode", found.enable_mode);
  find(library, "ZydisDecoderDecodeInstruction", found.decode_instruction);
  find(library, "ZydisDecoderDecodeOperands", found.decode_operands);
  find(library, "ZydisEncoderEncodeInstruction", found.encode);
  find(library, "ZydisRegisterEncode", found.encode_register);
  return found;
}

// Without it the runtime cannot write its doors, and so does not start.
const Functions& zydis() {
  static const Functions functions = load();
  return functions;
}

template <class... Parameters>
ZyanStatus call(ZyanStatus (*function)(Parameters...), auto... arguments) {
  return function != nullptr ? function(arguments...) : ZYAN_STATUS_FAILED;
}

}  // namespace

ZyanStatus ZydisDecoderInit(ZydisDecoder* decoder, ZydisMachineMode machine_mode,
                            ZydisStackWidth stack_width) {
  return call(zydis().init, decoder, machine_mode, stack_width);
}

ZyanStatus ZydisDecoderEnableMode(ZydisDecoder* decoder, ZydisDecoderMode mode, ZyanBool enabled) {
  return call(zydis().enable_mode, decoder, mode, enabled);
}

ZyanStatus ZydisDecoderDecodeInstruction(const ZydisDecoder* decoder, ZydisDecoderContext* context,
                                         const void* buffer, ZyanUSize length,
                                         ZydisDecodedInstruction* instruction) {
  return call(zydis().decode_instruction, decoder, context, buffer, length, instruction);
}

ZyanStatus ZydisDecoderDecodeOperands(const ZydisDecoder* decoder,
                                      const ZydisDecoderContext* context,
                                      const ZydisDecodedInstruction* instruction,
                                      ZydisDecodedOperand* operands, ZyanU8 operand_count) {
  return call(zydis().decode_operands, decoder, context, instruction, operands, operand_count);
}

ZyanStatus ZydisEncoderEncodeInstruction(const ZydisEncoderRequest* request, void* buffer,
                                         ZyanUSize* length) {
  return call(zydis().encode, request, buffer, length);
}

ZydisRegister ZydisRegisterEncode(ZydisRegisterClass register_class, ZyanU8 id) {
  const auto encode = zydis().encode_register;
  return encode != nullptr ? encode(register_class, id) : ZYDIS_REGISTER_NONE;
}
