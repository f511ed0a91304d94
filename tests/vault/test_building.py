# SPDX-License-Identifier: MIT
"""Building vaults as a user would, and what the compilers and the translator say to misuse."""

import ctypes
import subprocess
import tempfile
import unittest
from pathlib import Path

from harness.common import BUILD, ROOT, built

SYS_ARCH_PRCTL = 158
ARCH_PRIVBOX_VAULT_STATUS = 0x7010

MISUSES = {
    "c": {
        "PRIVCALL_DEFINE(0, const char*, text) { return *text; }": "privbox_user_ptr",
        "PRIVCALL_DEFINE(0, _Bool, flag) { return flag; }": "must be an integer",
        "PRIVCALL_DEFINE(1024) { return 0; }": "from 0 to 1023",
        "long f(void) { return privcall(0, 1, 2, 3, 4, 5, 6, 7); }": "six_arguments_at_most",
    },
    "c++": {
        "Call<0, int(const char*)> call;": "write std::span<const T>",
        "Call<0, int(std::string_view)> call;": "write std::span<const T>",
        "struct Padded { char a; long b; }; Call<0, Padded()> call;": "without padding",
        "struct A { long n; const char* text; }; Call<0, int(A)> call;": "no pointer and no bool",
        "struct A { char n[9]; bool f[3]; }; Call<0, int(A)> call;": "no pointer and no bool",
        "struct A { long n; int* p; }; struct B { A a[2]; }; struct C { long n; B b; };"
        "Call<0, int(std::span<const C>)> call;": "no pointer and no bool",
        "using S = std::span<char>; Call<0, long(S, S, S)> call;": "six words",
        "Call<0, int(int)> call; PRIVCALL_BIND(call, [] { return 0; });": "the parameters and",
    },
}
PREAMBLES = {
    "c": "#include <privbox/privcall.h>\n",
    "c++": "#include <privbox/privcall.hpp>\n#include <string_view>\nusing privbox::vault::Call;\n",
}

PROJECT = """cmake_minimum_required(VERSION 3.21)
project(user C)
find_package(privbox REQUIRED)
set(CMAKE_C_FLAGS "-Wall -Wextra -pedantic -Werror")
privbox_add_vault(secrets inside.c LIBRARIES libcrypto.a)
add_executable(program main.c)
target_link_libraries(program PRIVATE secrets)
"""

INSIDE = """#define OPENSSL_SUPPRESS_DEPRECATED
#include <openssl/sha.h>
#include <privbox/privcall.h>
PRIVCALL_DEFINE(7, int, at) {
  unsigned char digest[32];
  SHA256_CTX state;
  SHA256_Init(&state);
  SHA256_Update(&state, "abc", 3);
  SHA256_Final(digest, &state);
  return digest[at & 31];
}
"""

MAIN = """#include <privbox/vault.h>
#include <stdio.h>
PRIVBOX_VAULT_IMPORT(secrets);
int main(void) {
  if (privbox_vault_create(&secrets, PRIVBOX_VAULT_UNPROTECTED_FOR_DEVELOPMENT) != 0) return 1;
  printf("%02lx%02lx", privcall(7, 0), privcall(7, 31));
}
"""

FAILING_CALL = """#include <privbox/vault.hpp>
privbox_vault_outcome privbox_vault_call(uint64_t, const uint64_t*) { return {-EFAULT, 0}; }
const char* privbox_vault_error() { return ""; }
int main() { privbox::vault::Call<0, void()>()(); }
"""


def run(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, check=False, **options)


class Building(unittest.TestCase):
    def succeed(self, *command):
        result = run(*command)
        self.assertEqual(result.returncode, 0, result.stdout + result.stderr)
        return result.stdout

    def test_misuse_does_not_compile_and_says_what_to_write(self):
        for compiler in ("gcc", "clang"):
            for language, misuses in MISUSES.items():
                standard = "-std=c11" if language == "c" else "-std=c++20"
                command = (
                    compiler,
                    standard,
                    f"-I{ROOT / 'include'}",
                    "-fsyntax-only",
                    "-x",
                    language,
                    "-",
                )
                for source, advice in misuses.items():
                    with self.subTest(compiler=compiler, source=source):
                        result = run(*command, input=PREAMBLES[language] + source)
                        self.assertNotEqual(result.returncode, 0)
                        self.assertIn(advice, result.stderr)

    def test_without_exceptions_a_failure_names_its_cause(self):
        program = Path(self.enterContext(tempfile.TemporaryDirectory())) / "program"
        flags = ("-std=c++20", "-fno-exceptions", f"-I{ROOT / 'include'}", "-x", "c++", "-")
        compiled = run("g++", *flags, "-o", program, input=FAILING_CALL)
        self.assertEqual(compiled.returncode, 0, compiled.stderr)
        result = run(program, cwd=program.parent)
        self.assertNotEqual(result.returncode, 0)
        self.assertIn("privbox: an argument of the privcall is not accessible", result.stderr)

    def test_a_c_project_with_an_installed_copy(self):
        project = Path(self.enterContext(tempfile.TemporaryDirectory(suffix=" vault")))
        build, prefix = project / "build", project / "prefix"
        for name, text in (("CMakeLists.txt", PROJECT), ("inside.c", INSIDE), ("main.c", MAIN)):
            (project / name).write_text(text)
        self.succeed("cmake", "--install", BUILD, "--prefix", prefix)
        self.succeed(
            "cmake", "-S", project, "-B", build, "-G", "Ninja", f"-DCMAKE_PREFIX_PATH={prefix}"
        )
        self.assertNotIn("warning", self.succeed("cmake", "--build", build))
        self.assertEqual(self.succeed(build / "program"), "baad")
        # A leading endbr64 is translated to nothing.
        names = (build / "secrets.vault.map").read_text()
        self.assertRegex(names, r"0x\w+ SHA256_Final\+0x[04]\n")

        odd = 'PRIVCALL_DEFINE(7) { __asm__("swapgs"); return 0; }\n'
        (project / "inside.c").write_text(INSIDE + odd)
        result = run("cmake", "--build", build)
        self.assertNotEqual(result.returncode, 0)
        self.assertRegex(result.stdout, r"cannot run `swapgs` at privcall_")
        self.assertIn("two privcalls have the number 7", result.stdout)

    def test_without_the_kernel_creation_fails_and_says_why(self):
        status = ctypes.create_string_buffer(256)
        if ctypes.CDLL(None).syscall(SYS_ARCH_PRCTL, ARCH_PRIVBOX_VAULT_STATUS, status) == 0:
            self.skipTest("this kernel has vaults")
        result = run(built("bin/example-vault"), __file__, input="")
        self.assertEqual((result.returncode, result.stdout), (1, ""))
        self.assertIn("the running kernel has no Privbox vault support", result.stderr)


if __name__ == "__main__":
    unittest.main()
