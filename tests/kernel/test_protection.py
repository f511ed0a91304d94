# SPDX-License-Identifier: MIT
"""What protects a box and a vault from speculation, on CPUs that Linux treats differently.

QEMU does not speculate, so these read back the structure.
"""

import os
import re
import subprocess
import unittest

import guest

TESTS = [guest.BIN / "vault_kernel_test", "--gtest_also_run_disabled_tests"]
ZEN_3 = "family=25,model=1"
INTEL = "vendor=GenuineIntel"
SCRIPT = """
    cd /sys/devices/system/cpu/vulnerabilities
    cat spectre_v2 spec_rstack_overflow
    "$0/privbox" doctor
    PRIVBOX_MODE=auto PRIVBOX_VERBOSE=1 "$0/example-hello" 2>&1
    "$@"
"""


def run(test, *options, script=SCRIPT):
    command = ["sh", "-ec", script, guest.BIN, *TESTS, f"--gtest_filter=*.DISABLED_{test}"]
    result = subprocess.run(
        [guest.VM, "--emulate", "--cpus", "1", *options, "--", *command],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        text=True,
        check=False,
    )
    assert result.returncode == 0 and "[  PASSED  ] 1 test." in result.stdout, result.stdout
    return result.stdout


class Predictors(unittest.TestCase):
    def test_retpolines(self):
        output = run("AreApart")
        self.assertIn("Mitigation: Retpolines; IBPB: conditional", output)
        self.assertRegex(output, "branch predictors +apart")

    def test_safe_ret(self):
        # Linux finds the microcode by trying it, but not under a hypervisor.
        output = run("AreApart", "--cpu", f"{ZEN_3},hypervisor=off")
        self.assertIn("Mitigation: Safe RET", output)
        self.assertRegex(output, "branch predictors +apart")

    def check_boxes_run(self, cpu, parameters, *mitigations):
        script = """cd /sys/devices/system/cpu/vulnerabilities; cat *
            "$0/kernel_test" --gtest_filter='Invoke.*:Gate.*:Fault.*:Signal.*'
            "$@"
            PRIVBOX_MODE=kernel "$0/example-hello\""""
        output = run("AreApart", "--cpu", cpu, "--append", parameters, script=script)
        for text in (*mitigations, "from ring 0"):
            self.assertIn(text, output)

    def test_boxes_run_under_safe_ret(self):
        cpu = "vendor=AuthenticAMD,family=25,model=17,hypervisor=off"
        self.check_boxes_run(cpu, "spec_rstack_overflow=safe-ret", "Mitigation: Safe RET")

    def test_boxes_run_under_call_depth_tracking(self):
        self.check_boxes_run(
            f"{INTEL},family=6,model=85,stepping=4",
            "retbleed=stuff indirect_target_selection=force",
            "Mitigation: Stuffing",
            "Mitigation: Retpolines, Stuffing RSB",
        )

    def test_a_cpu_that_needs_neither(self):
        output = run("AreShared", "--cpu", "vendor=CentaurHauls,family=7")
        self.assertTrue(output.startswith("Not affected\nNot affected\n"), output)
        self.assertRegex(output, "branch predictors +shared")

    def test_mitigations_off(self):
        output = run("AreShared", "--cpu", "ibpb=off", "--append", "mitigations=off")
        self.assertRegex(output, "branch predictors +shared")

    def test_refusals(self):
        for options, cause in [
            (["--cpu", "ibpb=off"], "the CPU has no IBPB"),
            (["--cpu", ZEN_3], "does not stand in for safe RET"),
            (["--append", "spectre_v2_user=off"], "boot without spectre_v2_user=off"),
        ]:
            with self.subTest(cause):
                output = run("CannotBeParted", *options)
                # From doctor's two lines, mode auto, the box and the vault.
                self.assertEqual(output.count(cause), 5, output)
                self.assertIn("ring 3", output)

    @unittest.skipUnless(os.environ.get("PRIVBOX_LINUX") == "7.2", "6.12 has no such parameter")
    def test_siblings_that_the_kernel_was_told_to_ignore(self):
        siblings = ["--cpu", f"{INTEL},stibp=on", "--qemu=-smp", "--qemu=2,threads=2"]
        self.assertIn("STIBP: conditional", run("AreApart", *siblings))
        output = run("CannotBeParted", *siblings, "--append", "mitigations=auto,no_cross_thread")
        self.assertEqual(output.count("boot without no_cross_thread"), 5, output)


class Meltdown(unittest.TestCase):
    def secret_in_ring_3(self, *options):
        command = [*TESTS, "--gtest_filter=*.DISABLED_SpinsAfterAPrivcall"]
        with guest.start(["--emulate", "--cpus", "1", *options], command) as vm:
            address = next(line.split()[-1] for line in vm.process.stdout if "secret at" in line)
            while True:
                vm.monitor("stop")
                if re.search(r"RBX=0+5eed5eed.*CPL=3", vm.monitor("info registers"), re.S):
                    return vm.monitor(f"gva2gpa {address}")
                vm.monitor("cont")

    def test_a_vault_is_not_in_the_page_tables_of_ring_3(self):
        self.assertIn("Unmapped", self.secret_in_ring_3("--cpu", INTEL))

    def test_it_stays_there_where_paging_is_enough(self):
        self.assertIn("gpa: 0x", self.secret_in_ring_3())

    def test_without_pti_there_is_no_vault(self):
        run("RefusesAVaultWithoutPti", "--cpu", INTEL, "--pti", "off")


if __name__ == "__main__":
    unittest.main()
