# SPDX-License-Identifier: MIT
"""In the guest: runs kernel_stress, and checks every value that memcached acknowledges."""

import os
import random
import socket
import subprocess
import sys
import time
from pathlib import Path

KMEMLEAK = Path("/sys/kernel/debug/kmemleak")
KEYS = 5000


class Memcached:
    def __init__(self, program):
        command = [program, "-u", "daemon", "-l", "127.0.0.1", "-t", "2", "-m", "256"]
        self.server = subprocess.Popen(command, env=os.environ | {"PRIVBOX_MODE": "kernel"})
        self.values = {}
        self.requests = 0
        while True:
            assert self.server.poll() is None, "memcached did not start"
            try:
                self.link = socket.create_connection(("127.0.0.1", 11211), 300).makefile("rwb")
                return
            except ConnectionRefusedError:
                time.sleep(0.2)

    def exchange(self, request, answer):
        self.link.write(request)
        self.link.flush()
        assert self.link.read(len(answer)) == answer, f"a wrong answer to {request[:40]}"
        self.requests += 1

    def set(self, key, value):
        self.exchange(b"set %d 0 0 %d\r\n%b\r\n" % (key, len(value), value), b"STORED\r\n")
        self.values[key] = value

    def check(self, key):
        value = self.values[key]
        answer = b"VALUE %d 0 %d\r\n%b\r\nEND\r\n" % (key, len(value), value)
        self.exchange(b"get %d\r\n" % key, answer)

    def finish(self):
        for key in self.values:
            self.check(key)
        counters = Path(f"/proc/{self.server.pid}/privbox").read_text().split()
        print(f"memcached: {self.requests} requests, {len(self.values)} values intact;", *counters)
        assert int(counters[1]) >= self.requests, "memcached did not serve from ring 0"
        self.server.kill()
        self.server.wait()


def check_for_leaks():
    for _ in range(2):
        KMEMLEAK.write_text("scan")
    leaks = KMEMLEAK.read_text()
    assert not leaks, leaks[:10_000]
    print("kmemleak: no leak")


def main(stress_program, memcached_program=None):
    print("started", flush=True)
    memcached = Memcached(memcached_program) if memcached_program else None
    stress = subprocess.Popen([stress_program, "--gtest_brief=1"])
    while memcached and stress.poll() is None:
        key = random.randrange(KEYS)
        if key in memcached.values:
            memcached.check(key)
        memcached.set(key, random.randbytes(random.randrange(1, 2000)))
    assert stress.wait() == 0
    if memcached:
        memcached.finish()
    if "kmemleak=on" in Path("/proc/cmdline").read_text():
        check_for_leaks()
    assert Path("/proc/sys/kernel/tainted").read_text() == "0\n"


if __name__ == "__main__":
    main(*sys.argv[1:])
