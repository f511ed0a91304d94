# SPDX-License-Identifier: MIT
"""`privbox run --batch` on servers that others wrote."""

import http.client
import random
import signal
import socket
import ssl
import sys
import time
import unittest
from concurrent.futures import ThreadPoolExecutor

from run_batch_support import PATIENCE_SECONDS, BatchTest, batched, needs_uring

from harness.common import BUILD, batch_variables, read_stats, unpacked
from harness.servers import LOOPBACK, Memcached, Redis, free_port
from harness.vault_servers import Identity, new_identities

CLIENTS = 4
# On both sides of what one buffer holds.
SIZES = (1, 600, 4000, 15_000, 17_000, 70_000, 1_000_000)
BODIES = {size: random.Random(size).randbytes(size) for size in SIZES}
NGINX = """daemon off; worker_processes 2; pid nginx.pid; events {{}}
http {{ access_log off; client_body_temp_path tmp; proxy_temp_path tmp; fastcgi_temp_path tmp;
  uwsgi_temp_path tmp; scgi_temp_path tmp;
  server {{
    listen {plain}; listen {secure} ssl;
    ssl_certificate {identity.certificate}; ssl_certificate_key {identity.key};
    location /copied/ {{ alias {root}/; }}
    location /sent/ {{ alias {root}/; sendfile on; }}
    location /corked/ {{ alias {root}/; sendfile on; tcp_nopush on; }}
    location /proxied/ {{ proxy_pass http://{plain}/copied/; }}
    location /generation {{ return 200 {generation}; }}
}} }}
"""
# Not with streams: they reply a turn later, and that turn is held only if it too has an event.
ASYNCIO = """import asyncio, signal, socket, sys
class Echo(asyncio.Protocol):
    def connection_made(self, transport):
        self.data_received = transport.write
loop = asyncio.new_event_loop()
loop.add_signal_handler(signal.SIGTERM, loop.stop)
loop.run_until_complete(loop.create_server(Echo, sock=socket.socket(fileno=int(sys.argv[1]))))
loop.run_forever()
loop.close()
"""


def together(client):
    with ThreadPoolExecutor(CLIENTS) as pool:
        list(pool.map(client, range(CLIENTS)))


class Calls(BatchTest):
    def wait_until(self, condition, process):
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not condition():
            self.assertTrue(process.poll() is None and time.monotonic() < deadline, self.errors())
            time.sleep(0.01)

    def fetch(self, connection, path):
        connection.request("GET", path)
        return connection.getresponse().read()

    def test_nginx(self):
        identity = Identity(self.enterContext(new_identities(["P-256"])) / "P-256")
        trust = ssl.create_default_context(cafile=identity.certificate)
        plain, secure = (f"{LOOPBACK}:{free_port()}" for _ in range(2))
        self.scratch.chmod(0o755)
        for size, body in BODIES.items():
            (self.scratch / str(size)).write_bytes(body)

        def configure(generation):
            places = {"plain": plain, "secure": secure, "root": self.scratch}
            text = NGINX.format(identity=identity, generation=generation, **places)
            (self.scratch / "nginx.conf").write_text(text)

        def client(number):
            connection = (
                http.client.HTTPSConnection(secure, timeout=PATIENCE_SECONDS, context=trust)
                if number % 2
                else http.client.HTTPConnection(plain, timeout=PATIENCE_SECONDS)
            )
            self.addCleanup(connection.close)
            for place in ("copied", "sent", "corked", "proxied"):
                for size, body in BODIES.items():
                    self.assertTrue(self.fetch(connection, f"/{place}/{size}") == body, place)
            return connection

        configure(1)
        nginx = unpacked("nginx") / "usr/sbin/nginx"
        command = batched([nginx, "-p", self.scratch, "-c", "nginx.conf", "-e", "stderr"])
        with self.started(command) as master:
            self.wait_until((self.scratch / "nginx.pid").exists, master)
            together(client)
            configure(2)
            master.send_signal(signal.SIGHUP)
            self.wait_until(lambda: len(read_stats(self.scratch / "stats")) == 2, master)
            self.assert_held(CLIENTS * len(SIZES))
            before = self.held()[self.back_end]
            together(client)
            self.assertEqual(self.fetch(client(0), "/generation"), b"2")
            master.send_signal(signal.SIGQUIT)
            self.assertEqual((master.wait(PATIENCE_SECONDS), self.errors()), (0, ""))
        self.assert_held(before + CLIENTS * len(SIZES))

    def test_asyncio(self):
        listener = self.enterContext(socket.create_server((LOOPBACK, 0)))

        def client(_):
            with socket.create_connection(listener.getsockname(), PATIENCE_SECONDS) as connection:
                replies = connection.makefile("rb")
                for body in [*BODIES.values()][:-1] * 5:
                    connection.sendall(body)
                    self.assertTrue(replies.read(len(body)) == body)
                connection.shutdown(socket.SHUT_WR)
                self.assertEqual(replies.read(), b"")

        command = batched([sys.executable, "-c", ASYNCIO, str(listener.fileno())])
        with self.started(command, pass_fds=[listener.fileno()]) as server:
            together(client)
            server.terminate()
            self.assertEqual((server.wait(PATIENCE_SECONDS), self.errors()), (0, ""))
        self.assert_held(CLIENTS)

    @unittest.skipUnless((BUILD / "bin/memcached-stock").exists(), "the servers are not built")
    def test_memcached_and_redis(self):
        stats = self.scratch / "stats"
        settings = batch_variables(self.back_end, always=True) | {"PRIVBOX_STATS": stats}
        wrapper = ["env", *(f"{name}={value}" for name, value in settings.items()), *batched([])]
        for kind in (Memcached, Redis):
            stats.unlink(missing_ok=True)
            with self.subTest(kind.program), kind(None, wrapper=wrapper) as server:
                requests = server.load(10_000)
                server.process.terminate()
                self.assertEqual(server.process.wait(PATIENCE_SECONDS), 0, server.log())
                self.assertNotIn("not batching", server.log())
                self.assert_held(requests // 2)


@needs_uring
class Uring(Calls):
    back_end = "uring"


if __name__ == "__main__":
    unittest.main()
