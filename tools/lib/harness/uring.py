# SPDX-License-Identifier: MIT
"""Tells whether this machine lets a process make a ring like that of the back end `uring`."""

import ctypes
import struct
import subprocess
import sys

from .common import module_command

SYS_IO_URING_SETUP = 425
PARAMETERS_SIZE = 120
SINGLE_ISSUER = 1 << 12
DEFER_TASKRUN = 1 << 13


def offers_uring() -> bool:
    """A child tries, since a seccomp filter may kill for it."""
    return subprocess.run(module_command("uring"), check=False).returncode == 0


def make_ring() -> bool:
    flags = struct.pack("III", 0, 0, SINGLE_ISSUER | DEFER_TASKRUN)
    parameters = ctypes.create_string_buffer(flags, PARAMETERS_SIZE)
    return int(ctypes.CDLL(None).syscall(SYS_IO_URING_SETUP, 1, parameters)) >= 0


if __name__ == "__main__":
    sys.exit(0 if make_ring() else 1)
