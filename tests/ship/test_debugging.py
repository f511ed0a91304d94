# SPDX-License-Identifier: MIT
"""docs/debugging.md, in the mode that PRIVBOX_MODE names: kernel in the guest, user on the host."""

import os
import re
import resource
import signal
import subprocess
import tempfile
import time
import unittest
from pathlib import Path

from harness.common import built

MODE = os.environ["PRIVBOX_MODE"]
BOXED = "ring 0\n" if MODE == "kernel" else "ring 3\n"
SUBJECT = built("bin/ship_subject")
# Reading libc's debug file, where there is one, would take most of the time.
GDB = ["gdb", "-nx", "-batch", "-iex", "set debug-file-directory", "-iex", "set auto-load off"]
CALLERS = r"in subject::obey .*\n#\d+ .* in subject::serve .*(\n#.*)*\n#\d+ (.* )?main "
# Since 2.41, glibc makes a call that can be cancelled from helpers that have no symbols.
IN_LIBC = r"(#\d .* in \?\? \(\) from .*/libc.*\n)*#\d"
READING = rf"{IN_LIBC} .*read.*\n#\d .* subject::serve "


def run(*command, letters="", **options):
    return subprocess.run(
        command, input=letters, capture_output=True, text=True, timeout=300, check=False, **options
    )


def gdb(*commands):
    return [*GDB, *(word for command in commands for word in ("-ex", command))]


class Case(unittest.TestCase):
    maxDiff = None

    def setUp(self):
        self.directory = Path(self.enterContext(tempfile.TemporaryDirectory()))

    def start(self, **options):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        server = self.enterContext(subprocess.Popen(SUBJECT, **pipes, **options))
        self.addCleanup(server.kill)
        self.assertEqual(self.ask(server, "l"), BOXED)
        return server

    def ask(self, server, letter):
        print(letter, end="", file=server.stdin, flush=True)
        return server.stdout.readline()

    def wait_until_reading(self, server):
        while not Path(f"/proc/{server.pid}/syscall").read_text().startswith("0 0x0 "):
            time.sleep(0.01)


class Strace(Case):
    def test_shows_gate_calls_and_leaves_the_thread_boxed(self):
        result = run("strace", "-e", "trace=getppid,write", SUBJECT, letters="gg")
        self.assertEqual(result.stdout, 2 * BOXED + "done\n")
        call = rf'getppid\(\) += \d+\nwrite\(1, "{BOXED.strip()}\\n", 7\) += 7\n'
        self.assertRegex(result.stderr, 2 * call)


class Gdb(Case):
    def test_stops_at_breakpoints_in_a_program_that_it_starts(self):
        # The second is set once its code has been translated, and the first has been deleted.
        commands = [
            "break subject::leaf",
            "run",
            "bt",
            "finish",
            "delete",
            "break subject::compute",
        ]
        commands += ["continue", "bt", "delete", "continue"]
        output = run(*gdb(*commands), SUBJECT, letters="gl.gc").stdout
        self.assertRegex(output, rf"{BOXED}\nBreakpoint 1, subject::leaf \(value=.*42\)")
        self.assertRegex(output, rf"#0  subject::leaf .*\n#1 .* {CALLERS}")
        self.assertRegex(output, rf"{BOXED}\nBreakpoint 2, subject::compute ")
        self.assertRegex(output, rf"#0  subject::compute .*\n#1 .* {CALLERS}")
        self.assertIn("exited normally", output)

    def test_attaches_to_a_running_server(self):
        server = self.start()
        self.wait_until_reading(server)
        send = f"shell printf gl >/proc/{server.pid}/fd/0"
        commands = ["bt", "break subject::leaf", send, "continue", "bt"]
        output = run(*gdb(*commands), "-p", str(server.pid)).stdout
        self.assertRegex(output, rf"#0  <signal handler called>\n{READING}")
        self.assertRegex(output, rf"#0  subject::leaf \(value=.*42\).*\n#1 .* {CALLERS}")
        self.assertEqual([server.stdout.readline() for _ in "gl"], [BOXED, "ring 3\n"])
        self.assertEqual(self.ask(server, ".g"), BOXED)


class Stepping(Case):
    """Too slow for the guest, and the twin is the same in both modes."""

    def test_unwinds_from_every_instruction_of_the_twin(self):
        script = self.directory / "steps"
        script.write_text("stepi\nbt\necho ==\\n\n" * 250)
        # The first rounds translate, so that this one takes no side exit.
        commands = ["starti", "watch *(long*)&subject::sink", "continue", "continue 2", "delete"]
        output = run(*gdb(*commands, f"source {script}"), SUBJECT, letters="f").stdout
        traces = output.split("==\n")[:-1]
        self.assertEqual(len(traces), 250)
        self.assertRegex(output, r"called>\n#1 .*printf")
        # At a `ret` gdb trusts the stack over any table.
        whole = [
            re.search(r"called>\n(#.*\n)*#.*::format .*\n(#.*\n)*#.* main ", t) for t in traces
        ]
        self.assertGreater(sum(map(bool, whole)), 230)


