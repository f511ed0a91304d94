# SPDX-License-Identifier: MIT
"""usage: cases.py FILE [NAME...]

Runs a file's unittest cases for ctest. The file counts as skipped only if no case passed.
"""

import sys
import unittest
from pathlib import Path

SKIPPED = 77


class Result(unittest.TextTestResult):
    passes = 0

    def addSuccess(self, test):
        super().addSuccess(test)
        self.passes += 1


def main(file, *names):
    sys.path.insert(0, str(Path(file).resolve().parent))
    runner = unittest.TextTestRunner(verbosity=2, resultclass=Result)
    result = unittest.main(
        Path(file).stem, argv=[file, *names], testRunner=runner, exit=False
    ).result
    for case, reason in result.skipped:
        print(f"SKIPPED: {case.id()}: {reason}")
    if not result.wasSuccessful() or not (result.passes or result.skipped):
        return 1
    return 0 if result.passes else SKIPPED


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
