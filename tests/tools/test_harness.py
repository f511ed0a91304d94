# SPDX-License-Identifier: MIT
"""The judgements of the demo, the suite runner and the projection, on made-up input."""

import unittest
from collections import Counter

from drivers import projection
from harness.common import HarnessError
from harness.demo.box import check_boxed
from harness.guest_counts import Counts
from harness.measure import classify_trace
from harness.servers import checked_memcaslap_requests
from harness.suites import memcached, redis
from harness.suites.run import Demand, Verdict, judge
from harness.suites.units import Outcome, Setting

REPORT = "cmd_get: 90\ncmd_set: 10\nget_misses: 0\nverify_misses: 0\nverify_failed: 0\n"


class DemoTest(unittest.TestCase):
    def test_memcaslap_report(self):
        self.assertEqual(checked_memcaslap_requests(REPORT), 100)
        for name in ("get_misses", "verify_misses", "verify_failed"):
            for replacement in (f"{name}: 1\n", ""):
                with self.assertRaisesRegex(HarnessError, name):
                    checked_memcaslap_requests(REPORT.replace(f"{name}: 0\n", replacement))
        with self.assertRaisesRegex(HarnessError, "verified nothing"):
            checked_memcaslap_requests(REPORT.replace("90", "0"))

    def test_bounds(self):
        check_boxed(Counts(requests=1000, system_calls=2000, gate_calls=1980, side_exits=9))
        for calls, gated, exits in ((2000, 1979, 0), (2000, 2000, 10), (0, 0, 0)):
            with self.assertRaises(HarnessError):
                check_boxed(Counts(1000, calls, gated, exits))

    def test_trace_tells_the_door_from_libc(self):
        maps = "1000-2000 r-xp 0 fe:00 7 /lib/libc.so.6\n3000-4000 r-xp 0 00:00 0\n"
        trace = [
            "7  [0000000000001010] read(0x3) = 1",
            "7  [0000000000003040] write(0x3 <unfinished ...>",
            "8  [0000000000003040] read(0x3) = 1",
            "7  [0000000000003040] <... write resumed>) = 1",
        ]
        self.assertEqual(classify_trace(trace, [7], maps), Counts(system_calls=2, gate_calls=1))


def outcome(succeeded, passed, gate_calls=1):
    return Outcome(succeeded, Counter(passed), gate_calls)


class SuiteTest(unittest.TestCase):
    def test_verdicts(self):
        for boxed, stock, verdict in (
            (outcome(True, "ab"), None, Verdict.PASSED),
            (outcome(True, "ab", gate_calls=0), None, Verdict.FAILED),
            (outcome(False, "a"), outcome(True, "ab"), Verdict.FAILED),
            (outcome(False, "a"), outcome(False, "b"), Verdict.FAILED),
            (outcome(False, "ab"), outcome(True, "ab"), Verdict.FAILED),
            (outcome(True, ""), outcome(True, "a"), Verdict.FAILED),
            (outcome(False, ""), outcome(False, ""), Verdict.FAILED),
            (outcome(False, "a"), outcome(False, "a"), Verdict.AS_STOCK),
            (outcome(True, ""), outcome(True, ""), Verdict.SKIPPED),
        ):
            with self.subTest(boxed=boxed, stock=stock):
                result = judge(boxed, lambda s=stock: s, Demand(Setting("user")))
                self.assertEqual(result.verdict, verdict)

    def test_only_passes_are_counted(self):
        tap = "ok 1 - a\nnot ok 2 - b\nok 13 # skip c\nok 4\n"
        self.assertEqual(memcached.passed_tests(tap), ["1", "4"])
        log = "[ok]: a (3 ms)\n[err]: b in c.tcl\n[skip]: d\n"
        self.assertEqual(redis.passed_tests(log), ["a"])
        log = "10:00:00> a: OK\n10:00:01> b: FAILED: no\n10:00:02> c: note\nOK\n"
        self.assertEqual(redis.passed_instance_tests(log), ["a", "c"])


class ProjectionTest(unittest.TestCase):
    def test_with_the_inputs_of_the_paper(self):
        # Redis serves 200,000 requests a second with two calls each. A call takes 900 cycles at
        # 2.6 GHz, and the gate is 2.2 times faster. The paper measured gains of 7.6% to 11%.
        crossing = round(900 / 2.6)
        machine = projection.Machine(crossing, crossing / 2.2)
        stock, boxed = projection.Side(5000, 2), projection.Side(5000, 2, gate_calls=2)
        self.assertAlmostEqual(projection.speedup(stock, boxed, machine, crossing), 1.082, 3)

    def test_charges_the_gate_the_sandbox_and_the_crossings_left(self):
        machine = projection.Machine(crossing_ns=200, gate_ns=100)
        self.assertEqual(projection.Side(5000, 3).time_ns(machine, 1000), 7400)
        self.assertEqual(projection.Side(5300, 3, gate_calls=2).time_ns(machine, 1000), 5900)

    def test_boxing_a_native_side_adds_the_sandbox_and_gates_its_calls(self):
        self.assertEqual(projection.Side(5000, 2).boxed(1000), projection.Side(5060, 2, 2))

    def test_the_gate_has_a_price_that_grows_with_its_instructions(self):
        machine = projection.this_machine()
        self.assertLess(0, machine.gate_ns)
        self.assertLess(projection.gate_ns(170, 2.6, 1000), projection.gate_ns(270, 2.6, 1000))

    def test_a_slower_parallel_stage_hides_the_gain(self):
        machine = projection.Machine(crossing_ns=200, gate_ns=100)
        stock, boxed = projection.Side(5000, 3), projection.Side(5000, 3, gate_calls=3)
        self.assertEqual(projection.speedup(stock, boxed, machine, 1000, floor_ns=10_000), 1)


if __name__ == "__main__":
    unittest.main()
