# SPDX-License-Identifier: MIT
"""`privbox profile`."""

import re
import sys
import unittest

from run_support import SubjectTest, privbox

from drivers import projection

LOOP = re.compile(
    r"^(?P<name>\S.*)\n(?P<callers>(    under .*\n)*)"
    r"  measured: (?P<calls>\d+) .*, (?P<cpu>\d+) ns of CPU each, (?P<user>\d+) ns .*\n"
    r"(?P<sites>( +\d+%.*\n)+)"
    r"  projected: (?P<here>\S+)% on this CPU, (?P<slow>\S+)% .*\n(?P<verdict>.*)\n"
    r"(?P<batching>(  .*\n)+)",
    re.M,
)

# Each pair of sockets passes a byte back and forth, so each wait finds one end of each ready.
EPOLL_LOOP = """
import os, select, socket, sys
count, kind = int(sys.argv[1]), sys.argv[2]
socket_type = socket.SOCK_DGRAM if kind == "datagram" else socket.SOCK_STREAM
pairs = [socket.socketpair(type=socket_type) for _ in range(count)]
events = select.epoll()
for pair in pairs:
    for end in pair:
        end.setblocking(kind == "blocking")
        events.register(end, select.EPOLLIN)
    pair[0].send(b"x")
for _ in range(3000):
    for fd, _ in events.poll():
        os.write(fd, os.read(fd, 1))
"""


class ProfileTest(SubjectTest):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        cls.text = privbox("profile", "--", cls.subject, "shapes").output.decode()
        cls.loops = list(LOOP.finditer(cls.text))

    def test_loops_are_ranked_and_counted(self):
        names = [loop["name"] for loop in self.loops]
        self.assertEqual(names, ["shapes::busy_loop(int)", "shapes::slow_loop()"], self.text)
        self.assertRegex(self.loops[0]["callers"], r"\A    under main\n")
        # The calls after a thread's last sample are not counted.
        for loop, calls, missed in zip(self.loops, (600_000, 3000), (2000, 130), strict=True):
            self.assertIn(int(loop["calls"]), range(calls - missed, calls + 1))

    def test_sites(self):
        sites = re.findall(r"(\d+)%  (\w+) from shapes::(\w+)", self.loops[0]["sites"])
        expected = [("getppid", "ask_twice"), ("getppid", "busy_loop"), ("getuid", "ask_twice")]
        self.assertEqual(sorted(site[1:] for site in sites), expected)
        for share, *_ in sites:
            self.assertAlmostEqual(int(share), 33, delta=12)

    def test_gain_follows_the_benchmarks_formula(self):
        crossing, gate = map(int, re.findall(r"\d+", self.text)[:2])
        machine = projection.Machine(crossing, gate)
        for loop in self.loops:
            stock = projection.Side(int(loop["cpu"]), 1)
            sides = stock, stock.boxed(int(loop["user"]))
            for column, crossing_ns in (("here", crossing), ("slow", 1000)):
                ratio = projection.speedup(*sides, machine, crossing_ns)
                # The inputs are printed rounded.
                self.assertAlmostEqual((1 + float(loop[column]) / 100) / ratio, 1, delta=0.04)
        self.assertIn("would not gain", self.loops[1]["verdict"])

    def batching(self, sockets, kind):
        text = privbox("profile", "--", sys.executable, "-c", EPOLL_LOOP, str(sockets), kind).output
        loop = LOOP.search(text.decode())
        self.assertIsNotNone(loop, text)
        return loop["batching"]

    def test_batching_gains_with_several_sockets_ready(self):
        text = self.batching(8, "stream")
        self.assertIn("8.0 sockets ready per wait", text)
        self.assertRegex(text, r"\+\S+% with uring, \+\S+% with calls, \S+% boxed with calls")
        self.assertIn("privbox run --batch", text)

    def test_batching_gives_nothing_and_says_why(self):
        self.assertRegex(self.loops[0]["batching"], "nothing: .* no events from epoll")
        self.assertRegex(self.batching(1, "stream"), "nothing: a wait finds one socket ready")
        for kind in ("datagram", "blocking"):
            self.assertRegex(self.batching(8, kind), "nothing: .* no non-blocking stream socket")

    def test_children_streams_and_status(self):
        script = "dd bs=1 status=none; exit 4"
        outcome = privbox("profile", "--", "sh", "-c", script, given=b"x" * 20_000)
        self.assertEqual((outcome.status, outcome.errors), (4, b""))
        self.assertRegex(outcome.output, rb"(?s)\Ax{20000}A null system call.*%  read from dd\+0x")

    def test_no_loop(self):
        self.assertIn(b"nothing to gain", privbox("profile", "--", "true").output)

    def test_calls_of_stdio_are_not_taken_for_none(self):
        text = privbox("profile", "--", "stdbuf", "-o0", "sed", "", given=b"x\n" * 5000).output
        self.assertIn(b"cannot see most of its system calls", text)
        self.assertNotIn(b"nothing to gain", text)

    def test_bad_commands(self):
        self.assert_fails(privbox("profile"), 2, "no command")
        self.assert_fails(privbox("profile", "--", "no-such-program"), 127, "no such program")


if __name__ == "__main__":
    unittest.main()
