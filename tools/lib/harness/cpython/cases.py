# SPDX-License-Identifier: MIT
"""Runs the cases of one of CPython's test modules that have no verdict yet.

usage: cpython_cases.py LIBRARY VERDICTS MODULE PATTERN...

This is the program that is boxed or confined. It appends "CASE started" and then "CASE VERDICT" to
VERDICTS, so that the driver can tell which case ended it, and start it again for the rest.
"""

import ctypes
import fnmatch
import importlib
import pkgutil
import sys
import unittest
from collections.abc import Iterator
from pathlib import Path
from typing import Any

# Its child imports the test module, which is not installed, and then waits for ever, natively too.
NEEDS_INSTALLED_TESTS = "test.test_threading.ThreadJoinOnShutdown.test_4_daemon_threads"


def cases_in(suite: unittest.TestSuite) -> Iterator[unittest.TestCase]:
    for item in suite:
        if isinstance(item, unittest.TestSuite):
            yield from cases_in(item)
        else:
            yield item


def load(library: Path, module: str) -> unittest.TestSuite:
    """Debian ships the packages in the standard library, and their tests apart."""
    importlib.import_module("test").__path__.append(str(library / "test"))
    ctypes.__path__.append(str(library / "ctypes"))
    sys.path.append(str(library / "test"))
    names = [f"test.test_{module}"]
    if module == "ctypes":
        found = pkgutil.iter_modules([str(library / "ctypes/test")])
        names = [f"ctypes.test.{each.name}" for each in found if each.name.startswith("test_")]
    return unittest.defaultTestLoader.loadTestsFromNames(names)


class Recorder(unittest.TextTestResult):
    verdicts: Path

    def note(self, test: unittest.TestCase, word: str) -> None:
        with self.verdicts.open("a") as file:
            print(test.id(), word, file=file)

    def outcomes(self) -> dict[str, list[Any]]:
        return {
            "error": self.errors,
            "failed": self.failures,
            "passed-unexpectedly": self.unexpectedSuccesses,
            "skipped": self.skipped,
        }

    def startTest(self, test: unittest.TestCase) -> None:  # noqa: N802
        self.before = {word: len(cases) for word, cases in self.outcomes().items()}
        self.note(test, "started")
        super().startTest(test)

    def stopTest(self, test: unittest.TestCase) -> None:  # noqa: N802
        super().stopTest(test)
        words = (word for word, cases in self.outcomes().items() if len(cases) > self.before[word])
        self.note(test, next(words, "passed"))


def main() -> None:
    library, verdicts, module, *patterns = sys.argv[1:]
    del sys.argv[1:]
    Recorder.verdicts = Path(verdicts)
    judged = {line.split()[0] for line in Recorder.verdicts.read_text().splitlines()}
    wanted = [
        case
        for case in cases_in(load(Path(library), module))
        if case.id() not in judged and any(fnmatch.fnmatch(case.id(), each) for each in patterns)
    ]
    for case in wanted:
        if case.id() == NEEDS_INSTALLED_TESTS:
            name = case.id().rpartition(".")[2]
            setattr(case, name, unittest.skip("needs the tests installed")(getattr(case, name)))
    runner = unittest.TextTestRunner(verbosity=2, resultclass=Recorder)  # type: ignore[arg-type]
    runner.run(unittest.TestSuite(wanted))


if __name__ == "__main__":
    main()
