# SPDX-License-Identifier: MIT
"""What holds for `privbox run`, `explain` and their files in both modes that box.

usage: run_checks.py MODE PROGRAMS [TEST...], where `build` has filled the directory PROGRAMS. The
guest is too slow to compile them.
"""

import re
import signal
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

from run_support import privbox

from harness.common import built, python_command, read_stats
from harness.launcher import boxed, outcome_of, output_of

HERE = Path(__file__).resolve().parent
BYSTANDER = HERE / "run_bystander.c"
RAW_CALLER = HERE / "run_raw_caller.c"
THROWER = HERE / "run_thrower.cpp"
BUILDS = {
    "bystander": ["gcc", BYSTANDER],
    "sanitized": ["gcc", BYSTANDER, "-fsanitize=address"],
    "static": ["gcc", BYSTANDER, "-static"],
    "musl": ["musl-gcc", BYSTANDER],
    "raw": ["gcc", RAW_CALLER],
    "own-start": ["gcc", RAW_CALLER, "-DOWN_START", "-nostdlib"],
    "gcc-unwinder": ["g++", THROWER],
    "other-unwinder": ["g++", THROWER, "-Wl,--no-as-needed", "-l:libunwind.so.8"],
}
FILES = ("PRIVBOX_STATS", "PRIVBOX_REPORT", "PRIVBOX_IMAGE")

mode = programs = None


def build(directory):
    for name, command in BUILDS.items():
        output_of([*command, "-o", directory / name])


def command_for(checked_mode, directory):
    return python_command(__file__, checked_mode, str(directory))


class Case(unittest.TestCase):
    def setUp(self):
        self.scratch = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.bystander = programs / "bystander"

    def same(self, *command, **variables):
        """Gives the output, once the command has succeeded natively and boxed alike."""
        native = outcome_of(command, variables=variables)
        self.assertEqual((native.status, native.errors), (0, b""))
        self.assertEqual(outcome_of(boxed(command, mode), variables=variables), native)
        return native.output.decode()

    def explain(self, *arguments):
        outcome = privbox("explain", "--mode", mode, *arguments)
        return (outcome.output + outcome.errors).decode()


class ProgramsAreUnchanged(Case):
    def test_no_library_comes_along_in_the_programs_scope(self):
        def objects(command):
            return set(re.findall(rb"[^/]+\.so\S*$", output_of(command), re.M))

        command = ["cat", "/proc/self/maps"]
        added = objects(boxed(command, mode, batched=True)) - objects(command)
        names = {name.partition(b".")[0] for name in added}
        self.assertEqual(
            names - {b"libZycore"}, {b"libprivbox-run", b"libprivbox-batch", b"libZydis"}
        )
        look = "import ctypes; print(hasattr(ctypes.CDLL(None), 'ZydisGetVersion'))"
        self.assertEqual(
            output_of(boxed([sys.executable, "-c", look], mode, batched=True)), b"False\n"
        )

    def test_auxiliary_vector_follows_the_environment(self):
        for variables in ({}, {"LD_PRELOAD": "libm.so.6"}):
            self.assertEqual(self.same(self.bystander, "auxv", **variables), "page 4096\n")
            self.same("env", self.bystander, "auxv", **variables)

    def test_children_that_cannot_take_the_library_see_nothing_of_it(self):
        script = 'for name in musl static sanitized; do env -i A=1 "$0/$name" environment; done'
        self.assertEqual(self.same("sh", "-c", script, programs), "A=1\n" * 3)

    def test_cancellation_passes_through_the_library(self):
        self.assertEqual(self.same(self.bystander, "cancel"), "cleaned\n")

    def test_exception_passes_through_the_library(self):
        for name in ("gcc-unwinder", "other-unwinder"):
            self.assertEqual(self.same(programs / name), "caught 7\n")

    def test_longest_command_line(self):
        self.assertGreater(int(self.same(self.bystander, "fill")), 130_000)

    def test_long_shell_command_full_of_quotes(self):
        for words in ("'a' " * 15000, "'a' \"b\" " * 15000):
            self.assertEqual(self.same(self.bystander, "system", f"set {words}; echo $1"), "a\n")

    def test_mlockall_of_an_ordinary_user(self):
        text = self.same(self.bystander, "lock", "as nobody")
        self.assertIn("both: Success, old locked, new locked, little", text)
        self.assertIn("beyond the limit: Cannot allocate memory", text)

    def test_mlockall_leaves_the_box_unlocked_and_working(self):
        stats = self.scratch / "stats"
        text = self.same(self.bystander, "lock", PRIVBOX_STATS=str(stats))
        self.assertIn("current: Success, old locked, new free, little", text)
        [line] = read_stats(stats)
        self.assertEqual(line["mode"], mode)
        self.assertGreater(line["gate_calls"], 30)


