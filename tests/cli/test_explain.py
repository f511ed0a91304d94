# SPDX-License-Identifier: MIT
"""`privbox explain`."""

import os
import re
import shutil
import signal
import subprocess
import unittest

from run_support import SubjectTest, privbox

from harness.common import ROOT, built, environment
from harness.launcher import boxed, outcome_of, output_of

LINKED = """
#include <privbox.h>
#include <unistd.h>
PRIVBOX_MARKER static long tagged(void) { for (int i = 0; i < 7; ++i) getppid(); return 0; }
int main(void) { privbox_load(tagged); return privbox_invoke(tagged); }
"""
HEADER = "process 7 user 1 2 4096 61\n"


class ExplainTest(SubjectTest):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        cls.report = cls.record(cls.subject)

    @classmethod
    def record(cls, program):
        report = program.with_suffix(".report")
        outcome_of(boxed([program, "cpuid"]), variables={"PRIVBOX_REPORT": str(report)})
        return report

    def explain(self, *arguments, status=0):
        outcome = privbox("explain", *arguments)
        self.assertEqual((outcome.status, outcome.errors), (status, b""))
        return outcome.output.decode()

    def written(self, text):
        (self.directory / "written").write_text(text)
        return self.directory / "written"

    def symbol(self):
        table = output_of(["nm", "-S", self.subject]).decode()
        found = re.search(r"(\w+) (\w+) T _ZN6shapes13ask_processorEi", table)
        return int(found[1], 16), int(found[2], 16)

    def test_exits_are_ranked_with_reason_and_remedy(self):
        exits = self.explain(self.report).partition("\nSide exits: ")[2]
        self.assertRegex(
            exits,
            r"\A.*\n\n  instruction: cpuid is not allowed.*\n  remedy: \w.*\n"
            r" +1234  shapes::ask_processor\(int\)\+0x\w+ \(subject\): cpuid\n",
        )
        counts = [int(count) for count in re.findall(r"^ +(\d+)  ", exits, re.M)]
        self.assertEqual((len(counts), counts), (10, sorted(counts, reverse=True)))

    def test_sizes_add_up(self):
        text = self.explain("--top", "0", self.report)
        found = re.search(r"(\d+) +(\d+)  /\S+/subject\n((?: +\d+ +\d+    .*\n)+)", text)
        rows = [row.split(maxsplit=2) for row in found[3].splitlines()]
        for column in (0, 1):
            self.assertEqual(sum(int(row[column]) for row in rows), int(found[column + 1]))
        sizes = {name: int(native) for native, _, name in rows}
        self.assertEqual(sizes["shapes::ask_processor(int)"], self.symbol()[1])

    def test_function_by_any_of_its_names(self):
        names = "ask_processor shapes::ask_processor shapes::ask_processor(int)"
        for name in (*names.split(), "_ZN6shapes13ask_processorEi"):
            text = self.explain("--function", name, self.report)
            self.assertRegex(text, rf"\n +{self.symbol()[0]:x}  \w+")
            self.assertRegex(text, r"  ret +\w+  \w+ .*\n.*r10")
            self.assertRegex(text, r"1234  shapes::ask_processor")

    def test_unknown_function(self):
        outcome = privbox("explain", "--function", "processor", self.report)
        self.assert_fails(outcome, 1, r'(?s)named "processor".*Similar: shapes::ask_processor')

    def test_stripped(self):
        stripped = self.directory / "stripped"
        output_of(["strip", self.subject, "-o", stripped])
        text = self.explain("--function", f"stripped+{self.symbol()[0]:#x}", self.record(stripped))
        self.assertRegex(text, r"1234  stripped\+0x\w+: cpuid")

    def test_program_changed_or_gone(self):
        program = self.directory / "changing"
        shutil.copy(self.subject, program)
        report = self.record(program)
        shutil.copy("/bin/sh", program)
        self.assertRegex(self.explain(report), r"(?s)no symbols: it differs.*1234  changing\+0x")
        program.unlink()
        self.assertRegex(self.explain(report), r"(?s)no symbols: it cannot.*1234  changing\+0x")

    def test_command(self):
        text = self.explain("--function", "getppid", "--", self.subject, "loops")
        self.assertRegex(text, r"(?s)calling boxed\n.*libc.so.6.*  syscall .*call \w+ <gate>")
        self.assertIn("Nothing was boxed", self.explain("--", "true"))

    def test_each_process_and_the_status(self):
        text = self.explain("--all", "--", "sh", "-c", "/bin/true; exit 3", status=3)
        self.assertEqual(re.findall(r"^(\S+), process \d+", text, re.M), ["/bin/true", "sh"])

    def test_linked_program_runs_as_it_is(self):
        libraries = [built("lib/libprivbox_c.a"), *"-lZydis -lboost_context".split()]
        options = [
            "-O1",
            "-s",
            "-Wl,-z,now",
            f"-I{ROOT / 'include'}",
            *libraries,
            "-lstdc++",
            "-lm",
        ]
        linked = self.compile_c("linked", LINKED, *options)
        text = self.explain("--top", "0", "--", linked)
        self.assertIn(": 7 gate calls", text)
        self.assertNotIn("libprivbox-run", text)
        self.assertIn("libprivbox-run", self.explain("--all", "--", linked))

    def test_server_is_stopped_through_explain(self):
        script = "trap 'exit 0' TERM; echo ready; while :; do :; done"
        explain = [built("bin/privbox"), "explain", "--all", "--", "sh", "-c", script]
        command = ["timeout", "-s", "KILL", "60", "sh", "-c", 'echo $$; exec "$@"', "sh", *explain]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            pid = process.stdout.readline().strip()
            self.assertEqual(process.stdout.readline(), b"ready\n")
            outcome_of(["sh", "-c", b"kill -%d %s" % (signal.SIGTERM, pid)])
            self.assertIn(b"Boxed code", process.stdout.read())
            self.assertEqual(process.wait(), 0)

    def test_every_kind_of_exit_has_advice(self):
        source = (ROOT / "jit/runtime/report/report.hpp").read_text()
        kinds = set(re.findall(r'"(\w+)"', re.search(r"kExitNames = {(.*?)}", source, re.S)[1]))
        self.assertIn("foreign", kinds)
        # The runtime does not log these two.
        lines = [f"exit 1000 {kind} 1 90\n" for kind in kinds - {"refused", "forked"}]
        report = self.written(HEADER + "".join(lines) + "code 1000 83000 90 90\nend\n")
        text = self.explain("--top", "0", report)
        self.assertEqual(text.count("remedy: "), len(lines))
        self.assertNotIn("does not know", text)

    def test_report_that_an_editor_has_saved(self):
        text = self.report.read_text()
        expected = self.explain(self.report)
        for saved in (text.replace("\n", "\r\n"), "\ufeff" + text, text + "\n", text[:-1]):
            self.assertEqual(self.explain(self.written(saved)), expected)

    def test_child_ends_with_explain(self):
        command = [built("bin/privbox"), "explain", "--", "sh", "-c", "echo; read line; echo on"]
        variables = environment(TMPDIR=str(self.directory))
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen(command, env=variables, **pipes) as process:
            process.stdout.readline()
            process.kill()
            process.wait()
            process.stdin.close()
            self.assertEqual(process.stdout.read(), b"")

    def test_daemon_is_named_and_can_still_report(self):
        gate = self.directory / "gate"
        os.mkfifo(gate)
        script = '(read line <"$0"; /bin/echo done >"$0") <&- >&- 2>&- &'
        variables = {"TMPDIR": str(self.directory)}
        outcome = privbox("explain", "--all", "--", "sh", "-c", script, gate, variables=variables)
        gate.write_text("\n")
        self.assertEqual(gate.read_text(), "done\n")
        report = re.search(rb"still run.*`privbox explain (.*)`", outcome.output)[1]
        self.assertTrue(os.path.exists(report))

    def test_bad_reports(self):
        for text, pattern in {
            "": "is empty",
            "hello\n": "line 1: a report starts with",
            "x" * 2_000_000: "line 1: this is not a report",
            HEADER + "exit 10 signal 1 9": "line 2: the report is truncated",
            HEADER + "exit 10 signal 1 9\n": "line 2: a byte has one digit",
            HEADER + "exit 10 signal\n": "line 2: a field is missing",
            HEADER + "code zz 0 90 90\n": "line 2: a number is malformed",
            HEADER: "line 2: the report is truncated",
            HEADER * 2 + "end\n": "line 2: the report is truncated",
            HEADER + "what\n": "line 2: the line is of no known kind",
        }.items():
            with self.subTest(pattern):
                self.assert_fails(privbox("explain", self.written(text)), 1, pattern)
        self.assert_fails(privbox("explain", "/dev/zero"), 1, "not a report")
        self.assert_fails(privbox("explain", self.directory), 2, "Is a directory")
        self.assert_fails(privbox("explain", self.directory / "none"), 2, "No such file")

    def test_bad_commands(self):
        self.assert_fails(privbox("explain"), 2, "REPORT_FILE or")
        self.assert_fails(privbox("explain", self.report, "--", "true"), 2, "REPORT_FILE or")
        self.assert_fails(privbox("explain", "--all", self.report), 2, "excludes")
        self.assert_fails(privbox("explain", "--", "no-such-program"), 127, "no such program")
        self.assert_fails(privbox("explain", "--", "sh", "-c", "kill -9 $$"), 1, "it was killed")
        self.assert_fails(
            privbox("explain", "--mode", "off", "--", "true"), 1, "no box in mode off"
        )


if __name__ == "__main__":
    unittest.main()
