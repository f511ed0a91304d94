# SPDX-License-Identifier: MIT
"""What the tests of `privbox run`, `explain` and `profile` share."""

import tempfile
import unittest
from pathlib import Path

from harness.common import built
from harness.launcher import outcome_of, output_of


def privbox(*arguments, **options):
    return outcome_of([built("bin/privbox"), *arguments], **options)


def places(output):
    return dict(line.split() for line in output.decode().splitlines())


class SubjectTest(unittest.TestCase):
    """Has a scratch directory, and run_subject.cpp built in it."""

    @classmethod
    def setUpClass(cls):
        cls.directory = Path(cls.enterClassContext(tempfile.TemporaryDirectory()))
        cls.subject = cls.directory / "subject"
        source = Path(__file__).with_name("run_subject.cpp")
        output_of(["g++", "-O1", "-Wl,--as-needed", source, "-o", cls.subject])

    def compile_c(self, name, source, *options):
        (self.directory / f"{name}.c").write_text(source)
        output_of(["gcc", f"{name}.c", "-o", name, *options], self.directory)
        return self.directory / name

    def assert_fails(self, outcome, status, pattern):
        self.assertRegex(outcome.errors.decode(), pattern)
        self.assertEqual((outcome.status, outcome.output), (status, b""))
