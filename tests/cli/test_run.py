# SPDX-License-Identifier: MIT
"""`privbox run` on this machine's own kernel."""

import shutil
import signal
import subprocess
import unittest
from pathlib import Path

from run_support import SubjectTest, places, privbox

from harness.common import read_stats
from harness.launcher import boxed, outcome_of

STARTERS = """fork execv execvp execve execvpe execveat fexecve execl execlp execle posix_spawn
    posix_spawnp system popen""".split()
BARE = "void _start(void) { for (;;); }"


class RunTest(SubjectTest):
    def same(self, command, **options):
        native = outcome_of(command, **options)
        for everything in (True, False):
            with self.subTest(command=command, everything=everything):
                self.assertEqual(outcome_of(boxed(command, "user", everything), **options), native)
        return native

    def where(self, *arguments, mode="user", everything=True):
        outcome = outcome_of(boxed([self.subject, *arguments], mode, everything))
        self.assertEqual((outcome.status, outcome.errors), (0, b""))
        return places(outcome.output)

    def test_arguments(self):
        words = ["", "a b", "--", "--all", "--help", "$x'\"\\", "\n", "[a,b]", "\udcff"]
        output = self.same(["printf", "<%s>", *words]).output
        self.assertEqual(output, b"<><a b><--><--all><--help><$x'\"\\><\n><[a,b]><\xff>")

    def test_environment(self):
        for variables in ({}, {"LD_PRELOAD": ""}, {"LD_PRELOAD": "libm.so.6 libdl.so.2"}):
            self.assertIn(b"PATH=", self.same(["env"], variables=variables).output)
            self.same(["bash", "-c", "env; env -i A=1 env"], variables=variables)
            self.same([self.subject, "system", "env | sort"], variables=variables)

    def test_own_preload_is_loaded(self):
        source = "int geteuid(void) { return 4242; }"
        variables = {"LD_PRELOAD": str(self.compile_c("own.so", source, "-shared", "-fPIC"))}
        self.assertEqual(self.same(["sh", "-c", "id -u"], variables=variables).output, b"4242\n")

    def test_streams_and_status(self):
        given = bytes(range(256)) * 1000
        native = self.same(["sh", "-c", "cat; echo oh >&2; exit 42"], given=given)
        self.assertEqual((native.status, native.output, native.errors), (42, given, b"oh\n"))

    def test_no_descriptor_is_left_open(self):
        self.same(["ls", "/proc/self/fd"])

    def test_death_by_signal(self):
        self.assertEqual(self.same(["sh", "-c", "kill -TERM $$"]).status, -signal.SIGTERM)

    def test_inherited_signal_state(self):
        # Not SigCgt, which shows the hidden handler for core dumps.
        script = ["grep", "-E", "^Sig(Ign|Blk)", "/proc/self/status"]
        ignoring = ["env", "--ignore-signal=USR1,QUIT", "--block-signal=USR2"]
        self.assertEqual(outcome_of([*ignoring, *boxed(script)]), outcome_of([*ignoring, *script]))

    def test_signal_reaches_handler(self):
        script = "trap 'echo caught; exit 9' TERM; echo ready; while :; do :; done"
        command = ["timeout", "-s", "KILL", "60", *boxed(["sh", "-c", f"echo $$; {script}"])]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            pid = process.stdout.readline().strip()
            self.assertEqual(process.stdout.readline(), b"ready\n")
            outcome_of(["sh", "-c", b"kill -TERM " + pid])
            self.assertEqual((process.stdout.read(), process.wait()), (b"caught\n", 9))

    def test_raw_handler_and_code_written_through_proc(self):
        program = self.compile_c("unseen", Path(__file__).with_name("run_unseen.c").read_text())
        for everything in (True, False):
            outcome = outcome_of(boxed([program], "user", everything))
            self.assertEqual((outcome.status, outcome.output), (0, b"7 1 2\n"))
            self.assertIn(b"goes on natively", outcome.errors)

    def test_dlerror_is_kept(self):
        self.assertEqual(self.same([self.subject, "dlerror"]).output, b"kept\n")

    def test_all_reaches_threads(self):
        self.assertEqual(self.where("threads"), {"pthread_create": "boxed", "thrd_create": "boxed"})

    def test_all_reaches_children_and_programs(self):
        self.assertEqual(self.where("programs"), dict.fromkeys(STARTERS, "boxed"))

    def test_mode_off_boxes_nothing(self):
        self.assertEqual(self.where("programs", mode="off"), dict.fromkeys(STARTERS, "native"))

    def test_default_boxes_only_the_thread_that_calls(self):
        expected = {"computing": "native", "calling": "boxed", "waiting": "native"}
        self.assertEqual(self.where("loops", everything=False), expected)

    def test_thread_leaves_when_calls_grow_rare(self):
        expected = {"calling": "boxed", "resting": "native"}
        self.assertEqual(self.where("phases", everything=False), expected)

    def test_child_of_vfork_leaves_its_parent_alone(self):
        expected = {"child": "native", "parent": "native", "calling": "boxed"}
        self.assertEqual(self.where("vfork", everything=False), expected)

    def test_default_gates_an_unmodified_loop(self):
        stats = self.directory / "stats"
        command = boxed("dd if=/dev/zero of=/dev/null bs=1 count=50000".split(), everything=False)
        self.assertEqual(outcome_of(command, variables={"PRIVBOX_STATS": str(stats)}).status, 0)
        self.assertGreaterEqual(read_stats(stats)[0]["gate_calls"], 99_000)

    def test_script(self):
        script = self.directory / "script"
        script.write_text(f'#!/bin/sh\n{self.subject} say "$1"\n')
        script.chmod(0o755)
        self.assertEqual(outcome_of(boxed([script, "script"])).output, b"script boxed\n")

    def test_refused_programs(self):
        static = self.compile_c("static", BARE, "-static", "-nostdlib")
        script = self.directory / "static-script"
        script.write_text(f"#!{static}\n")
        script.chmod(0o755)
        cases = [
            (static, "statically linked"),
            (self.compile_c("static-pie", BARE, "-static-pie", "-nostdlib"), "statically linked"),
            (script, "statically linked"),
            (self.compile_c("narrow", BARE, "-m32", "-static", "-nostdlib"), "a 32-bit program"),
        ]
        for name, bits in (("setuid", 0o4755), ("setgid", 0o2755)):
            shutil.copy(self.subject, self.directory / name)
            (self.directory / name).chmod(bits)
            cases.append((self.directory / name, name))
        for program, cause in cases:
            with self.subTest(program=program):
                self.assert_fails(outcome_of(boxed([program])), 126, f"it is {cause}.\n  \\w")

    def test_bad_commands(self):
        self.assert_fails(privbox("run", "--", "no-such-program"), 127, "no such program")
        self.assert_fails(privbox("run", "--", ""), 127, "no such program")
        self.assert_fails(privbox("run", "--", "/etc/passwd"), 126, "not an executable")
        self.assert_fails(privbox("run", "--", "/etc"), 126, "not an executable")
        self.assert_fails(privbox("run"), 2, "no command")
        self.assert_fails(privbox("run", "ls", "-l"), 2, "-- COMMAND")
        self.assert_fails(privbox("run", "--mode", "fast", "--", "true"), 2, 'unknown mode "fast"')

    def test_stock_kernel(self):
        if Path("/proc/self/privbox").exists():
            self.skipTest("this kernel has the patch")
        for scope in ([], ["--all"]):
            outcome = privbox("run", "--mode", "kernel", *scope, "--", "echo", "ran")
            self.assert_fails(outcome, 1, "in mode kernel: the running kernel has no Privbox")
        self.assertEqual(self.where("say", "auto", mode="auto"), {"auto": "native"})


if __name__ == "__main__":
    unittest.main()
