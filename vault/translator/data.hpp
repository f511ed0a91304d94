// SPDX-License-Identifier: MIT
// Translates the instructions that do not branch.
#pragma once

#include "assembler.hpp"

namespace privbox::vault {

// Emits an instruction with its accesses kept in the window.
// An immediate stays in the last bytes emitted, unless the operand is fs:[register].
void translate_data(Assembler& out, const Instruction& instruction);

// Loads the operand of an indirect branch.
void load_branch_target(Assembler& out, const Instruction& branch, ZydisRegister into);

// Emits a plain instruction of the translator's own in the same way.
void translate_data(Assembler& out, ZydisMnemonic mnemonic,
                    std::initializer_list<Operand> operands);

}  // namespace privbox::vault