class Files(Case):
    def test_image_is_the_first_process_s(self):
        def image_of(script):
            image = self.scratch / "image"
            output_of(["env", f"PRIVBOX_IMAGE={image}", *boxed(["sh", "-c", script], mode)])
            self.assertEqual(privbox("verify", image).status, 0)
            return image.stat().st_size

        # The child's is the larger.
        self.assertLess(image_of("perl -e 1; :"), image_of("exec perl -e 1"))

    def check_told(self, variable, cause, path, prefix=()):
        command = [*prefix, "env", f"{variable}={path}", *boxed(["sh", "-c", "exit 7"], mode)]
        outcome = outcome_of(command)
        self.assertRegex(outcome.errors.decode(), rf"\Aprivbox: cannot write {variable}: {cause}")
        self.assertEqual(outcome.status, 7)

    def test_failed_write_is_told_and_changes_no_status(self):
        for variable in FILES:
            with self.subTest(variable):
                self.check_told(variable, "No space left", "/dev/full")
                file = self.scratch / variable
                self.check_told(variable, "File too large", file, ["prlimit", "--fsize=50"])
                self.assertEqual(file.read_bytes(), b"")

    def test_pipe_that_has_lost_its_reader(self):
        # It writes until the reader has gone.
        waiting = 'trap "" PIPE; while echo 2>&-; do :; done 1>&3; trap - PIPE; exit 7'
        script = 'mkfifo "$0"; head -c1 "$0" >/dev/null & PRIVBOX_STATS=$0 "$@" 3>"$0"'
        command = ["sh", "-c", script, self.scratch / "pipe", *boxed(["sh", "-c", waiting], mode)]
        outcome = outcome_of(command)
        self.assertIn(b"cannot write PRIVBOX_STATS: Broken pipe", outcome.errors)
        self.assertEqual(outcome.status, 7)


class Tools(Case):
    def test_explain_says_whose_calls_it_cannot_see(self):
        for name in ("raw", "own-start"):
            text = self.explain("--", programs / name)
            self.assertRegex(text, f"cannot see the system calls of \\S+/{name}: .* Go's")
            self.assertNotRegex(text, "--mode|--all")
        text = self.explain("--all", "--", "sh", "-c", '"$0"; :', programs / "static")
        self.assertRegex(text, f"(?s)mode {mode}: .*cannot see .*/static: it is statically linked")

    def test_run_says_so_too(self):
        outcome = outcome_of(boxed([programs / "own-start"], mode))
        self.assertRegex(outcome.errors, b"cannot see the system calls of .* own entry point")
        self.assertEqual(outcome.status, 0)

    def test_explain_names_a_missing_report(self):
        text = self.explain("--all", "--", "sh", "-c", "sh -c 'echo $$; kill -9 $$'; :")
        self.assertIn(f"Process {text.split()[0]} was boxed, and its report is missing", text)
        self.assertNotIn("Nothing was boxed", text)

    def test_explain_passes_signals_on(self):
        script = "trap 'echo usr1' USR1; trap 'exit 0' TERM; echo ready; while :; do :; done"
        explain = [built("bin/privbox"), "explain", "--mode", mode, "--all", "--"]
        command = [*explain, "sh", "-c", f"ulimit -t 60; {script}"]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            self.assertEqual(process.stdout.readline(), b"ready\n")
            process.send_signal(signal.SIGUSR1)
            self.assertEqual(process.stdout.readline(), b"usr1\n")
            process.terminate()
            self.assertIn(f"mode {mode}: ".encode(), process.stdout.read())
            self.assertEqual(process.wait(), 0)


if __name__ == "__main__":
    mode, programs = sys.argv[1], Path(sys.argv[2])
    unittest.main(argv=[sys.argv[0], *sys.argv[3:]])
