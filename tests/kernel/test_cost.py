# SPDX-License-Identifier: MIT
"""What a gate call executes, and what the patch costs others, in guest instructions."""

import os
import re
import subprocess
import unittest

import guest

PROBE = guest.BIN / "kernel_probe"
GATED, PLAIN, END = "$0x5eed0001", "$0x5eed0002", "$0x5eed0000"
CROSSING = re.compile(r"syscall|sysret|iret|swapgs|wrmsr|%cr\d|verw|cpuid|serialize")


def trace():
    """Every instruction that the probe's marked calls executed, as (ring, address, text)."""
    with guest.start(["--emulate", "--cpus", "1", "--pti", "on"], [PROBE, "trace"]) as vm:
        log = vm.directory / "instructions"
        for word, commands in [
            ("ready", [f"logfile {log}", "singlestep on", "log in_asm,exec,nochain"]),
            ("done", ["log none", "singlestep off"]),
        ]:
            assert vm.process.stdout.readline().strip() == word
            for command in commands:
                # QEMU 8.1 renamed the command.
                if "unknown command" in vm.monitor(command):
                    vm.monitor(command.replace("singlestep", "one-insn-per-tb"))
            print(file=vm.process.stdin, flush=True)
        assert vm.process.wait() == 0
        texts = {}
        executed = []
        for line in log.read_text().splitlines():
            if found := re.match(r"0x(\w+):\s+(?:\w\w )+\s*(\S.*)", line):
                texts[int(found[1], 16)] = " ".join(found[2].split())
            elif found := re.match(r"Trace \d+: \S+ \[\w+/(\w+)/(\w+)/", line):
                address = int(found[1], 16)
                executed.append((int(found[2], 16) & 3, address, texts.get(address, "?")))
        return executed


def shortest_call(executed, marker):
    """The longer ones met an interrupt."""
    calls = []
    for start, (_, _, text) in enumerate(executed):
        if marker in text:
            end = next(at for at in range(start, len(executed)) if END in executed[at][2])
            calls.append(executed[start + 1 : end])
    return min(calls, key=len)


def crossings(call):
    return [text for _, _, text in call if CROSSING.search(text)]


def counts(*options):
    output = subprocess.check_output([guest.VM, "--icount", *options, "--", PROBE, "count"])
    figures = {name.decode(): int(value) for name, value in map(bytes.split, output.splitlines())}
    print(*options, figures)
    assert figures["thousand_nops"] == 1000
    return figures


class Gate(unittest.TestCase):
    def test_makes_no_ring_change_and_no_cr3_or_msr_write(self):
        executed = trace()
        gated, plain = shortest_call(executed, GATED), shortest_call(executed, PLAIN)
        if os.environ.get("PRIVBOX_SHOW_TRACE"):
            for _, address, text in gated:
                print(f"{address:x} {text}")
        self.assertNotIn("?", [text for _, _, text in gated + plain])
        self.assertEqual({ring for ring, _, _ in plain}, {0, 3})
        self.assertEqual(sum(text.endswith("%cr3") for text in crossings(plain)), 2)
        self.assertEqual({ring for ring, _, _ in gated}, {0})
        self.assertEqual(crossings(gated), [])
        self.assertGreater(len(gated), 100)

    def test_takes_far_less_than_a_plain_call(self):
        # 7.2's guest has it and 6.12's does not. It adds the same to both kinds of call.
        figures = counts("--pti", "on", "--append", "randomize_kstack_offset=off")
        # 7.2 does more on the way out, which a gate call must do too.
        most, watched = (0.75, 0.8) if os.environ.get("PRIVBOX_LINUX") == "7.2" else (2 / 3, 0.7)
        self.assertLessEqual(figures["gate"], most * figures["plain"])
        for watcher in ("allowed", "audited", "allowed_and_audited"):
            self.assertLessEqual(figures[f"{watcher}_gate"], watched * figures[f"{watcher}_plain"])


class Others(unittest.TestCase):
    """Needs the unpatched kernel too, so CI leaves it out."""

    def test_pay_at_most_five_instructions(self):
        for pti in ("on", "off"):
            stock, patched = counts("--pti", pti, "--stock"), counts("--pti", pti)
            self.assertLessEqual(patched["plain"], stock["plain"])
            self.assertLessEqual(patched["filtered"], stock["filtered"] + 5)
            self.assertLessEqual(patched["arch_prctl"], stock["arch_prctl"] + 5)
            self.assertLessEqual(patched["signal"], stock["signal"] + 2 * 5)


if __name__ == "__main__":
    unittest.main()
