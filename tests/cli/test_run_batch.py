# SPDX-License-Identifier: MIT
"""`privbox run --batch` gives a client the bytes that the server in scripted/ gives it plainly."""

import contextlib
import random
import signal
import socket
import struct
import tempfile
import unittest
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from run_batch_support import PATIENCE_SECONDS, BatchTest, batched, needs_uring

from harness.launcher import outcome_of, output_of
from harness.servers import LOOPBACK

SOURCES = Path(__file__).with_name("scripted")
HOLDABLE = "write send writev sendmsg".split()
BETWEEN = """more pwritev2 sendmmsg sendfile splice thread plugin cork uncork blocking
    nonblocking""".split()
SHARING = "dprintf syscall dup dup2 dupfd rights fork vfork spawn system".split()
CLOSING = "close close_range fdopen replace shutdown".split()
STORMS = "storm storm_siginfo storm_nodefer storm_resethand".split()
BOXES = (["--mode", "user"], ["--mode", "user", "--all"])
BUSY = "write turn " * 2000
PROGRAMS = Path(unittest.enterModuleContext(tempfile.TemporaryDirectory()))
SERVER = PROGRAMS / "server"


def setUpModule():
    plugin = SOURCES / "plugin.c"
    parts = sorted(set(SOURCES.glob("*.c")) - {plugin})
    for arguments in (
        [*parts, "-rdynamic", "-o", SERVER],
        [*parts, "-rdynamic", "-o", "inline-server", plugin, "-DINLINE"],
        [plugin, "-shared", "-fPIC", "-o", "plain.so"],
        [plugin, "-shared", "-fPIC", "-o", "inline.so", "-DINLINE"],
    ):
        output_of(["gcc", "-D_GNU_SOURCE", "-Wall", "-Werror", *arguments], PROGRAMS)


def connected(address, script):
    connection = socket.create_connection(address, PATIENCE_SECONDS)
    connection.sendall(script.encode() + b"\n")
    return connection


def reply_to(address, script):
    reply = bytearray()
    with connected(address, script) as connection:
        while more := connection.recv(65536):
            reply += more
            if b"?" in more:
                connection.sendall(b"!")
    return bytes(reply)


def random_script(chance):
    kinds = chance.choices(
        [HOLDABLE, ["turn"], BETWEEN, ["spin"], SHARING], [60, 20, 20, 1, 2], k=30
    )
    return " ".join(["write", *map(chance.choice, kinds), chance.choice([*CLOSING, "write"])])


class Scripted(BatchTest):
    @contextlib.contextmanager
    def serving(self, launch, clients=1, variables=None, server=SERVER):
        with socket.create_server((LOOPBACK, 0)) as listener:
            command = launch([server, str(listener.fileno()), str(clients)])
            inherited = [listener.fileno()]
            with self.started(command, variables, cwd=PROGRAMS, pass_fds=inherited) as process:
                address = listener.getsockname()
                listener.close()
                yield process, address

    def served(self, scripts, launch=batched, **options):
        """The replies to a few clients at a time, and the server's status."""
        with (
            ThreadPoolExecutor(4) as clients,
            self.serving(launch, len(scripts), **options) as (process, address),
        ):
            replies = list(clients.map(lambda script: reply_to(address, script), scripts))
            return replies, process.wait(PATIENCE_SECONDS)

    def same(self, *scripts, launch=batched, status=0, notice=None, **options):
        plain = self.served(scripts, list, **options)
        self.assertEqual((plain[1], self.errors()), (status, ""))
        self.assertTrue(all(plain[0]))
        self.assertEqual(self.served(scripts, launch, **options), plain, self.errors())
        self.assertRegex(self.errors(), f"^privbox: not batching .*{notice}" if notice else "^$")

    def each_after_a_held_write(self, steps, then=" write turn write"):
        for step in steps:
            with self.subTest(step):
                self.same(f"write {step}{then}")
                self.assert_held()


