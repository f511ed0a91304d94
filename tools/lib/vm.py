# SPDX-License-Identifier: MIT
"""Runs a command as root on the patched kernel, in a QEMU guest without a network.

The guest sees the host's files at the same paths, and its writes are discarded. Arguments,
environment, standard streams and exit status pass through. A kernel oops, warning or hang ends
the run with status 125 and the kernel's log.
"""

import argparse
import contextlib
import ctypes
import os
import re
import shutil
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import kernel_build
import kernel_source
from kernel_cache import ToolError, cache_directory, content_key, install_packages

FAILED = 125
# A frame on the stream port. vm_init.c has the same numbers.
FRAME_INPUT, FRAME_OUTPUT, FRAME_ERROR, FRAME_STATUS, FRAME_READY = range(5)
FRAME_HEADER = struct.Struct("<II")
FRAME_CAPACITY = 16384
PING_SECONDS = 5
PR_SET_PDEATHSIG = 1

KERNEL_ARGUMENTS = (
    "console=ttyS0 loglevel=5 panic=-1 oops=panic panic_on_warn=1 softlockup_panic=1 "
    "watchdog_thresh=30 sysctl.kernel.hung_task_panic=1 tsc=reliable no_timer_check "
    # 6.12's default, so that the tests of writes through /proc/PID/mem mean something.
    "proc_mem.force_override=always"
)
KERNEL_TROUBLE = re.compile(
    r"WARNING: (CPU|possible|suspicious|inconsistent|kernel|stack)|BUG:|Oops|Kernel panic"
    r"|WARNING: .*, CPU#|UBSAN:|rcu: INFO:|INFO: task .* blocked"
)
# QEMU 7.2 can keep running a breakpoint that another CPU has patched out of the kernel's text.
STALE_BREAKPOINT = "Oops: int3: "
BOOTS = 3
# The tests and demos count on these. The emulator has them, whatever the host lacks.
USUAL_FLAGS = {"smep", "smap", "pku", "ibpb"}
NO_KVM = "KVM is not available. It needs VT-x or AMD-V, and access to /dev/kvm: join the group kvm"


class KvmError(ToolError):
    """KVM did not get as far as the kernel's first message."""


class BootAgainError(ToolError):
    """The emulator failed before the command started."""


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive number, not {text!r}")
    return int(text)


