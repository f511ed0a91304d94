# SPDX-License-Identifier: MIT
"""usage: rooms.py FILE...

Checks that each file includes only what its room may. CONTRIBUTING.md explains the rooms.
"""

import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

BELOW_ALL = ("base/", "kernel/abi/")
VERIFIER = "kernel/verifier/"
PARTS = ("jit/", "batch/", "domain/", *BELOW_ALL, VERIFIER)


def in_order(parent: str, rooms: str, *below: str) -> dict[str, tuple[str, ...]]:
    """Each room may include those before it."""
    paths = [f"{parent}{room}/" for room in rooms.split()]
    return {path: (*paths[:index], *below) for index, path in enumerate(paths)}


TRANSLATOR = in_order("jit/", "common discover optimise translate", *BELOW_ALL, VERIFIER)

# What a room may include besides itself. A file belongs to the longest room that fits.
ROOMS: dict[str, tuple[str, ...]] = {
    "kernel/": (),
    "base/": (),
    "batch/": ("base/",),
    **TRANSLATOR,
    **in_order(
        "jit/runtime/",
        "interface auto state debug core signals report start",
        *TRANSLATOR,
        *BELOW_ALL,
    ),
    **in_order("domain/", "protocol core rules loop start inside confine", *BELOW_ALL),
    "domain/": BELOW_ALL,
    "include/": PARTS,
    # It is compiled, so its public headers include none of it.
    "vault/": ("include/privbox/vault.", "include/privbox/privcall.", *BELOW_ALL, VERIFIER),
    "lib/": ("include/", *PARTS),
    "cli/": ("include/", *BELOW_ALL, "domain/protocol/", "domain/confine/protocol.hpp"),
    "examples/": ("include/",),
    "integrations/": ("include/",),
    "benchmarks/": ("include/",),
}
UNRULED = ("tests/", "tools/")
INCLUDE = re.compile(r'^\s*#\s*include\s*(["<])([^">]+)', re.M)


def includes(file: str) -> Iterator[tuple[int, str]]:
    """The line and the path of each of the project's files that `file` includes."""
    text = Path(file).read_text()
    for found in INCLUDE.finditer(text):
        places = [os.path.dirname(file)] * (found[1] == '"') + ["include", "."]
        paths = (os.path.normpath(os.path.join(place, found[2])) for place in places)
        if path := next(filter(os.path.isfile, paths), None):
            yield text.count("\n", 0, found.end()) + 1, path


def violations(file: str) -> Iterator[str]:
    if file.startswith(UNRULED):
        return
    room = max(filter(file.startswith, ROOMS), key=len, default=None)
    if room is None:
        yield f"{file}: it is in no room. Move it, or add its room to tools/lib/rooms.py."
        return
    for line, path in includes(file):
        if not path.startswith((room, *ROOMS[room])):
            allowed = ", ".join((room, *ROOMS[room]))
            yield f"{file}:{line}: {room} may not include {path}. It may include {allowed}."


if __name__ == "__main__":
    found = [violation for file in sys.argv[1:] for violation in violations(file)]
    sys.exit("\n".join(found) or 0)