class Calls(Scripted):
    def test_each_ordinary_write_is_held(self):
        self.same(" ".join(HOLDABLE))
        self.assert_held(len(HOLDABLE))

    def test_other_writes_and_options_keep_their_place(self):
        self.each_after_a_held_write(BETWEEN)

    def test_shared_socket(self):
        self.each_after_a_held_write(SHARING)

    def test_closed_socket(self):
        self.each_after_a_held_write(CLOSING, then="")

    def test_end_of_the_process(self):
        for step, status in (("exit", 3), ("_exit", 4), ("pthread_exit", 0)):
            with self.subTest(step):
                self.same(f"write {step}", status=status)
                self.assert_held()

    def test_ends_that_leave_no_stats_line(self):
        self.same("write exec")
        self.same("write abort", status=-signal.SIGABRT)

    def test_thread_that_waits_for_the_answer_to_a_held_write(self):
        for step in ("spin", "block"):
            with self.subTest(step):
                self.same(step)
                self.assert_held()

    def test_watchdog_is_in_nobodys_way(self):
        self.each_after_a_held_write(
            ["unshare", "cancel", "unshare turn write setuid", "no_new_privs all_restricted"]
        )

    def test_child_can_use_the_loader(self):
        self.each_after_a_held_write(["forks_beside_a_loop"])

    def test_what_could_overtake_ends_batching(self):
        for step, cause in (
            ("dlsym", "it looks up glibc's write"),
            ("deepbind", "RTLD_DEEPBIND"),
            ("inline", "inline.so makes system calls without glibc"),
            ("bare_fork", "without fork"),
            ("unshare_files", "descriptors of its own"),
        ):
            with self.subTest(step):
                self.same(f"write {step} turn write {step} write", notice=cause)
                self.assertEqual(self.held(), {self.back_end: 1})

    def test_code_that_is_loaded_during_another_threads_turn(self):
        self.same("racing_load turn write", notice="inline.so makes system calls")
        self.assert_held()

    def test_program_with_its_own_system_calls_is_not_batched(self):
        self.same("write", server=PROGRAMS / "inline-server", notice="it makes system calls")
        self.assertEqual(self.held(), {})

    def check_storm(self, script, launch=batched):
        """A handler writes how many steps it saw done, which says where its bytes belong."""
        [reply], status = self.served([f"{script} {BUSY}calm"], launch)
        self.assertEqual(status, 0, self.errors())
        first = len(script.split())
        written, from_handlers = first, 0
        for record in reply.decode().split(";")[:-1]:
            if record.startswith("<"):
                from_handlers += 1
                self.assertIn(max(int(record[1:]), first), (written - 1, written))
            else:
                self.assertEqual(int(record.rstrip(".")), written)
                written += 1
        self.assertEqual(written - first, BUSY.count("write"))
        self.assertGreater(from_handlers, 0)

    def test_handlers_write_in_a_storm(self):
        for storm in STORMS:
            with self.subTest(storm):
                self.check_storm(storm)
                self.assert_held(1000)

    def test_handlers_write_in_a_box(self):
        for storm in ("storm_nodefer", "storm_resethand"):
            with self.subTest(storm):
                self.check_storm(storm, lambda command: batched(command, *BOXES[1]))
                self.assert_held(1000)

    def test_queued_signals_all_arrive_in_order(self):
        self.same(f"queue {BUSY}all_taken")
        self.assert_held(1000)

    def test_signal_during_the_send_ends_the_wait(self):
        for step in ("interrupted", "jump"):
            with self.subTest(step):
                self.same(f"{step} turn write")
                self.assert_held(2)

    def test_slow_reader_gets_all_that_the_server_was_told_it_wrote(self):
        for script in ("fill", "lowat fill", "lowat fill _exit"):
            with self.subTest(script), self.serving(batched) as (process, address):
                with connected(address, script) as connection:
                    total = int(process.stdout.readline())
                    process.wait(PATIENCE_SECONDS)
                    reply = connection.makefile("rb").read()
                expected = bytes(range(251)) * (total // 251 + 1)
                self.assertEqual(len(reply), total)
                self.assertTrue(reply == expected[:total])
                self.assert_held()

    def test_reset_is_reported_as_it_is_plainly(self):
        for launch in (list, batched):
            with self.serving(launch) as (process, address):
                with connected(address, "reset") as connection:
                    connection.setsockopt(
                        socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0)
                    )
                    self.assertEqual(process.stdout.readline(), b"ready\n")
                output, _ = process.communicate(timeout=PATIENCE_SECONDS)
                self.assertEqual((output, process.returncode), (b"ECONNRESET\nEPIPE\n", 0))
        self.assert_held()

    def test_random_scripts(self):
        for seed, box in enumerate([[], [], [], *BOXES]):
            with self.subTest(seed=seed, box=box):
                chance = random.Random(seed)
                scripts = [random_script(chance) for _ in range(24)]
                self.same(*scripts, launch=lambda command, box=box: batched(command, *box))
                self.assert_held()

    def test_watchdog_in_a_box(self):
        self.same("spin block unshare turn spin", launch=lambda c: batched(c, *BOXES[1]))
        self.assert_held(2)

    def test_children_inherit_the_request_and_never_see_it(self):
        script = 'env | grep -e ^LD_PRELOAD -e ^PRIVBOX_RUN >&2; unset PRIVBOX_BATCH; "$@"; true'
        self.same("write", launch=lambda command: batched(["sh", "-c", script, "sh", *command]))
        self.assert_held()


