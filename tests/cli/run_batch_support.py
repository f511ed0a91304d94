# SPDX-License-Identifier: MIT
"""What the tests of `privbox run --batch` share."""

import contextlib
import os
import signal
import subprocess
import tempfile
import unittest
from pathlib import Path

from harness.common import batch_variables, built, environment, read_stats
from harness.uring import offers_uring

# Only a hang takes this long.
PATIENCE_SECONDS = 60

needs_uring = unittest.skipUnless(offers_uring(), "this machine has no io_uring")


def batched(command, *options):
    return [built("bin/privbox"), "run", "--batch", *options, "--", *command]


class BatchTest(unittest.TestCase):
    back_end = "calls"

    def setUp(self):
        self.scratch = Path(self.enterContext(tempfile.TemporaryDirectory()))

    @contextlib.contextmanager
    def started(self, command, variables=None, **options):
        """With each turn batched, if the command batches. Its errors go to `self.errors()`."""
        stats = self.scratch / "stats"
        stats.unlink(missing_ok=True)
        settings = batch_variables(self.back_end, always=True) | {"PRIVBOX_STATS": str(stats)}
        with (
            (self.scratch / "errors").open("w") as errors,
            subprocess.Popen(
                command,
                env=environment(**settings | (variables or {})),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=errors,
                start_new_session=True,
                **options,
            ) as process,
        ):
            try:
                yield process
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)

    def errors(self):
        return (self.scratch / "errors").read_text()

    def held(self):
        """How many writes each back end held, in all processes."""
        counts = {}
        for line in read_stats(self.scratch / "stats"):
            if line["batched_calls"]:
                counts[line["batch"]] = counts.get(line["batch"], 0) + line["batched_calls"]
        return counts

    def assert_held(self, least=1, back_end=None):
        self.assertGreaterEqual(self.held().get(back_end or self.back_end, 0), least, self.held())
