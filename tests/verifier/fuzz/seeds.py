# SPDX-License-Identifier: MIT
"""usage: seeds.py TARGET DIRECTORY. Writes a fuzzer's first inputs."""

import struct
import sys
from pathlib import Path

CODE = 0x83000
MAGIC = 0x58424250
PADDING = b"\xff\xff\xff"  # see image.cpp

GUARDED = [
    "480fbaf03f 7202 8a18 c3",  # check
    "b93f000000 c4e2f2f7cb c4e2f3f7c3 8a18 c3",  # clamp
    "488d441b02 c4e3fbf0c001 8a980000f8ff c3",  # mask
    "49baffffffffffffff7f c3",  # constant
    "4c89ce 4c89d7 f348a5 c3",  # copy, string
    "41888200000800 4d8d920000f8ff c3",  # touch, step
    "4881cc00080000 e8f4ffffff c3",  # landing, call
    "410fb7cb 4c8d1df5cff7ff 41ff24cb",  # dispatch
    "f30f1efa e8f7efffff e972f0ffff",  # entry, gate, leave
    "62d17cc9104180 c4c17d7402 c4e2fbf6c3 f0490fc709 0f0b",
]

# The first image's size, that image, and one that jumps to its entry or calls its landing.
LINKED = [
    "08 f30f1efa 9090 0f0b  f30f1efa 74f2 e9edffffff",
    "08 4881cc00080000 c3  f30f1efa e8efffffff c3",
]

NATIVE = [
    "55 4889e5 4883ec20 48897de8 8b4708 c9 c3",
    "f30f1efa 31c0 0304b7 48ffce 75f8 c3",
    "b827000000 0f05 483d00f0ffff 7701 c3 64488b042528000000 c3",
    "e803000000 ffd0 c3 ff6708",
    "4d8b4b08 4f8d140b 4d87d1 41ffe3",
    "488d0509000000 48630cb8 4801c1 ffe1 f3a4 9c 9d c3",
    "c5fd7407 c5fdd7c0 62e1fe486f0416 f0480fb10f 8a27 480fa307 c20800",
]


def image(start, code, end, slots=()):
    header = struct.pack("<6I", MAGIC, 1, start, 4096, len(slots), 0)
    table = b"".join(struct.pack("<2I", *slot) for slot in slots)
    return header + bytes.fromhex(code) + PADDING + bytes([end]) + table


def images():
    first = image(CODE, "f30f1efa c3", 24, [(7, CODE)])
    yield first
    yield first + image(CODE + 4096, "e9fbefffff", 56, [(0x10000, CODE)])
    yield struct.pack("<6I", MAGIC, 1, CODE, 0, 0, 1)
    for code in GUARDED:
        yield image(CODE, code, 24)


if __name__ == "__main__":
    target, directory = sys.argv[1:]
    seeds = {
        "code": map(bytes.fromhex, [*(f"00 {code}" for code in GUARDED), *LINKED]),
        "image": images(),
        "translator": map(bytes.fromhex, NATIVE),
    }
    for number, seed in enumerate(seeds[target]):
        (Path(directory) / f"seed-{number}").write_bytes(seed)
