# SPDX-License-Identifier: MIT
"""The quick part of tools/corpus, and that its checks can fail."""

import subprocess
import tempfile
import unittest
from pathlib import Path

from harness.common import SKIPPED, HarnessError, UnavailableError, module_command
from harness.corpus.csmith import check_stayed_boxed
from harness.corpus.programs import QUICK
from harness.corpus.samples import read_samples, require_perf, sampled
from harness.launcher import Outcome, boxed, check_same, output_of


class CorpusTest(unittest.TestCase):
    def run_quick(self, *names):
        status = subprocess.call(module_command("corpus.run", "--quick", *names))
        if status == SKIPPED:
            self.skipTest("perf may not sample here")
        self.assertEqual(status, 0)

    def test_programs(self):
        self.run_quick(*QUICK)

    def test_csmith(self):
        self.run_quick("csmith")

    def test_a_native_run_is_no_pass(self):
        directory = Path(self.enterContext(tempfile.TemporaryDirectory()))
        try:
            require_perf(directory)
        except UnavailableError as error:
            self.skipTest(str(error))
        # Without --all, a loop that only computes is not boxed.
        spin = boxed(
            ["lua5.4", "-e", "repeat for i = 1, 1e6 do end until os.clock() > 0.4"],
            everything=False,
        )
        output_of(sampled(spin, directory / "data"))
        with self.assertRaisesRegex(HarnessError, "only 0.00% .* in lua5.4"):
            read_samples(directory / "data").check()

    def test_leaving_the_box_is_no_pass(self):
        stayed = "exit 10 untranslated 1 90\n"
        check_stayed_boxed(stayed, b"boxed")
        for report, words in ((stayed, b"native"), (stayed + "exit 20 foreign 1 -\n", b"boxed")):
            self.assertRaises(HarnessError, check_stayed_boxed, report, words)

    def test_a_difference_is_no_pass(self):
        for other in (Outcome(1, b"a", b""), Outcome(0, b"ab", b""), Outcome(0, b"a", b"!")):
            self.assertRaises(HarnessError, check_same, Outcome(0, b"a", b""), other)


if __name__ == "__main__":
    unittest.main()