@needs_uring
class Uring(Calls):
    back_end = "uring"

    def test_demand_is_an_error_under_the_programs_own_filter(self):
        for step in ("deny_uring", "allow_few"):
            self.assertEqual(self.served([f"write {step} write"]), ([b"0;"], 1))
            self.assertIn("PRIVBOX_BATCH=uring: its own seccomp filter may forbid", self.errors())


class Choosing(Scripted):
    back_end = "auto"

    def test_own_filter_against_io_uring_leaves_calls(self):
        self.same("write deny_uring turn write turn write")
        self.assert_held(3, "calls")

    def test_own_narrow_filter_ends_batching(self):
        self.same("write allow_few write turn write", notice="its seccomp filter may forbid")
        self.assertEqual(sum(self.held().values()), 1)

    def test_signals_need_no_call_that_a_narrow_filter_forbids(self):
        script = f"storm allow_few {BUSY * 2}calm"
        self.assertEqual(self.served([script])[1], 0, self.errors())

    def test_inherited_filter_leaves_calls(self):
        filtered = {"SCRIPTED_FILTER": "1"}
        served = self.served(["write"], lambda c: [SERVER, *batched(c)], variables=filtered)
        self.assertEqual(served, ([b"0;"], 0))
        self.assert_held(1, "calls")

    def test_missing_back_end_is_an_error(self):
        variables = {"SCRIPTED_FILTER": "1", "PRIVBOX_BATCH": "uring"}
        outcome = outcome_of([SERVER, *batched(["echo", "ran"])], variables=variables)
        self.assertEqual((outcome.status, outcome.output), (1, b""))
        self.assertIn(b"PRIVBOX_BATCH=uring: a seccomp filter forbids io_uring", outcome.errors)

    def test_bad_settings(self):
        for name, value in (("PRIVBOX_BATCH", "fast"), ("PRIVBOX_BATCH_LEAST", "0")):
            outcome = outcome_of(batched(["echo", "ran"]), variables={name: value})
            self.assertEqual((outcome.status, outcome.output), (2, b""))
            self.assertIn(f'cannot use {name}="{value}"', outcome.errors.decode())

    def test_off(self):
        self.same("write", variables={"PRIVBOX_BATCH": "off"})
        self.assertEqual(self.held(), {})

    def test_mode_off_batches_only_on_request(self):
        def unboxed(command):
            return batched(command, "--mode", "off")

        served = self.served(["write"], lambda c: ["env", "-u", "PRIVBOX_BATCH", *unboxed(c)])
        self.assertEqual((served, self.held()), (([b"0;"], 0), {}))
        self.assertIn("mode off turns --batch off too", self.errors())
        self.same("write", launch=unboxed, variables={"PRIVBOX_BATCH": "calls"})
        self.assert_held(1, "calls")

    def test_sanitized_program_is_not_batched(self):
        options = ["-fsanitize=address", "-static-libasan"]
        source = b"int main(void) { return 7; }"
        outcome_of(["gcc", *options, "-xc", "-", "-o", "sanitized"], self.scratch, given=source)
        variables = {"ASAN_OPTIONS": "detect_leaks=0"}
        outcome = outcome_of(batched(["./sanitized"]), self.scratch, variables)
        self.assertEqual(outcome.status, 7)
        self.assertRegex(outcome.errors, b"^privbox: not batching .*: it looks up glibc's")

    def test_one_client_is_not_batched_by_default(self):
        self.same(f"{BUSY}write", variables={"PRIVBOX_BATCH_LEAST": "2"})
        self.assertEqual(self.held(), {})


if __name__ == "__main__":
    unittest.main()
