# SPDX-License-Identifier: MIT
"""The manual's links, and the man page against the command's own help."""

import re
import subprocess
import unittest

from harness.common import BUILD, ROOT


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text().lower(), re.M)
    return [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]


def help_of(*words):
    return subprocess.check_output([BUILD / "bin/privbox", *words, "--help"], text=True)


def flags(text):
    return set(re.findall(r"--[a-z][a-z-]*", text))


class Pages(unittest.TestCase):
    def test_every_link_leads_somewhere(self):
        for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]:
            text = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.S)
            for name, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", text):
                with self.subTest(page=page.name, link=f"{name}#{anchor}"):
                    target = page.parent / name if name else page
                    self.assertTrue(target.exists())
                    if anchor:
                        self.assertIn(anchor, anchors(target))

    def test_every_page_is_listed(self):
        internals = ROOT / "docs/internals"
        indexes = {ROOT / "docs": ROOT / "README.md", internals: internals / "architecture.md"}
        for directory, index in indexes.items():
            for page in set(directory.glob("*.md")) - {index}:
                self.assertIn(f"({page.relative_to(index.parent)})", index.read_text())


class ManPage(unittest.TestCase):
    def setUp(self):
        groff = ["groff", "-man", "-ww", "-Tascii", "-P-cbou", BUILD / "privbox.1"]
        self.rendered = subprocess.run(groff, capture_output=True, text=True, check=False)
        self.assertEqual(self.rendered.returncode, 0, self.rendered.stderr)

    def test_groff_has_no_warning(self):
        self.assertEqual(self.rendered.stderr, "")
        self.assertRegex(self.rendered.stdout, r"\nNAME\n +privbox - ")
        self.assertNotRegex(self.rendered.stdout, r"\|---|\]\(|\.md\b|`", "Markdown is left in it")

    def test_each_flag_is_in_the_section_of_its_subcommand(self):
        parts = re.split(r"^(\S.*)\n", self.rendered.stdout, flags=re.M)
        sections = dict(zip(parts[1::2], parts[2::2], strict=True))
        options, _, listed = help_of().partition("Subcommands:")
        self.assertLessEqual(flags(options), flags(sections["SYNOPSIS"]))
        subcommands = re.findall(r"^  (\w+)", listed, re.M)
        self.assertIn("doctor", subcommands)
        for name in subcommands:
            with self.subTest(name):
                described = flags(sections[f"PRIVBOX {name.upper()}"])
                self.assertEqual(flags(help_of(name)) - described, {"--help"})


if __name__ == "__main__":
    unittest.main()
