# SPDX-License-Identifier: MIT
"""What the suite runner demands of the stats lines, on made-up input."""

import unittest
from collections import Counter

from harness.common import HarnessError
from harness.suites.run import Demand, Result, Verdict, check_batched, judge_counts
from harness.suites.units import Outcome, Setting


def verdict(demand, back_ends, batched_calls, gate_calls=0):
    outcome = Outcome(True, Counter("a"), gate_calls, 0, batched_calls, frozenset(back_ends))
    return judge_counts(outcome, demand).verdict


class BatchTest(unittest.TestCase):
    def test_the_back_end_must_run_and_no_other(self):
        demand = Demand(Setting("off", "uring"))
        self.assertEqual(verdict(demand, ["uring"], 1), Verdict.PASSED)
        for back_ends, calls in (([], 0), (["calls"], 1), (["uring", "calls"], 1)):
            self.assertEqual(verdict(demand, back_ends, calls), Verdict.FAILED, back_ends)

    def test_a_box_is_still_held_to_the_gate(self):
        demand = Demand(Setting("user", "calls"))
        self.assertEqual(verdict(demand, ["calls"], 1), Verdict.FAILED)
        self.assertEqual(verdict(demand, ["calls"], 1, gate_calls=1), Verdict.PASSED)

    def test_off_means_off(self):
        demand = Demand(Setting("off", "off"))
        self.assertEqual(verdict(demand, [], 0), Verdict.PASSED)
        self.assertEqual(verdict(demand, ["calls"], 1), Verdict.FAILED)

    def test_a_unit_without_counts_may_show_no_back_end_but_no_other(self):
        demand = Demand(Setting("off", "calls"), has_counts=False)
        self.assertEqual(verdict(demand, [], 0), Verdict.PASSED)
        self.assertEqual(verdict(demand, ["uring"], 1), Verdict.FAILED)

    def test_half_of_the_units_must_batch(self):
        def results(*counts):
            outcomes = [Outcome(True, Counter("a"), batched_calls=count) for count in counts]
            return [Result(Verdict.PASSED, outcome) for outcome in outcomes]

        check_batched(results(5, 0))
        for counts in ([0], [900, 0, 0]):
            with self.assertRaisesRegex(HarnessError, "batched nothing"):
                check_batched(results(*counts))

    def test_a_back_end_batches_even_one_socket(self):
        expected = {"PRIVBOX_MODE": "off", "PRIVBOX_BATCH": "calls", "PRIVBOX_BATCH_LEAST": "1"}
        self.assertEqual(Setting("off", "calls").variables(), expected)
        self.assertEqual(Setting("user").variables(), {"PRIVBOX_MODE": "user"})


if __name__ == "__main__":
    unittest.main()
