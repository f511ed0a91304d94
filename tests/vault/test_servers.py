# SPDX-License-Identifier: MIT
"""`openssl s_server` and nginx with the provider. Ring2 needs the guest: guest.py runs it there."""

import base64
import contextlib
import os
import re
import resource
import secrets
import signal
import subprocess
import unittest
from pathlib import Path

from harness.common import built, environment
from harness.servers import run_client
from harness.vault_servers import (
    KEY_OPTIONS,
    TLS_VERSIONS,
    Identity,
    Keeping,
    Nginx,
    TlsServer,
    make_stub,
    new_identities,
    serving,
)

IN_GUEST = os.environ.get("PRIVBOX_TEST_RING") == "2"
KEEPING = Keeping.VAULT if IN_GUEST else Keeping.UNPROTECTED
PAGE = 4096
IDENTITIES = {}
SECRET_FIELDS = "priv|privateExponent|prime[12]|exponent[12]|coefficient"


def setUpModule():
    given = os.environ.get("PRIVBOX_TEST_KEYS")
    keys = Path(given) if given else unittest.enterModuleContext(new_identities())
    IDENTITIES.update({kind: Identity(keys / kind) for kind in KEY_OPTIONS})


class Handshakes(unittest.TestCase):
    def test_s_server(self):
        for kind, identity in IDENTITIES.items():
            with self.subTest(kind), serving(TlsServer, identity, KEEPING) as server:
                for version in TLS_VERSIONS:
                    self.assertIn(f"Protocol  : TLSv{version}", server.fetch(version))

    def assert_each_worker_serves(self, server):
        """A stopped worker accepts nothing, so the other one must."""
        workers = server.workers()
        for worker, version in zip(workers, TLS_VERSIONS, strict=True):
            (other,) = workers - {worker}
            os.kill(other, signal.SIGSTOP)
            self.assertEqual(server.fetch(version), f"served by {worker} over TLSv{version}\n")
            os.kill(other, signal.SIGCONT)

    def test_nginx_across_workers_and_reloads(self):
        first, *later = IDENTITIES.values()
        with serving(Nginx, first, KEEPING) as server:
            self.assert_each_worker_serves(server)
            for identity in later:
                server.install(identity)
                server.reload()
                self.assert_each_worker_serves(server)
            self.assertNotRegex(server.log(), r"\[(error|crit|alert|emerg)\]")

    def test_nginx_keeps_serving_after_a_reload_with_a_bad_key(self):
        with serving(Nginx, IDENTITIES["P-256"], KEEPING) as server:
            make_stub(server.identity.certificate, server.directory / "key.stub")
            server.process.send_signal(signal.SIGHUP)
            server.wait_until(lambda: "holds no private key" in server.log())
            self.assertIn("served by", server.fetch("1.3"))


class FlagsOnly(TlsServer):
    """Without a configuration file, and with this provider named first."""

    def command(self):
        modules = built("lib/ossl-modules/privbox.so").parent
        flags = ["-provider-path", modules, "-provider", "privbox", "-provider", "default"]
        return ["env", "-u", "OPENSSL_CONF", *super().command(), *flags]


class EncryptedKey(TlsServer):
    """With a passphrase that no command line or variable holds."""

    def command(self):
        self.passphrase = secrets.token_hex(16).encode()
        file, locked = self.directory / "passphrase", Identity(self.directory)
        file.write_bytes(self.passphrase + b"\n")
        encrypt = ["openssl", "pkey", "-aes256", "-passout", f"file:{file}"]
        run_client([*encrypt, "-in", self.identity.key, "-out", locked.key])
        command = [*super().command(), "-key", locked.key_name(self.keeping)]
        if self.keeping is Keeping.STOCK:
            return [*command, "-pass", f"file:{file}"]
        return ["env", f"PRIVBOX_PASSPHRASE_FILE={file}", *command]


