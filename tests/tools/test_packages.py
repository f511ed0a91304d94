# SPDX-License-Identifier: MIT
"""tools/packages, against stand-ins for dpkg-query, apt-get, id and sudo."""

import shutil
import signal
import subprocess
import tempfile
import unittest
from pathlib import Path

PACKAGES = Path(__file__).resolve().parents[2] / "tools/packages"


class PackagesTest(unittest.TestCase):
    def setUp(self):
        self.bin = Path(self.enterContext(tempfile.TemporaryDirectory()))
        for program in ("bash", "env"):
            (self.bin / program).symlink_to(shutil.which(program))
        self.calls = self.bin / "calls"
        self.calls.touch()
        self.fake("dpkg-query", "echo 'make installed'; echo 'bison config-files'; exit 1")
        self.fake("apt-get", 'echo "apt-get $*" >>"$PATH/calls"')
        self.fake("id", "echo 0")
        self.fake("cat", "echo VERSION_CODENAME=bookworm")

    def fake(self, name, body):
        (self.bin / name).write_text(f"#!/bin/sh\n{body}\n")
        (self.bin / name).chmod(0o755)

    def run_packages(self, *names):
        return subprocess.run(
            [PACKAGES, *names],
            env={"PATH": self.bin},
            capture_output=True,
            text=True,
            check=False,
            # A background job inherits SIGINT ignored.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )

    def test_installs_only_what_is_missing(self):
        self.assertEqual(self.run_packages("make", "bison", "g++", "bison").returncode, 0)
        self.assertRegex(self.calls.read_text(), r"update\n.* install .*recommends bison g\+\+\n$")

    def test_leaves_apt_alone_when_nothing_is_missing(self):
        result = self.run_packages("make")
        self.assertEqual((result.returncode, result.stderr, self.calls.read_text()), (0, "", ""))

    def test_uses_sudo_when_not_root(self):
        self.fake("id", "echo 1000")
        self.fake("sudo", 'echo sudo >>"$PATH/calls"; exec "$@"')
        self.assertEqual(self.run_packages("flex").returncode, 0)
        self.assertRegex(self.calls.read_text(), r"sudo\napt-get .* install .* flex\n$")

    def test_names_the_command_when_there_is_no_sudo(self):
        self.fake("id", "echo 1000")
        result = self.run_packages("make", "flex")
        self.assertEqual(result.returncode, 1)
        self.assertIn("apt-get install --no-install-recommends flex\n", result.stderr)

    def test_names_the_packages_on_another_distribution(self):
        (self.bin / "apt-get").unlink()
        result = self.run_packages("flex", "bison")
        self.assertEqual(result.returncode, 0)
        self.assertIn("flex bison", result.stderr)

    def test_survives_a_failed_update_but_not_a_failed_installation(self):
        self.fake("apt-get", 'case "$*" in *update) exit 100 ;; esac')
        self.assertEqual(self.run_packages("flex").returncode, 0)
        self.fake("apt-get", "exit 100")
        self.assertEqual(self.run_packages("flex").returncode, 100)
        self.fake("cat", "echo VERSION_CODENAME=trixie")
        self.assertEqual(self.run_packages("flex").returncode, 100)

    def test_names_the_packages_that_another_distributions_apt_lacks(self):
        self.fake("cat", "echo VERSION_CODENAME=noble")
        self.fake("apt-get", "exit 100")
        result = self.run_packages("make", "linux-source-6.12")
        self.assertEqual(result.returncode, 0)
        self.assertRegex(result.stderr, "not Debian 12 or 13.*\n  linux-source-6.12\n")

    def test_finishes_an_interrupted_installation(self):
        self.fake("dpkg", 'echo "dpkg $*" >"$PATH/repaired"')
        self.fake("apt-get", 'case "$*" in *install*) test -e "$PATH/repaired" ;; esac')
        self.assertEqual(self.run_packages("flex").returncode, 0)
        self.assertEqual((self.bin / "repaired").read_text(), "dpkg --configure --pending\n")

    def test_ends_at_ctrl_c_even_if_apt_does_not(self):
        self.fake("apt-get", 'case "$*" in *install*) kill -INT $PPID ;; esac')
        self.assertEqual(self.run_packages("flex").returncode, -signal.SIGINT)

    def test_adds_the_security_suite_only_where_it_is_missing(self):
        self.fake("mktemp", 'echo "$PATH/sources"')
        self.fake("rm", ":")
        for suite, added in (("bookworm-security", False), ("bookworm-updates", True)):
            targets = f"printf 'file:/mirror/debian/ %s\\n' bookworm {suite}"
            record = 'echo "$*" >"$PATH/calls"'
            self.fake("apt-get", f'case "$1" in indextargets) {targets} ;; *) {record} ;; esac')
            self.assertEqual(self.run_packages("flex").returncode, 0)
            self.assertEqual("SourceList=" in self.calls.read_text(), added)
        line = "\ndeb file:/mirror/debian-security bookworm-security main\n"
        self.assertIn(line, (self.bin / "sources").read_text())

    def test_refuses_what_is_no_package_name(self):
        for name in ("--purge", "a b", "flex*", "./flex.deb"):
            self.assertEqual(self.run_packages("flex", name).returncode, 2, name)
        self.assertEqual(self.calls.read_text(), "")


if __name__ == "__main__":
    unittest.main()
