# SPDX-License-Identifier: MIT
"""The integrations stay small, and their manuals give their true size."""

import re
import unittest
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


class PatchTest(unittest.TestCase):
    def test_size(self):
        for name in ("memcached", "redis"):
            with self.subTest(name):
                here = ROOT / "integrations" / name
                patch = (here / "privbox.patch").read_text()
                added = len(re.findall(r"^\+(?!\+\+ b/)", patch, re.M))
                removed = len(re.findall(r"^-(?!-- a/)", patch, re.M))
                self.assertIn(added + removed, range(1, 71))
                manual = (ROOT / "docs" / f"{name}.md").read_text()
                self.assertIn(f"{added} added, {removed} removed", manual)


if __name__ == "__main__":
    unittest.main()
