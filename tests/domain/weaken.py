# SPDX-License-Identifier: MIT
"""weaken.py SOURCE COPY: copies the monitor, and gives each defence a switch from switches.hpp."""

import re
import sys
from pathlib import Path

# A file, some code that it has exactly once, and what takes its place, with @ for that code.
CHANGES = [
    ("core/keys.hpp", "#pragma once", '@\n#include "switches.hpp"'),
    (
        "start/takeover.hpp",
        "system_call(SYS_prctl, PR_SET_DUMPABLE, 0);",
        """tag(address_of(&switches), sizeof switches, kReadWrite, anchor.keys.constants);
        if (!is_off(Protection::undumpable)) @""",
    ),
    (
        "core/gate_code.hpp",
        "wrpkru THREAD_NUMBER shl $View.shift, %rcx",
        """wrpkru
        testb $1, switches(%rip); jnz 8f
        testb $2, switches(%rip); jz 7f
        cmp %fs:0x800, %eax; je 8f  # where the paper keeps the rights
        7: THREAD_NUMBER
        shl $View.shift, %rcx""",
    ),
    ("core/gate_code.hpp", "cmp View.rights(%rcx), %eax jne privbox_domain_refuse", "@\n8:"),
    ("core/code/install.hpp", "bool clean() {", "@ if (is_off(Protection::scan)) return true;"),
    (
        "start/host_code.hpp",
        "Range code, const char* name, Error& error) {",
        "@ if (is_off(Protection::scan)) return 0;",
    ),
    (
        "start/constants.hpp",
        "if (data->kind != Region::plain",
        "@ || is_off(Protection::sections)",
    ),
    (
        "rules/memory.hpp",
        "const bool code = (protection & PROT_EXEC) != 0",
        "@ && !is_off(Protection::code_copy)",
    ),
    (
        "rules/paths.hpp",
        "int descriptor, bool writes) {",
        "@ if (is_off(Protection::file_check)) return true;",
    ),
    (
        "rules/paths.hpp",
        "RESOLVE_NO_MAGICLINKS};",
        "@ if (is_off(Protection::file_check)) how.resolve = 0;",
    ),
    (
        "loop/answers.hpp",
        "filtered_call().freeze_text(asked.theirs);",
        """@ if (is_off(Protection::freeze) && frozen >= 0)
        return shown(frozen, asked.to, std::strlen(pointer_to<char>(frozen)) + 1), asked.theirs;""",
    ),
    (
        "core/access.hpp",
        "if (size == 0) return 0;",
        """@\n  if (is_off(Protection::caller_rights))
        return thread.view->rights = 0, size - borrow_copy(&thread, to, from, size);""",
    ),
    (
        "loop/filters.hpp",
        "return run_filter(next, filter); } }",
        "@ if (is_off(Protection::nesting)) break;",
    ),
    (
        "start/twin.hpp",
        "u64 address, u64 at = 0) {",
        "@ if (is_off(Protection::twin)) return size;",
    ),
    ("start/twin.hpp", "greet_other_threads();", "if (!is_off(Protection::renewal)) @"),
    (
        "core/domains.hpp",
        "domain.rights = ~cleared;",
        "if (is_off(Protection::vault_mark)) cleared |= no_write(0);\n@",
    ),
    ("core/descriptors.hpp", "domain_.is_host()", "@ || is_off(Protection::descriptors)"),
    # The delegate loses the number of a 32-bit call, so the tests repeat it in rsi.
    (
        "loop/loop.hpp",
        "if (in_domain && info.si_signo == SIGSEGV && info.si_code == SEGV_PKUERR",
        """if (is_call && is_off(Protection::foreign_abi)) {
          u64* regs = frame.context.regs;
          regs[REG_RAX] = regs[REG_RSI];
          asm volatile("int $0x80" : "+a"(regs[REG_RAX]) : "b"(regs[REG_RBX]) : "memory");
          return;
        } @""",
    ),
    (
        "rules/table.hpp",
        "inline i64 apply_rules(Call& call) {",
        "@ if (switches.unguarded[call.number]) return call.impersonate();",
    ),
    (
        "loop/loop.hpp",
        "if (call.number == SYS_rt_sigreturn) return",
        """if (call.number == SYS_rt_sigreturn && switches.unguarded[call.number]) {
          asm volatile("mov %0, %%rsp; syscall" : : "r"(regs[REG_RSP]), "a"(SYS_rt_sigreturn));
        } @""",
    ),
]


def changed(name: str, text: str, old: str, new: str) -> str:
    found = list(re.finditer(r"\s+".join(map(re.escape, old.split())), text))
    if len(found) != 1:
        sys.exit(f"domain/{name} has `{old}` {len(found)} times. Bring {__file__} up to date.")
    return text[: found[0].start()] + new.replace("@", found[0][0]) + text[found[0].end() :]


def main(source: Path, copy: Path) -> None:
    texts = {
        str(path.relative_to(source / "domain")): path.read_text()
        for path in (source / "domain").rglob("*.[ch]pp")
    }
    for name, old, new in CHANGES:
        texts[name] = changed(name, texts[name], old, new)
    for name, text in texts.items():
        path = copy / "domain" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    for neighbour in "base", "kernel":
        (copy / neighbour).unlink(missing_ok=True)
        (copy / neighbour).symlink_to(source / neighbour)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