def secrets_of(identity):
    """Two pieces of each secret number in either byte order, and of the file's text."""
    text = run_client(["openssl", "pkey", "-noout", "-text", "-in", identity.key])
    fields = re.findall(rf"^(?:{SECRET_FIELDS}):\n((?: .*\n)+)", text, re.M)
    numbers = [bytes.fromhex(field.replace(":", " ")) for field in fields]
    pieces = [piece for number in numbers for piece in (number[1:13], number[-12:])]
    body = b"".join(identity.key.read_bytes().splitlines()[1:-1])
    at = base64.b64decode(body).index(numbers[0][-12:]) // 3 * 4
    return [*pieces, *(piece[::-1] for piece in pieces), body[at - 12 : at], body[at : at + 12]]


def memory_of(pid):
    with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
        for line in Path(f"/proc/{pid}/maps").read_text().splitlines():
            start, end = (int(address, 16) for address in line.split()[0].split("-"))
            # The kernel's own [vvar] and [vsyscall] cannot be read.
            with contextlib.suppress(OSError, OverflowError):
                yield os.pread(memory.fileno(), end - start, start)


def distinct_pages(blocks):
    """Processes share most of theirs, and searching is slow in a guest."""
    return b"".join(
        {block[at : at + PAGE] for block in blocks for at in range(0, len(block), PAGE)}
    )


class Ring2(unittest.TestCase):
    def test_the_provider_may_come_first(self):
        with serving(FlagsOnly, IDENTITIES["P-256"], Keeping.VAULT) as server:
            for version in TLS_VERSIONS:
                page = server.fetch(version, curves="P-256")
                self.assertIn(f"Protocol  : TLSv{version}", page)

    def assert_key_only_without_vault(self, blocks, identity, keeping):
        memory = distinct_pages(blocks)
        certificate = base64.b64decode("".join(identity.certificate.read_text().splitlines()[1:-1]))
        self.assertTrue(certificate[-12:] in memory or certificate[-24:-12] in memory)
        found = any(piece in memory for piece in secrets_of(identity))
        self.assertEqual(found, keeping is Keeping.STOCK)

    def test_memory_and_core_dump_of_s_server(self):
        Path("/proc/sys/kernel/core_pattern").write_text("core")
        Path("/proc/self/coredump_filter").write_text("0x1ff")
        resource.setrlimit(resource.RLIMIT_CORE, (resource.RLIM_INFINITY,) * 2)
        for kind, identity in IDENTITIES.items():
            for keeping in (Keeping.STOCK, Keeping.VAULT):
                with (
                    self.subTest(f"{kind} {keeping}"),
                    serving(TlsServer, identity, keeping) as server,
                ):
                    server.fetch("1.3")
                    self.assert_key_only_without_vault(
                        memory_of(server.process.pid), identity, keeping
                    )
                    server.process.send_signal(signal.SIGABRT)
                    server.process.wait()
                    (core,) = server.directory.glob("core*")
                    self.assert_key_only_without_vault([core.read_bytes()], identity, keeping)

    def test_memory_with_an_encrypted_key(self):
        identity = IDENTITIES["P-256"]
        for keeping in (Keeping.STOCK, Keeping.VAULT):
            with self.subTest(keeping), serving(EncryptedKey, identity, keeping) as server:
                server.fetch("1.3")
                blocks = list(memory_of(server.process.pid))
                self.assert_key_only_without_vault(blocks, identity, keeping)
                found = any(server.passphrase in block for block in blocks)
                self.assertEqual(found, keeping is Keeping.STOCK)

    def test_memory_of_nginx(self):
        identity = IDENTITIES["RSA-2048"]
        for keeping in (Keeping.STOCK, Keeping.VAULT):
            with self.subTest(keeping), serving(Nginx, identity, keeping) as server:
                server.reload()
                server.fetch("1.2", times=4)
                processes = {server.process.pid, *server.workers()}
                blocks = [block for pid in processes for block in memory_of(pid)]
                self.assert_key_only_without_vault(blocks, identity, keeping)

    def test_the_example(self):
        command = [
            "sh",
            "-c",
            'echo sesame >/tmp/password && exec "$0" /tmp/password',
            built("bin/example-vault"),
        ]
        guesses = "sesam\nsesame\nSesame\n"
        result = subprocess.run(
            command, input=guesses, capture_output=True, text=True, env=environment(), check=True
        )
        self.assertEqual(result.stdout, "wrong\nright\nwrong\n")


if __name__ == "__main__":
    unittest.main()