def parse_arguments(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="tools/vm",
        usage="%(prog)s [OPTION...] -- COMMAND...",
        description=__doc__,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--pti", choices=["on", "off"], default="on", help="page table isolation (default: on)")
    add("--icount", action="store_true", help="one CPU; the clock and rdtsc count instructions")
    add("--cpus", type=positive, metavar="N", help="number of CPUs, up to 16 (default: 2)")
    add("--memory", type=positive, default=3072, metavar="MIB", help="default: %(default)s")
    kernel_source.add_series_option(parser)
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--debug", action="store_true", help="the kernel with KASAN and lockdep")
    which.add_argument("--stock", action="store_true", help="the kernel without the patch")
    which.add_argument("--kernel", type=Path, metavar="FILE", help="boot this bzImage")
    add("--append", action="append", default=[], metavar="TEXT", help="a kernel parameter")
    add("--qemu", action="append", default=[], metavar="ARG", help="as in --qemu=-s")
    how = parser.add_mutually_exclusive_group()
    how.add_argument("--emulate", action="store_true", help="never use KVM")
    how.add_argument("--kvm", action="store_true", help="never emulate")
    add("--cpu", metavar="PROPERTIES", help="emulate another CPU, as in vendor=GenuineIntel")
    add("--console", type=Path, metavar="FILE", help="keep the kernel's log in this file")
    add(
        "--hang-after",
        type=positive,
        default=180,
        metavar="SECONDS",
        help="fail when the kernel is silent this long (default: %(default)s)",
    )
    add("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    options = parser.parse_args(arguments)
    if options.command[:1] == ["--"]:
        del options.command[0]
    if not options.command:
        parser.error("no command given")
    if options.kvm and (options.icount or options.cpu):
        parser.error("--icount and --cpu need the emulator; leave out --kvm")
    if options.icount and options.cpus not in (None, 1):
        parser.error("--icount runs one CPU; leave out --cpus")
    options.cpus = options.cpus or (1 if options.icount else 2)
    if options.cpus > 16:
        parser.error("the guest kernel supports 16 CPUs at most")
    if options.kernel and options.linux:
        parser.error("--kernel names the kernel; leave out --linux")
    if options.kernel and not options.kernel.is_file():
        parser.error(f"no such kernel: {options.kernel}")
    return options


def build_init() -> bytes:
    source = Path(__file__).with_name("vm_init.c")
    program = cache_directory() / f"vm-init-{content_key([source.read_bytes()])}"
    if not program.exists():
        install_packages("gcc", "libc6-dev")
        partial = program.with_suffix(f".{os.getpid()}")
        subprocess.run(["gcc", "-O2", "-static", "-s", "-o", partial, source], check=True)
        partial.replace(program)
    return program.read_bytes()


def encode_job(command: list[str]) -> bytes:
    environment = [name + b"=" + value for name, value in os.environb.items()]
    lists = [[os.getcwdb()], environment, [os.fsencode(word) for word in command]]
    return b"".join(text + b"\0" for each in lists for text in [b"%d" % len(each), *each])


def cpio_archive(files: dict[str, bytes]) -> bytes:
    archive = b""
    for inode, (name, data) in enumerate([*files.items(), ("TRAILER!!!", b"")], 1):
        fields = [inode, 0o100755, 0, 0, 1, 0, len(data), 0, 0, 0, 0, len(name) + 1, 0]
        header = b"070701" + b"".join(b"%08x" % field for field in fields) + name.encode() + b"\0"
        for part in (header, data):
            archive += part + bytes(-len(part) % 4)
    return archive


def host_flags() -> set[str]:
    line = re.search(r"^flags\s*:(.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return set(line[1].split()) if line else set()


def has_kvm() -> bool:
    return bool(host_flags() & {"vmx", "svm"}) and os.access("/dev/kvm", os.R_OK | os.W_OK)


def prefers_kvm(options: argparse.Namespace) -> bool:
    if options.emulate or options.icount or options.cpu:
        return False
    return has_kvm() and host_flags() >= USUAL_FLAGS


def host_tsc_argument() -> list[str]:
    """The emulated TSC is the host's. A guest that is starved while it times it gets it wrong."""
    bogomips = re.search(r"^bogomips\s*: ([\d.]+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return [f"tsc_early_khz={round(float(bogomips[1]) * 500)}"] if bogomips else []


def emulated_cpu(options: argparse.Namespace) -> str:
    """A box needs IBPB, which QEMU shows only when forced. It has no predictor to flush."""
    return ",".join(filter(None, ["max,check=off,x-force-features=on,ibpb=on", options.cpu]))


def qemu_command(
    options: argparse.Namespace, image: Path, initramfs: int, console: int, ports: list[int]
) -> list[str]:
    kernel_arguments = [KERNEL_ARGUMENTS, f"pti={options.pti}"]
    if options.debug:
        # Under KASAN, ACPI's routing table can take longer to evaluate than ACPI allows.
        kernel_arguments.append("pci=noacpi watchdog_thresh=60")
    if options.icount:
        machine = ["-accel", "tcg", "-cpu", emulated_cpu(options), "-icount", "shift=0"]
        kernel_arguments.append("tsc_early_khz=1000000")
    elif options.kvm:
        machine = ["-accel", "kvm", "-cpu", "host"]
    else:
        machine = ["-accel", "tcg", "-cpu", emulated_cpu(options)]
        kernel_arguments += host_tsc_argument()
    command = ["qemu-system-x86_64", "-nodefaults", "-no-user-config", "-no-reboot", *machine]
    command += ["-display", "none", "-nic", "none"]
    command += ["-smp", str(options.cpus), "-m", str(options.memory)]
    command += ["-kernel", str(image), "-initrd", f"/proc/self/fd/{initramfs}"]
    command += ["-append", " ".join(kernel_arguments + options.append)]
    command += ["-serial", f"file:/proc/self/fd/{console}"]
    command += ["-fsdev", "local,id=host,path=/,security_model=none,readonly=on,multidevs=remap"]
    command += ["-device", "virtio-9p-pci,fsdev=host,mount_tag=9p"]
    command += ["-device", "virtio-serial-pci,max_ports=3"]
    for number, port in enumerate(ports, 1):
        command += ["-chardev", f"socket,id=port{number},fd={port}"]
        command += ["-device", f"virtserialport,chardev=port{number},nr={number}"]
    return [*command, *options.qemu]


def send_input(port: socket.socket) -> None:
    """Relays standard input. A background job must leave the terminal alone."""
    with contextlib.suppress(OSError):
        background = os.isatty(0) and os.tcgetpgrp(0) != os.getpgrp()
        while not background and (data := os.read(0, FRAME_CAPACITY)):
            port.sendall(FRAME_HEADER.pack(FRAME_INPUT, len(data)) + data)
    with contextlib.suppress(OSError):
        port.sendall(FRAME_HEADER.pack(FRAME_INPUT, 0))


def watch_for_hang(
    port: socket.socket, qemu: "subprocess.Popen[bytes]", limit: int, hung: threading.Event
) -> None:
    """Counts silent seconds, not the time of day, so that a suspended host is no hang."""
    port.settimeout(1)
    silent = 0
    while silent < limit:
        try:
            if silent == 0:
                port.sendall(b"?")
            if not port.recv(1):
                return
            silent = 0
            time.sleep(PING_SECONDS)
        except TimeoutError:
            silent += 1
        except OSError:
            return
    hung.set()
    qemu.kill()


def relay_streams(port: socket.socket, started: threading.Event) -> int | None:
    """Returns the command's exit status, or None if the guest ended first."""
    frames = port.makefile("rb")
    try:
        while len(header := frames.read(FRAME_HEADER.size)) == FRAME_HEADER.size:
            kind, size = FRAME_HEADER.unpack(header)
            data = frames.read(size)
            if kind == FRAME_READY:
                started.set()
                threading.Thread(target=send_input, args=[port], daemon=True).start()
            elif kind == FRAME_STATUS:
                return data[0] if data else None
            else:
                stream = sys.stdout if kind == FRAME_OUTPUT else sys.stderr
                stream.buffer.write(data)
                stream.buffer.flush()
    except ConnectionResetError:
        pass
    return None


def die_with_parent() -> None:
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


def run_guest(options: argparse.Namespace, image: Path) -> int:
    streams, guest_streams = socket.socketpair()
    pings, guest_pings = socket.socketpair()
    hung, started = threading.Event(), threading.Event()
    with (
        tempfile.TemporaryFile() as initramfs,
        tempfile.TemporaryFile() as messages,
        options.console.open("w+b") if options.console else tempfile.TemporaryFile() as console,
    ):
        initramfs.write(cpio_archive({"init": build_init(), "job": encode_job(options.command)}))
        initramfs.flush()
        ports = [guest_streams.fileno(), guest_pings.fileno()]
        qemu = subprocess.Popen(
            qemu_command(options, image, initramfs.fileno(), console.fileno(), ports),
            stdin=subprocess.DEVNULL,
            stdout=messages,
            stderr=messages,
            pass_fds=[initramfs.fileno(), console.fileno(), *ports],
            preexec_fn=die_with_parent,  # noqa: PLW1509 (no thread runs yet)
        )
        guest_streams.close()
        guest_pings.close()
        watch = [pings, qemu, options.hang_after, hung]
        threading.Thread(target=watch_for_hang, args=watch, daemon=True).start()
        try:
            status = relay_streams(streams, started)
        finally:
            qemu.terminate()
            qemu.wait()
        log = console.read().decode(errors="replace").replace("\r", "")
        messages.seek(0)
        qemu_log = messages.read().decode(errors="replace")
    if options.kvm and not started.is_set() and not log:
        raise KvmError(f"KVM could not start the guest: {qemu_log.strip() or 'it stayed silent'}")
    if hung.is_set():
        raise ToolError(f"the guest kernel hung: silent for {options.hang_after} s\n{log}")
    if not started.is_set() and STALE_BREAKPOINT in log:
        raise BootAgainError(f"the guest kernel met a breakpoint while it booted:\n{log}")
    if KERNEL_TROUBLE.search(log):
        raise ToolError(f"the guest kernel reported a fault:\n{log}")
    if status is None:
        raise ToolError(f"the guest stopped before the command ended\n{qemu_log}{log}")
    return status


def boot(options: argparse.Namespace, image: Path) -> int:
    if not options.kvm and prefers_kvm(options):
        try:
            return run_guest(argparse.Namespace(**vars(options) | {"kvm": True}), image)
        except KvmError as error:
            print(f"tools/vm: {error}\n  Emulating instead.", file=sys.stderr)
    for _ in range(0 if options.kvm else BOOTS - 1):
        with contextlib.suppress(BootAgainError):
            return run_guest(options, image)
    return run_guest(options, image)


def main() -> int:
    options = parse_arguments(sys.argv[1:])
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        if options.kvm and not has_kvm():
            raise ToolError(NO_KVM)
        if not shutil.which("qemu-system-x86_64"):
            install_packages("qemu-system-x86")
        flavour = "debug" if options.debug else "stock" if options.stock else "guest"
        image = options.kernel or kernel_build.image(kernel_source.chosen(options.linux), flavour)
        return boot(options, image)
    except BrokenPipeError:
        os._exit(128 + signal.SIGPIPE)
    except (ToolError, OSError, subprocess.CalledProcessError) as error:
        print(f"tools/vm: {error}", file=sys.stderr)
        return FAILED


if __name__ == "__main__":
    sys.exit(main())
