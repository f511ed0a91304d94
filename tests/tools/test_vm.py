# SPDX-License-Identifier: MIT
"""tools/vm, as a user meets it."""

import os
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[2]
VM = REPOSITORY / "tools/vm"


def vm(*arguments, **options):
    options.setdefault("input", b"")
    return subprocess.run([VM, *arguments], capture_output=True, check=False, **options)


class Vm(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        subprocess.run([REPOSITORY / "tools/kernel"], stdout=subprocess.DEVNULL, check=True)

    def test_arguments_and_environment_stay_text(self):
        words = ["", "a b", "$HOME `id` ; *", "'\"\\", "line\nbreak", "--pti", os.fsdecode(b"\xff")]
        script = 'printf "%s\\0" "$@" "$PRIVBOX_WORDS"'
        environment = os.environ | {"PRIVBOX_WORDS": "x=$y\nz"}
        result = vm("--", "sh", "-c", script, "sh", *words, env=environment)
        self.assertEqual(os.fsdecode(result.stdout).split("\0"), [*words, "x=$y\nz", ""])
        self.assertEqual((result.returncode, result.stderr), (0, b""))

    def test_streams_and_status_pass_through(self):
        data = os.urandom(3 << 20)
        result = vm("--", "sh", "-c", "cat; echo oh >/dev/stderr; sleep 999 & exit 42", input=data)
        self.assertEqual((result.returncode, result.stderr), (42, b"oh\n"))
        self.assertTrue(result.stdout == data)

    def test_files_are_visible_and_writes_discarded(self):
        with tempfile.TemporaryDirectory(suffix=" a,b") as directory:
            Path(directory, "file").write_text("host\n")
            script = """pwd; cat file; echo guest >file; cat file; mkdir new /new-at-root; id -u
                        nproc; ls /sys/class/net; cat /sys/class/net/lo/flags; kill -TERM $$"""
            result = vm("--cpus", "3", "--", "sh", "-ec", script, cwd=directory)
            lines = result.stdout.decode().splitlines()
            self.assertEqual(lines, [directory, "host", "guest", "0", "3", "lo", "0x9"])
            self.assertEqual(result.returncode, 128 + 15)
            self.assertEqual(os.listdir(directory), ["file"])
            self.assertEqual(Path(directory, "file").read_text(), "host\n")

    def test_root_has_a_home_whoever_the_caller_is(self):
        result = vm("--", "sh", "-c", "echo here >/root/note && cat /root/note")
        self.assertEqual(result.stdout, b"here\n", result.stderr)

    def test_a_missing_command_is_status_127(self):
        result = vm("--", "no-such-command")
        self.assertEqual(result.returncode, 127)
        self.assertIn(b"cannot run no-such-command", result.stderr)

    def test_a_warning_in_the_log_is_a_failure(self):
        result = vm("--", "sh", "-c", "echo '<4>WARNING: CPU: 0 PID: 1 at a test' >/dev/kmsg")
        self.assertEqual(result.returncode, 125)
        self.assertIn(b"at a test", result.stderr)

    def test_a_panic_is_a_failure(self):
        result = vm("--append", "rdinit=/missing", "--", "true")
        self.assertEqual(result.returncode, 125)
        self.assertIn(b"Kernel panic", result.stderr)

    def test_only_a_breakpoint_at_boot_gets_another_try(self):
        with tempfile.TemporaryDirectory() as directory:
            qemu = Path(directory, "qemu-system-x86_64")
            qemu.write_text("""#!/bin/sh
                echo >>"$0.boots"
                for word; do
                  case $word in file:*) echo "$TROUBLE" >"${word#file:}" ;; esac
                done""")
            qemu.chmod(0o755)
            boots = Path(f"{qemu}.boots")
            for trouble, expected in [("Oops: int3: 0000", 3), ("Oops: 0002", 1)]:
                boots.write_text("")
                variables = {"PATH": f"{directory}:{os.environ['PATH']}", "TROUBLE": trouble}
                result = vm("--", "true", env=os.environ | variables)
                self.assertEqual((result.returncode, len(boots.read_text())), (125, expected))
                self.assertIn(trouble.encode(), result.stderr)

    def test_kvm_is_used_where_it_starts_and_has_what_the_tests_need(self):
        usual = "svm smep smap pku ibpb"
        for flags, options, accelerators, message in [
            (usual, [], "kvm tcg", b"no such module\n  Emulating instead"),
            (usual, ["--kvm"], "kvm", b"KVM could not start the guest: no such module"),
            (usual.replace("pku", ""), [], "tcg", b""),
            (usual.replace("smap", ""), [], "tcg", b""),
            (usual.replace("pku", ""), ["--kvm"], "kvm", b""),
            ("", ["--kvm"], "", b"join the group kvm"),
        ]:
            with self.subTest((flags, options)), tempfile.TemporaryDirectory() as directory:
                qemu, asked = Path(directory, "qemu-system-x86_64"), Path(directory, "asked")
                qemu.write_text(f'#!/bin/sh\necho "$5" >>"{asked}"; echo no such module')
                qemu.chmod(0o755)
                asked.touch()
                script = f"""import os, sys, vm
os.access, vm.host_flags = lambda *_: True, lambda: set({flags!r}.split())
sys.exit(vm.main())"""
                variables = {"PATH": f"{directory}:{os.environ['PATH']}"}
                result = subprocess.run(
                    [sys.executable, "-Bc", script, *options, "--kernel", qemu, "true"],
                    cwd=REPOSITORY / "tools/lib",
                    env=os.environ | variables,
                    capture_output=True,
                    check=False,
                )
                self.assertEqual(asked.read_text().split(), accelerators.split())
                self.assertIn(message, result.stderr)

    def test_a_hang_is_a_failure(self):
        result = vm("--qemu=-S", "--hang-after", "2", "--", "true")
        self.assertEqual(result.returncode, 125)
        self.assertIn(b"hung", result.stderr)

    def test_bad_usage_is_status_2(self):
        for options in (
            ["--pti", "1"],
            ["--cpus", "0"],
            ["--cpus", "99"],
            ["--icount", "--cpus=2"],
            ["--linux", "6.1"],
            ["--linux", "7.2", "--kernel", __file__],
        ):
            self.assertEqual(vm(*options, "--", "true").returncode, 2, options)
        self.assertEqual(vm().returncode, 2)


if __name__ == "__main__":
    unittest.main()
