# SPDX-License-Identifier: MIT
"""The servers in examples/, in ring 0."""

import random
import re
import socket
import subprocess
import threading
import time
import unittest
from pathlib import Path

from harness.common import built


class Examples(unittest.TestCase):
    def start(self, name):
        command = [built(f"bin/example-{name}"), "0"]
        server = self.enterContext(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        self.addCleanup(server.kill)
        return server, ("127.0.0.1", int(server.stdout.readline().split()[-1]))

    def check_gate_calls(self, server):
        counts = Path(f"/proc/{server.pid}/privbox").read_text()
        self.assertGreater(int(re.search(r"gate_calls: (\d+)", counts)[1]), 700)

    def check(self, name):
        server, address = self.start(name)
        slow, other = (self.enterContext(socket.create_connection(address, 120)) for _ in "12")

        # More than the sockets hold, so the server has to wait for this client and serve the other.
        data = random.Random(1).randbytes(1 << 20)
        sender = threading.Thread(target=slow.sendall, args=[data], daemon=True)
        sender.start()
        time.sleep(0.5)
        for _ in range(100):
            other.sendall(b"ping")
            self.assertEqual(other.recv(4), b"ping")
        with slow.makefile("rb") as echoed:
            self.assertTrue(echoed.read(len(data)) == data)
        other.shutdown(socket.SHUT_WR)
        self.assertEqual(other.recv(1), b"")
        self.check_gate_calls(server)

    def setUp(self):
        for name in ("rmem", "wmem"):
            Path(f"/proc/sys/net/ipv4/tcp_{name}").write_text("4096 131072 131072")

    def test_cpp(self):
        self.check("echo")

    def test_c(self):
        self.check("echo-c")

    def test_asio(self):
        self.check("asio")

    def test_batch(self):
        server, address = self.start("batch")
        clients = [self.enterContext(socket.create_connection(address, 120)) for _ in range(8)]
        replies = [self.enterContext(client.makefile("rb")) for client in clients]
        for _ in range(60):
            for client in clients:
                client.sendall(b"one\ntwo\n")
            for reply in replies:
                self.assertEqual(reply.read(10), b"+OK\r\n+OK\r\n")
        self.check_gate_calls(server)


if __name__ == "__main__":
    unittest.main()