class CoreDump(Case):
    def dump(self, letters, sent=None):
        Path("/proc/sys/kernel/core_pattern").write_text("core")
        Path("/proc/sys/kernel/core_uses_pid").write_text("0")
        resource.setrlimit(resource.RLIMIT_CORE, (resource.RLIM_INFINITY,) * 2)
        server = self.start(cwd=self.directory)
        for letter in letters:
            self.assertIn(self.ask(server, letter), (BOXED, ""))
        if sent:
            self.wait_until_reading(server)
            server.send_signal(sent)
        return -server.wait(300)

    def read_core(self, *commands):
        self.assertLess((self.directory / "core").stat().st_size, 256 << 20)
        return run(*gdb(*commands), SUBJECT, self.directory / "core").stdout

    def test_a_fault_shows_the_original_program_counter(self):
        self.assertEqual(self.dump("tds"), signal.SIGSEGV)
        address = "p $_siginfo._sifields._sigfault.si_addr"
        output = self.read_core(
            "p (long)$pc == (long)&faulting_store", "p/x $r10", address, "thread apply all bt"
        )
        self.assertRegex(output, r"\n\$1 = true\n\$2 = 0x1010\n\$3 = .* 0x18\n")
        self.assertRegex(output, rf"#0 .* subject::crash .*\n#1 .* {CALLERS}")
        self.assertRegex(output, rf"called>\n{IN_LIBC} .*pause.*\n#\d .* subject::sleep_for_good ")

    def test_abort_is_native_too(self):
        self.assertEqual(self.dump("a"), signal.SIGABRT)
        output = self.read_core("bt")
        self.assertRegex(output, rf"in abort .*\n#\d+ .* {CALLERS}")
        self.assertNotIn("signal handler", output)

    def test_a_signal_from_outside_keeps_its_sender(self):
        self.assertEqual(self.dump("g", signal.SIGQUIT), signal.SIGQUIT)
        output = self.read_core("p $_siginfo._sifields._kill.si_pid", "bt")
        self.assertRegex(output, rf"= {os.getpid()}\n{READING}")


class Perf(Case):
    def test_the_report_names_a_boxed_function(self):
        data = self.directory / "data"
        record = ["perf", "record", "-q", "-N", "-B", "--no-bpf-event", "-e", "cpu-clock:u"]
        result = run(*record, "-F", "200", "-o", data, SUBJECT, letters="c")
        self.assertEqual(result.stdout, BOXED + "done\n", result.stderr)
        report = run("perf", "report", "-i", data, "--stdio", "--sort", "dso,symbol").stdout
        self.assertRegex(report, r"%  \[JIT\] tid \d+ +\[\.\] subject::compute\(\)")

    def test_the_map_of_a_running_server(self):
        server = self.start(env=os.environ | {"PRIVBOX_PERF_MAP": "1"})
        names = Path(f"/tmp/perf-{server.pid}.map")
        self.addCleanup(names.unlink)
        self.assertRegex(names.read_text(), r"(?m)^[0-9a-f]+ [0-9a-f]+ _ZN7subject4leafEl$")
        self.assertRegex(names.read_text(), r"(?m) read$")
        self.assertEqual(names.stat().st_mode & 0o777, 0o600)
        self.assertFalse(Path(f"/tmp/perf-{self.start().pid}.map").exists())


class Sanitizers(Case):
    def check_native(self, sanitizer, name, letters):
        program = built(f"bin/ship_subject_{sanitizer}")
        refused = run(program)
        self.assertEqual((refused.returncode, refused.stdout), (1, ""))
        self.assertIn(f"it is built with {name}", refused.stderr)
        return run(program, letters=letters, env=os.environ | {"PRIVBOX_MODE": "auto"})

    def test_address_runs_natively_and_reports(self):
        result = self.check_native("address", "AddressSanitizer", "go")
        self.assertEqual(result.stdout, "ring 3\n")
        self.assertRegex(result.stderr, r"heap-buffer-overflow(.*\n)+ +#0 .* subject::overrun")

    def test_thread_runs_natively(self):
        result = self.check_native("thread", "ThreadSanitizer", "gl")
        self.assertEqual((result.stdout, result.stderr), ("ring 3\nring 3\ndone\n", ""))

    def test_undefined_runs_boxed_and_reports(self):
        result = run(built("bin/ship_subject_undefined"), letters="ug")
        self.assertEqual(result.stdout, 2 * BOXED + "done\n")
        self.assertRegex(result.stderr, r"subject.cpp:\d+:\d+: runtime error: shift exponent 40")


if __name__ == "__main__":
    unittest.main()
