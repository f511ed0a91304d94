# SPDX-License-Identifier: MIT
"""What the public headers, and a boxed program, add to a user's names."""

import re
import subprocess
import unittest

from harness.common import ROOT, built
from harness.launcher import output_of

INCLUDE = ROOT / "include"
HEADERS = sorted(path.relative_to(INCLUDE) for path in INCLUDE.rglob("*.h*"))
C_HEADERS = [header for header in HEADERS if header.suffix == ".h"]
# Those of Qt, X11, curses, the kernel's style and everybody's util.h.
MACROS = """emit slots signals foreach forever None Status Bool True False Success Always OK ERR
    TRUE FALSE DEBUG ERROR LOG CHECK FREE PAGE_SIZE VERSION""".split()
FUNCTION_MACROS = "MIN MAX ASSERT ARRAY_SIZE BIT ROUND_UP container_of likely unlikely".split()
TYPES = """u8 u16 u32 u64 i32 i64 byte word Address Block Box Buffer Bytes Code Context Domain Error
    Frame Handler Hex Image Label Lock Log Loop Mode Object Process Range Reg Region Result Runtime
    Socket Span Stats Text Thread Value Vector Writer base batch detail domain jit monitor vault
    x86""".split()
FUNCTIONS = "address_of complain context fail peek pointer_to round_up system_call tag".split()
USERS_NAMES = "".join(
    [f"typedef struct users_{name} {name};\n" for name in TYPES]
    + [f"extern int {name};\n" for name in FUNCTIONS]
    + [f"#define {name} 14 @\n" for name in MACROS]
    + [f"#define {name}(...) 14 @\n" for name in FUNCTION_MACROS]
)
STILL_THE_USERS = "".join(f"#ifndef {name}\n#error {name}\n#endif\n" for name in MACROS)


def including(headers):
    return "".join(f"#include <{header}>\n" for header in headers)


def run_compiler(source, *command):
    flags = ["-Wall", "-Wextra", "-Werror", f"-I{INCLUDE}", "-"]
    return subprocess.run(
        [*command, *flags], input=source, text=True, capture_output=True, check=False
    )


CXX = ("g++", "-std=c++20", "-xc++")


class Headers(unittest.TestCase):
    def assert_compiles(self, source, *compiler):
        result = run_compiler(source, *compiler, "-fsyntax-only")
        self.assertEqual(result.returncode, 0, result.stderr[:3000])

    def test_common_names_before_each_header(self):
        for header in HEADERS:
            with self.subTest(header):
                self.assert_compiles(USERS_NAMES + including([header]) + STILL_THE_USERS, *CXX)

    def test_common_names_after_every_header(self):
        self.assert_compiles(including(HEADERS) + USERS_NAMES, *CXX)

    def test_common_names_around_the_c_headers(self):
        headers = including(C_HEADERS)
        for source in (USERS_NAMES + headers + STILL_THE_USERS, headers + USERS_NAMES):
            self.assert_compiles(source, "gcc", "-xc")

    def test_our_macros_have_our_prefix(self):
        ours, file = set(), ""
        for line in run_compiler(including(HEADERS), *CXX, "-E", "-dD").stdout.splitlines():
            if marker := re.match(r'# \d+ "(.*)"', line):
                file = marker[1]
            elif (defined := re.match(r"#define (\w+)", line)) and file.startswith(str(ROOT)):
                ours.add(defined[1])
        left = run_compiler(including(HEADERS), *CXX, "-E", "-dM").stdout
        ours &= set(re.findall(r"^#define (\w+)", left, re.M))
        self.assertIn("PRIVBOX_MARKER", ours)
        # The manual shows the C interface's, and a guard's name is the implementation's.
        shown = "PRIVBOX_|PRIVCALL_|privcall$|privbox_(load|invoke|outside)$|_UAPI_"
        self.assertEqual([name for name in ours if not re.match(shown, name)], [])

    def test_the_verifier_is_not_in_the_global_namespace(self):
        names = "privbox_verify privbox_forms privbox_image PRIVBOX_ACCEPTED".split()
        taken = "".join(f"namespace {name} {{}}\n" for name in names)
        headers = including(["privbox/verify.hpp", "privbox/support.hpp"])
        self.assert_compiles(headers + taken, *CXX)

    def test_a_boxed_program_exports_what_the_manual_lists(self):
        section = (ROOT / "docs/library.md").read_text().partition("## Exported symbols")[2]
        listed = set(re.findall(r"`(\w+)`", section.partition("\n## ")[0]))
        header_only = listed - {"privbox_module_services_1"}
        for example, expected in {"hello": header_only, "echo-c": listed}.items():
            with self.subTest(example):
                command = ["nm", "--dynamic", "--defined-only", built(f"bin/example-{example}")]
                symbols = [line.split()[-1] for line in output_of(command).decode().splitlines()]
                # One with a version is a library's variable, of which the program holds the copy.
                self.assertEqual({name for name in symbols if "@" not in name}, expected)
