# SPDX-License-Identifier: MIT
"""`privbox run` and `privbox explain` in ring 0."""

import unittest

import run_checks
from run_support import SubjectTest, places

from harness.common import built, guest_command, json_output, module_command, unpacked
from harness.demo.box import LEAST_GATE_SHARE
from harness.guest_counts import Counts
from harness.launcher import boxed, output_of


class RunGuestTest(SubjectTest):
    def check_gated(self, name, requests):
        command = module_command("guest_unmodified", name, str(requests))
        counts = Counts(**json_output(guest_command(command)))
        print(name, counts)
        self.assertGreater(counts.system_calls, counts.requests)
        self.assertGreaterEqual(counts.gate_calls, LEAST_GATE_SHARE * counts.system_calls)

    def test_nginx(self):
        unpacked("nginx")
        self.check_gated("nginx", 1500)

    def test_nginx_is_batched_in_ring_0(self):
        unpacked("nginx")
        command = module_command("guest_unmodified", "batched-nginx", "300")
        counts = Counts(**json_output(guest_command(command)))
        print("batched nginx", counts)
        self.assertGreater(counts.gate_calls, counts.requests)

    def test_sqlite(self):
        self.check_gated("sqlite3", 300)

    def test_all_reaches_a_new_program_and_its_threads(self):
        command = boxed(["sh", "-c", '"$0" threads; true', self.subject], "kernel")
        output = output_of(guest_command(command))
        self.assertEqual(places(output), {"pthread_create": "boxed", "thrd_create": "boxed"})

    def test_checks_in_mode_kernel(self):
        run_checks.build(self.directory)
        output_of(guest_command(run_checks.command_for("kernel", self.directory)))

    def test_explain_chooses_ring_0(self):
        command = [built("bin/privbox"), "explain", "--", self.subject, "vfork"]
        text = output_of(guest_command(command)).decode()
        self.assertRegex(text, r"parent native\ncalling boxed\n.*mode kernel: \d{4} gate calls")


if __name__ == "__main__":
    unittest.main()
