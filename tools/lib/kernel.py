# SPDX-License-Identifier: MIT
"""Builds, checks and ships the patched kernel. With no command, prints the guest kernel's path."""

import argparse
import signal
import subprocess
import sys
from pathlib import Path

import kernel_build
import kernel_check
import kernel_order
import kernel_ship
import kernel_source
from kernel_cache import ToolError


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="tools/kernel", description=__doc__)
    kernel_source.add_series_option(parser)
    parser.set_defaults(run=lambda linux, _: print(kernel_build.image(linux, "guest")))
    commands = parser.add_subparsers(metavar="COMMAND")

    command = commands.add_parser("image", help="print the path of a kernel, built if need be")
    command.add_argument("flavour", choices=kernel_build.CONFIGS, nargs="?", default="guest")
    command.set_defaults(
        run=lambda linux, options: print(kernel_build.image(linux, options.flavour))
    )

    command = commands.add_parser("sparse", help="check our files with sparse")
    command.set_defaults(run=lambda linux, _: kernel_check.sparse(linux))

    command = commands.add_parser("checkpatch", help="check our files' style and the patch's size")
    command.set_defaults(run=lambda linux, _: kernel_check.checkpatch(linux))

    command = commands.add_parser("order", help="check that calls among our files go one way")
    command.set_defaults(run=lambda linux, _: kernel_order.check(linux))

    command = commands.add_parser("off", help="check that the hooks compile away when turned off")
    command.set_defaults(run=lambda linux, _: kernel_check.compiles_away(linux))

    command = commands.add_parser("compile", help="compile our files and the hooked ones")
    command.add_argument("config", type=Path, help="a kernel configuration, plain or .xz")
    command.set_defaults(
        run=lambda linux, options: kernel_check.compile_with(linux, options.config)
    )

    command = commands.add_parser("apply", help="add Privbox to a Linux tree of either series")
    command.add_argument("tree", type=Path)
    command.set_defaults(run=lambda _, options: kernel_ship.apply(options.tree))

    command = commands.add_parser("series", help="write the patches for git am")
    command.add_argument("directory", type=Path)
    command.set_defaults(run=lambda linux, options: kernel_ship.series(linux, options.directory))

    command = commands.add_parser("package", help="build an installable linux-image .deb")
    command.add_argument("config", type=Path, help="a kernel configuration, plain or .xz")
    command.add_argument("directory", type=Path)
    command.set_defaults(
        run=lambda linux, options: kernel_ship.package(linux, options.config, options.directory)
    )
    return parser.parse_args()


def main() -> int:
    options = parse_arguments()
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        options.run(kernel_source.chosen(options.linux), options)
    except (ToolError, OSError, subprocess.CalledProcessError) as error:
        print(f"tools/kernel: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
