# SPDX-License-Identifier: MIT
"""`privbox doctor` on this machine. tests/verifier/cli_test.cpp shows it made-up ones."""

import ctypes
import json
import os
import struct
import subprocess
import unittest

from run_support import privbox

from harness.common import built

PR_SET_SECCOMP = 22
PR_SET_NO_NEW_PRIVS = 38
SECCOMP_MODE_FILTER = 2
RETURN_ALLOW = struct.pack("HBBI", 6, 0, 0, 0x7FFF0000)


def set_filter_that_allows_all() -> None:
    code = ctypes.create_string_buffer(RETURN_ALLOW)
    program = struct.pack("HP", 1, ctypes.addressof(code))
    prctl = ctypes.CDLL(None).prctl
    prctl(PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    prctl(PR_SET_SECCOMP, ctypes.c_ulong(SECCOMP_MODE_FILTER), program)


class DoctorTest(unittest.TestCase):
    def test_json_agrees_with_the_text(self) -> None:
        text = privbox("doctor").output.decode()
        found = json.loads(privbox("doctor", "--json").output)
        batch, prices = found["batch"], found["prices"]
        self.assertIn(f"chooses {batch['auto']}: {batch['reason']}\n", text)
        self.assertIn(f"chooses {found['mode']['auto']} (", text)
        self.assertIn(found["support"]["glibc_version"], text)
        self.assertEqual(batch["projected_speedup"], batch["projected_speedups"][batch["auto"]])
        self.assertGreater(prices["projected_gate_ns"], 0)

    def test_domains_get_the_verdict_of_the_monitor(self) -> None:
        variables = os.environ | {"PRIVBOX_INTERCEPT": "neither"}
        command = [built("bin/privbox"), "doctor", "--json"]
        domains = json.loads(subprocess.check_output(command, env=variables))["domains"]
        self.assertEqual((domains["available"], domains["intercept"]), (False, ""))
        self.assertRegex(domains["reason"], "PRIVBOX_INTERCEPT must be|^domains need")

    def test_under_a_filter_auto_takes_calls(self) -> None:
        command = [str(built("bin/privbox")), "doctor", "--json"]
        output = subprocess.check_output(command, preexec_fn=set_filter_that_allows_all)
        batch = json.loads(output)["batch"]
        self.assertEqual(batch["auto"], "calls")
        self.assertIn("seccomp filter", batch["reason"])
        self.assertTrue(json.loads(output)["prices"]["filtered"])
        self.assertEqual(batch["projected_speedup"], batch["projected_speedups"]["calls"])


if __name__ == "__main__":
    unittest.main()
