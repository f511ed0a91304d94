# SPDX-License-Identifier: MIT
"""The programs that `privbox run` does not box, and run_checks.py in mode user."""

import os
import tempfile
import unittest
from pathlib import Path

import run_checks
from run_support import privbox

from harness.common import built
from harness.launcher import boxed, outcome_of, output_of


def exported_by(library):
    table = output_of(["nm", "--dynamic", "--defined-only", "--just-symbols", library])
    return {name.partition("@")[0] for name in table.decode().split()}


class UnchangedTest(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.programs = Path(cls.enterClassContext(tempfile.TemporaryDirectory()))
        run_checks.build(cls.programs)

    def test_checks_in_mode_user(self):
        output_of(run_checks.command_for("user", self.programs))

    def test_only_glibc_s_names_are_exported(self):
        libc = os.fsdecode(output_of(["gcc", "-print-file-name=libc.so.6"]).strip())
        for library in ("run", "batch"):
            own = exported_by(built(f"lib/libprivbox-{library}.so")) - exported_by(libc)
            self.assertEqual([name for name in own if not name.startswith("privbox_")], [])

    def test_sanitized_program_runs_natively_or_is_refused(self):
        command = [self.programs / "sanitized", "length", "abc"]
        self.assertEqual(outcome_of(boxed(command, "auto")), outcome_of(command))
        refused = outcome_of(boxed(command, "user"))
        self.assertEqual((refused.status, refused.output), (1, b""))
        self.assertIn(b"it is built with AddressSanitizer", refused.errors)

    def test_musl_program_is_refused(self):
        refused = outcome_of(boxed([self.programs / "musl"]))
        self.assertEqual(refused.status, 126)
        self.assertIn(b"its C library is not glibc", refused.errors)

    def test_mode_kernel_needs_the_patch_for_an_own_entry_point_too(self):
        outcomes = [
            outcome_of(boxed([self.programs / name], "kernel")) for name in ("raw", "own-start")
        ]
        self.assertEqual(outcomes[1].status, outcomes[0].status)

    def test_profile_says_whose_calls_it_cannot_see(self):
        for command in (["raw"], ["own-start"], ["bystander", "system", "./static"]):
            command[0] = self.programs / command[0]
            text = privbox("profile", "--", *command, directory=self.programs).output.decode()
            self.assertRegex(text, "cannot see the system calls of .*\nSo this profile cannot tell")
            self.assertNotIn("nothing to gain", text)


if __name__ == "__main__":
    unittest.main()
