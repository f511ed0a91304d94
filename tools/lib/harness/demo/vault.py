# SPDX-License-Identifier: MIT
"""Over-reads a TLS server in the guest, with its key in ordinary memory and then in a vault."""

import argparse
import socket
import ssl
import struct
import subprocess
from pathlib import Path

from harness.common import HarnessError, guest_command, module_command, run_main, say
from harness.servers import LOOPBACK, PATIENCE_SECONDS, run_client
from harness.vault_servers import Identity, Keeping, LeakyServer, new_identities, serving

KIND = "RSA-2048"
PRIME_BYTES = 128
CLAIMED_BYTES = 4 << 20
TEXT = b"hello"
TOP_BIT = 0x80


def over_read(server: LeakyServer) -> bytes:
    trust = ssl.create_default_context(cafile=server.identity.certificate)
    with (
        socket.create_connection((LOOPBACK, server.port), PATIENCE_SECONDS) as plain,
        trust.wrap_socket(plain, server_hostname=LOOPBACK) as connection,
    ):
        connection.sendall(struct.pack("!I", CLAIMED_BYTES) + TEXT)
        print(f"  {connection.version()} handshake done; the certificate is good")
        return connection.makefile("rb").read()


def find_factor(leak: bytes, modulus: int) -> tuple[int, int] | None:
    """Needs only the certificate. OpenSSL stores numbers in aligned little-endian words."""
    header = struct.calcsize("!I")
    for at in range(8 - header, len(leak) - PRIME_BYTES, 8):
        if leak[at] & 1 and leak[at + PRIME_BYTES - 1] & TOP_BIT:
            number = int.from_bytes(leak[at : at + PRIME_BYTES], "little")
            if modulus % number == 0:
                return at, number
    return None


def key_leaks(identity: Identity, keeping: Keeping, modulus: int) -> bool:
    print(f"\nThe key is in {'the vault' if keeping is Keeping.VAULT else 'ordinary memory'}:")
    with serving(LeakyServer, identity, keeping) as server:
        leak = over_read(server)
    if not leak.startswith(TEXT) or modulus.to_bytes(2 * PRIME_BYTES, "little") not in leak:
        raise HarnessError("the over-read did not even reach the public key, so it shows nothing")
    print(f"  sent {len(TEXT)} bytes, and got back {len(leak):,}: the server's whole heap")
    found = find_factor(leak, modulus)
    if found is None:
        print("  SAFE: it holds the public key, and no factor of it")
    else:
        print(f"  LEAKED: at byte {found[0]:,} lies a factor of the key, {hex(found[1])[:26]}...")
    return found is not None


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("keys", nargs="?", type=Path, help="given inside the guest")
    keys = parser.parse_args().keys
    if keys is None:
        with new_identities([KIND]) as keys:
            say("    booting the guest")
            command = guest_command(module_command("demo.vault", str(keys)), "--cpus", "1")
            return subprocess.run(command, stdin=subprocess.DEVNULL, check=False).returncode
    identity = Identity(keys / KIND)
    text = run_client(["openssl", "x509", "-noout", "-modulus", "-in", identity.certificate])
    modulus = int(text.partition("=")[2], 16)
    print("A TLS echo server believes the length that its client claims, as in Heartbleed.")
    if not key_leaks(identity, Keeping.STOCK, modulus) or key_leaks(
        identity, Keeping.VAULT, modulus
    ):
        raise HarnessError("the key should leak without the vault, and only then")
    print("\nIt is the same program both times. Only the key's name differs: privbox:key.pem.")
    return 0


if __name__ == "__main__":
    run_main(main)
