# SPDX-License-Identifier: MIT
"""Runs every command of the README and the tutorial, as it stands there."""

import os
import re
import shutil
import subprocess
import tempfile
import unittest
from pathlib import Path

import manual

from harness.common import BUILD, ROOT, environment


class Commands(unittest.TestCase):
    def setUp(self):
        if BUILD != ROOT / "build":
            self.skipTest("the manual's commands use build/, which is not this build")
        self.home = Path(self.enterContext(tempfile.TemporaryDirectory()))

    def run_page(self, page, **variables):
        cache = os.environ.get("XDG_CACHE_HOME") or f"{Path.home()}/.cache"
        variables |= {"HOME": str(self.home), "XDG_CACHE_HOME": cache, "PWD": str(ROOT)}
        result = subprocess.run(
            ["bash", "-eo", "pipefail", "-c", "".join(manual.commands(page))],
            cwd=ROOT,
            env=environment(**variables),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            check=False,
        )
        self.assertEqual(result.returncode, 0, result.stdout)
        return result.stdout

    def test_readme(self):
        # tools/test is what runs this test, so here its ctest only lists them.
        ctest = self.home / "ctest"
        ctest.write_text(f'#!/bin/sh\nexec "{shutil.which("ctest")}" --show-only "$@"\n')
        ctest.chmod(0o755)
        output = self.run_page("README.md", PATH=f"{self.home}:{os.environ['PATH']}")
        self.assertRegex(output, r"(?s)per second of CPU than stock \(measured\).*patched kernel")
        self.assertRegex(output, r"through the gate +0.00% +(99|100)\.\d\d%")
        self.assertRegex(output, r"Test +#\d+: ship.manual\n")
        self.assertRegex(output, r"patched kernel +(yes|NO)(.*\n)+42\n")

    def test_tutorial(self):
        output = self.run_page("docs/tutorial.md")
        # What the page shows of the output, in order. N stands for any number.
        shown = re.findall(
            r"^```text\n(.*?)^```$", (ROOT / "docs/tutorial.md").read_text(), re.M | re.S
        )
        self.assertGreaterEqual(len(shown), 4)
        for line in "".join(shown).splitlines():
            pattern = re.sub(r"\bN\b", r"\\d+", re.escape(line))
            found = re.search(pattern, output)
            self.assertTrue(found, f"no {line!r} in:\n{output}")
            output = output[found.end() :]


if __name__ == "__main__":
    unittest.main()
