# SPDX-License-Identifier: MIT
"""Compilers, JITs and pip, confined. Too slow for CI: `tools/check-release` runs it."""

import tempfile
import unittest
import zipfile
from pathlib import Path

from test_programs import confine, run

from harness.common import built

NODE = """const text = Array.from({length: 30000}, (_, n) => `key${n % 97}=${n}`).join(';');
let sum = 0;
for (const match of text.matchAll(/key(\\d+)=(\\d+)/g))
  sum = (sum * 31 + match[1] * match[2]) % 1000003;
require('fs').writeFileSync('sum.json', JSON.stringify({sum}));
console.log(require('./sum.json').sum);"""


class RealPrograms(unittest.TestCase):
    def setUp(self):
        self.directory = Path(self.enterContext(tempfile.TemporaryDirectory())).resolve()

    def output(self, *command, **variables):
        result = run(command, self.directory, **variables)
        self.assertEqual(result.returncode, 0, result.stdout + result.stderr)
        print(result.stderr, end="")
        return result.stdout

    def confined(self, *command, flags=(), **variables):
        return self.output(*confine("--dir", ".", *flags, "--", *command), **variables)

    def test_clang(self):
        (self.directory / "a.c").write_text('#include <stdio.h>\nint main() { puts("clang"); }\n')
        self.confined("clang", "-O2", "a.c", TMPDIR=".")
        self.assertEqual(self.confined("./a.out"), "clang\n")

    def test_rustc(self):
        (self.directory / "a.rs").write_text('fn main() { println!("rustc"); }\n')
        root = self.output("rustc", "--print=sysroot").strip()
        self.confined(f"{root}/bin/rustc", "a.rs", flags=["--read", root], TMPDIR=".")
        self.assertEqual(self.confined("./a"), "rustc\n")

    def test_a_host_that_links_llvm(self):
        shown = self.output(built("bin/example-domain"), LD_PRELOAD="libLLVM-14.so.1")
        self.assertIn("wild write: the domain stopped with SIGSEGV", shown)

    def test_node(self):
        self.assertEqual(self.confined("node", "-e", NODE), self.output("node", "-e", NODE))

    def test_java(self):
        (self.directory / "text").write_text("java")
        flags = [f"--read={path}" for path in Path("/etc").glob("java-*")]
        self.confined("jar", "cf", "a.jar", "text", flags=flags)
        self.assertEqual(zipfile.ZipFile(self.directory / "a.jar").read("text"), b"java")

    def test_venv_and_pip(self):
        self.confined("/usr/bin/python3", "-m", "venv", "venv")
        wheel = next(Path("/usr/share/python-wheels").glob("setuptools-*.whl"))
        self.confined("venv/bin/pip", "install", "--no-index", "--no-compile", "-t", "site", wheel)
        self.assertTrue((self.directory / "site/setuptools/__init__.py").exists())


if __name__ == "__main__":
    unittest.main()
