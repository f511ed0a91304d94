# SPDX-License-Identifier: MIT
"""tools/kernel apply and series, on a tree of just the files that the patch touches."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import unittest
import unittest.mock
from pathlib import Path

import guest

sys.path.insert(0, str(guest.REPOSITORY / "tools/lib"))
import kernel_build  # noqa: E402
import kernel_source  # noqa: E402


def tool(*arguments):
    command = [guest.REPOSITORY / "tools/kernel", *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def contents(tree):
    files = [path for path in tree.rglob("*") if path.is_file() and ".git" not in path.parts]
    return {str(path.relative_to(tree)): path.read_bytes() for path in files}


class Ship(unittest.TestCase):
    def setUp(self):
        self.scratch = Path(self.enterContext(tempfile.TemporaryDirectory(suffix=" $x")))

    def new_tree(self, name):
        linux = kernel_source.chosen()
        pristine = linux.pristine_tree()
        for file in ["Makefile", *kernel_source.hooked_names(linux.all_hooks())]:
            (self.scratch / name / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(pristine / file, self.scratch / name / file)
        return self.scratch / name

    def test_the_series_gives_the_tree_that_apply_does(self):
        applied, mailed = self.new_tree("applied"), self.new_tree("mailed")
        self.assertEqual(tool("apply", applied).returncode, 0)
        self.assertEqual(tool("series", self.scratch / "series").returncode, 0)
        patches = sorted((self.scratch / "series").iterdir())
        git = ["git", "-C", mailed, "-c", "user.name=Test", "-c", "user.email=test@localhost"]
        for command in (["init"], ["add", "."], ["commit", "-m", "Linux"], ["am", *patches]):
            subprocess.run([*git, *command], capture_output=True, check=True)
        self.assertEqual(len(patches), 5)
        for patch in patches[:3]:
            self.assertNotRegex(patch.read_text(), r"(?m)^\+(\+\+|source|obj-).*(vault|domain)")
        self.assertIn(b"privbox", contents(applied)["arch/x86/Kbuild"])
        self.assertIn("arch/x86/privbox/verifier/verify.c", contents(applied))
        self.assertNotRegex(" ".join(contents(applied)), r"allowlist|\.[ch]pp")
        self.assertTrue(contents(applied) == contents(mailed))
        self.assertIn("has Privbox already", tool("apply", applied).stderr)

    def test_a_tree_that_does_not_fit_is_left_alone(self):
        tree = self.new_tree("tree")
        (tree / "kernel/seccomp.c").write_text("something else\n")
        before = contents(tree)
        result = tool("apply", tree)
        self.assertEqual(result.returncode, 1)
        self.assertIn("does not apply", result.stderr)
        self.assertRegex(result.stderr, r":\nkernel/seccomp.c\nHunk #1 FAILED")
        self.assertTrue(contents(tree) == before)

    def test_every_series_has_the_same_hooks(self):
        """CI builds only one, so this is what notices a hook that the other was not given."""

        def names(patch):
            added = "".join(re.findall(r"(?m)^\+(?!\+\+ ).*\n", patch.read_text()))
            return set(re.findall(r"(?i)\w*(?:privbox|vault)\w*|\w+(?=\(.*\)\n\+\{)", added))

        for linux in kernel_source.SUPPORTED.values():
            for patch, model in zip(linux.patches, kernel_source.DEFAULT.patches, strict=True):
                self.assertEqual(names(patch), names(model), patch)

    def test_only_key_files_that_are_not_there_are_left_out(self):
        (self.scratch / "own.pem").touch()
        missing = [
            b'CONFIG_SYSTEM_TRUSTED_KEYS="debian/canonical-certs.pem"',
            b'CONFIG_SYSTEM_REVOCATION_KEYS="debian/canonical-revoked-certs.pem"',
            b'CONFIG_MODULE_SIG_KEY="output/signing_key.pem"',
        ]
        kept = [
            b'CONFIG_SYSTEM_TRUSTED_KEYS="own.pem"',
            b'CONFIG_SYSTEM_REVOCATION_KEYS="/dev/null"',
            b'CONFIG_MODULE_SIG_KEY="certs/signing_key.pem"',
            b'CONFIG_MODULE_SIG_KEY="pkcs11:token=own"',
            b'CONFIG_LOCALVERSION="-own"',
        ]
        config = kernel_build.without_missing_keys(b"\n".join(missing + kept), self.scratch)
        self.assertEqual(config.splitlines(), kept)

    def test_bad_input_is_named(self):
        self.assertIn("not the top of a Linux 6.12 or 7.2", tool("apply", self.scratch).stderr)
        (self.scratch / "Makefile").write_text("VERSION = 7\nPATCHLEVEL = 20\n")
        self.assertIn("not the top of a Linux 6.12 or 7.2", tool("apply", self.scratch).stderr)
        self.assertIn("invalid choice: '6.1'", tool("--linux", "6.1").stderr)
        with unittest.mock.patch.dict(os.environ, PRIVBOX_LINUX="6.1"):
            self.assertIn("PRIVBOX_LINUX is '6.1'; expected 6.12 or 7.2", tool().stderr)
        self.assertIn("not the configuration", tool("package", __file__, self.scratch).stderr)
        self.assertIn("No such file", tool("compile", self.scratch / "missing").stderr)


if __name__ == "__main__":
    unittest.main()
