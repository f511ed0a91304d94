# SPDX-License-Identifier: MIT
"""The integrations stay small, and their manuals give their true size."""

import re
import unittest

from harness.common import ROOT
from harness.servers import ROWS


class PatchTest(unittest.TestCase):
    def test_size(self):
        for row in ROWS:
            with self.subTest(row.name):
                patch = (ROOT / "integrations" / row.family / row.patch).read_text()
                added = len(re.findall(r"^\+(?!\+\+ b/)", patch, re.M))
                removed = len(re.findall(r"^-(?!-- a/)", patch, re.M))
                self.assertIn(added + removed, range(1, 71))
                manual = (ROOT / "docs" / f"{row.family}.md").read_text()
                self.assertIn(f"`{row.patch}` | {added} added, {removed} removed", manual)


if __name__ == "__main__":
    unittest.main()
