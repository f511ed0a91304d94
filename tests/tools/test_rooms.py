# SPDX-License-Identifier: MIT
"""`tools/lint includes`, on a made-up tree."""

import contextlib
import tempfile
import unittest
from pathlib import Path

import rooms


class Rooms(unittest.TestCase):
    def violations(self, file, include, target):
        with tempfile.TemporaryDirectory() as tree, contextlib.chdir(tree):
            for path, text in ((target, ""), (file, f"// a\n#include {include}\n")):
                Path(path).parent.mkdir(parents=True, exist_ok=True)
                Path(path).write_text(text)
            return list(rooms.violations(file))

    def test_an_include_may_go_down(self):
        self.assertEqual(self.violations("batch/a.hpp", '"../base/b.hpp"', "base/b.hpp"), [])

    def test_none_goes_up_or_across(self):
        for file, include, target in (
            ("base/a.hpp", '"../batch/b.hpp"', "batch/b.hpp"),
            ("batch/a.hpp", "<privbox/b.h>", "include/privbox/b.h"),
            ("domain/core/a.hpp", '"../rules/b.hpp"', "domain/rules/b.hpp"),
            ("domain/loop/a.hpp", '"../../jit/common/b.hpp"', "jit/common/b.hpp"),
            ("jit/runtime/core/a.hpp", '"../start/b.hpp"', "jit/runtime/start/b.hpp"),
            ("kernel/box/a.c", '"base/b.h"', "base/b.h"),
        ):
            with self.subTest(file):
                [found] = self.violations(file, include, target)
                self.assertRegex(found, rf"^{file}:2: .* may not include {target}")

    def test_a_file_needs_a_room(self):
        [found] = self.violations("jit/a.hpp", "<b.h>", "base/b.h")
        self.assertIn("in no room", found)
