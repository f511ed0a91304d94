# SPDX-License-Identifier: MIT
"""Whole programs: the modes, the files that a process writes, and what compilers make of a tag."""

import errno
import json
import os
import subprocess
import tempfile
import unittest
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BIN = Path(os.environ["PRIVBOX_BUILD_DIR"]) / "bin"
PROGRAM = BIN / "c_program"
HELLO = BIN / "example-hello"
C_SOURCE = ROOT / "tests/library/c_program.c"
CPP_SOURCE = ROOT / "examples/hello.cpp"


def run(*command, **variables):
    environment = {name: value for name, value in os.environ.items() if "PRIVBOX" not in name}
    environment.update({f"PRIVBOX_{name.upper()}": str(value) for name, value in variables.items()})
    return subprocess.run(
        command, env=environment, capture_output=True, text=True, timeout=300, check=False
    )


class InDirectory(unittest.TestCase):
    def setUp(self):
        self.directory = Path(self.enterContext(tempfile.TemporaryDirectory()))

    def stats_of(self, mode, *arguments):
        path = self.directory / 'stats "of" $run.json'
        path.unlink(missing_ok=True)
        result = run(PROGRAM, *arguments, mode=mode, stats=path)
        return result, [json.loads(line) for line in path.read_text().splitlines()]


class Boxing:
    """What holds in both modes that box."""

    def test_the_c_interface(self):
        result, [stats] = self.stats_of(self.mode)
        expected = f"load 0\n{self.mode} ring {self.ring} inside 1 scaled 2.5 outside 3 0 gated 1\n"
        self.assertEqual((result.stdout, result.stderr), (expected, ""))
        self.assertEqual((stats["mode"], stats["gate_calls"]), (self.mode, 1000))
        self.assertIn(stats["side_exits"], range(1, 20))
        self.assertGreater(stats["translated_bytes"], 0)
        self.assertGreater(stats["startup_us"], 0)

    def test_exit_from_the_box_writes_one_line(self):
        result, [stats] = self.stats_of(self.mode, "_exit")
        self.assertEqual((result.returncode, stats["gate_calls"]), (7, 1000))

    def test_a_longjmp_within_the_call_stays_boxed(self):
        self.assertEqual(run(PROGRAM, "jump", mode=self.mode).returncode, 0)

    def test_children_count_from_zero(self):
        _, lines = self.stats_of(self.mode, "fork")
        self.assertEqual([line["gate_calls"] for line in lines], [10, 0, 1000])

    def test_stats_survive_closing_every_descriptor(self):
        _, [stats] = self.stats_of(self.mode, "close")
        self.assertEqual(stats["gate_calls"], 1000)

    def test_loading_data_is_an_error(self):
        result = run(PROGRAM, "data", mode=self.mode)
        self.assertEqual(result.returncode, errno.EINVAL)
        self.assertIn("Pass a function", result.stderr)

    def test_a_setting_is_understood_or_refused(self):
        for mode in (self.mode, "off"):
            for name in ("verbose", "perf_map", "warm_up", "guards"):
                result = run(HELLO, mode=mode, **{name: "maybe"})
                self.assertEqual((result.returncode, result.stdout), (2, ""))
                self.assertIn(f'cannot use PRIVBOX_{name.upper()}="maybe".\n  Use', result.stderr)

    def test_a_saved_image_verifies(self):
        saved, written = self.directory / "saved", self.directory / "written"
        self.assertEqual(run(PROGRAM, "save", saved, mode=self.mode, image=written).returncode, 0)
        for image in (saved, written):
            self.assertGreater(image.stat().st_size, 8192)
            self.assertEqual(run(BIN / "privbox", "verify", image).returncode, 0)


class Host(Boxing, InDirectory):
    mode, ring = "user", 3

    def test_a_stock_kernel_runs_it_natively(self):
        for mode in ("", "auto", "off"):
            result, [stats] = self.stats_of(mode)
            expected = "load 0\noff ring 3 inside 0 scaled 2.5 outside 3 0 gated 0\n"
            self.assertEqual((result.stdout, result.stderr), (expected, ""))
            self.assertEqual((stats["mode"], stats["translated_bytes"]), ("off", 0))

    def test_verbose_is_on_or_off(self):
        for value in (1, "yes", "TRUE"):
            self.assertIn("Running it natively", run(HELLO, verbose=value).stderr)
        for value in (0, "no", "Off"):
            self.assertEqual(run(HELLO, verbose=value).stderr, "")

    def test_mode_kernel_never_falls_back(self):
        for command, output in (
            ([HELLO], ""),
            ([PROGRAM], f"load {-errno.ENOSYS}\n"),
            ([PROGRAM, "unloaded"], ""),
        ):
            result = run(*command, mode="kernel")
            self.assertEqual((result.returncode, result.stdout), (1, output))
            self.assertIn("the running kernel has no Privbox support", result.stderr)

    def test_an_unknown_mode_is_an_error(self):
        result = run(HELLO, mode="Ring0%s")
        self.assertEqual((result.returncode, result.stdout), (2, ""))
        self.assertIn('"Ring0%s".\n  Use auto, kernel, user or off.', result.stderr)

    def test_a_file_that_cannot_be_written_is_an_error(self):
        result = run(HELLO, stats=self.directory / "missing" / "stats")
        self.assertEqual(result.returncode, 2)
        self.assertIn("cannot open PRIVBOX_STATS", result.stderr)

    def test_there_is_no_image_without_a_box(self):
        result = run(PROGRAM, "save", self.directory / "image", mode="off")
        self.assertEqual(result.returncode, errno.ENODATA)


class Guest(Boxing, InDirectory):
    mode, ring = "kernel", 0

    def test_auto_takes_ring_0(self):
        self.assertEqual(run(HELLO).stdout, "1000 system calls from ring 0\n")

    def test_a_server_that_drops_root_keeps_its_box(self):
        result, [stats] = self.stats_of("kernel", "drop")
        self.assertIn("kernel ring 0", result.stdout)
        self.assertEqual(stats["gate_calls"], 1000)

    def test_without_the_permission(self):
        program = self.directory / "hello"
        program.write_bytes(HELLO.read_bytes())
        for path in (program, self.directory):
            path.chmod(0o755)
        nobody = ("setpriv", "--reuid=65534", "--regid=65534", "--clear-groups", program)
        self.assertEqual(run(*nobody).stdout, "1000 system calls from ring 3\n")
        refused = run(*nobody, mode="kernel")
        self.assertEqual((refused.returncode, refused.stdout), (1, ""))
        self.assertIn("privbox_group", refused.stderr)

    def test_a_setuid_program_ignores_the_variables(self):
        program, stats = self.directory / "hello", self.directory / "stats"
        program.write_bytes(HELLO.read_bytes())
        os.chown(program, 65534, 65534)
        program.chmod(0o4755)
        self.directory.chmod(0o777)
        self.assertEqual(run(program, stats=stats, mode="nonsense").returncode, 0)
        self.assertFalse(stats.exists())


MISUSES = {
    "privbox::boxed<&Server::serve>();": "For a member, write",
    "privbox::boxed<variadic>(1, 2);": "write privbox::invoke(callable, arguments...)",
    "privbox::boxed<[] {}>();": "For a lambda",
    "privbox::boxed<static_cast<void (*)()>(nullptr)>();": "For one chosen at run time",
    "(void)&privbox::boxed<pinned>;": "cannot be moved",
    "privbox::invoke([](int) {});": "with arguments that the callable takes",
    "privbox::outside(variadic(1));": "takes the work, not its result",
}

DECLARATIONS = """#include <privbox.hpp>
struct Server { void serve(); Server(Server&&) = delete; };
int variadic(int, ...);
void pinned(Server);
"""

SECOND_FILE = """#include <privbox.hpp>
#include <cstdio>
static const bool inside = privbox::invoke([] { return privbox::inside(); });
static const int early = std::printf("early %d\\n", inside);
"""


class Compilers(InDirectory):
    FLAGS = ("-std=c++20", "-Wall", "-Wextra", "-Werror", f"-I{ROOT / 'include'}")

    def test_misuse_does_not_compile_and_says_what_to_write(self):
        source = self.directory / "misuse.cpp"
        for compiler in ("g++", "clang++"):
            for statement, advice in MISUSES.items():
                with self.subTest(compiler=compiler, statement=statement):
                    source.write_text(f"{DECLARATIONS}void use() {{ {statement} }}\n")
                    flags = (*self.FLAGS, "-DPRIVBOX_COMPILED", "-fsyntax-only")
                    result = run(compiler, *flags, source)
                    self.assertNotEqual(result.returncode, 0)
                    self.assertIn(advice, result.stderr)

    def test_the_headers_alone_in_two_files(self):
        second, program = self.directory / "second.cpp", self.directory / "program"
        second.write_text(SECOND_FILE)
        for compiler in (
            ("g++", "-O0", "-fno-pie", "-no-pie"),
            ("clang++", "-O2", "-fpie", "-pie"),
        ):
            with self.subTest(compiler=compiler):
                sources = (second, CPP_SOURCE)
                libraries = ("-lZydis", "-lboost_context")
                built = run(*compiler, *self.FLAGS, *sources, *libraries, "-o", program)
                self.assertEqual((built.returncode, built.stderr), (0, ""))
                stats = self.directory / compiler[0]
                result = run(program, mode="user", stats=stats)
                self.assertEqual(result.stdout, "early 1\n1000 system calls from ring 3\n")
                self.assertEqual(json.loads(stats.read_text())["gate_calls"], 1000)


PROJECT = """cmake_minimum_required(VERSION 3.21)
project(user {language})
{find}
add_executable(program "{source}")
target_link_libraries(program PRIVATE privbox::{target})
"""


class Projects(InDirectory):
    def succeed(self, *command, **variables):
        result = run(*command, **variables)
        self.assertEqual(result.returncode, 0, result.stdout + result.stderr)
        return result.stdout

    def build(self, name, *options, **fields):
        project = self.directory / name
        project.mkdir()
        (project / "CMakeLists.txt").write_text(PROJECT.format(**fields))
        self.succeed("cmake", "-S", project, "-B", project / "build", "-G", "Ninja", *options)
        self.succeed("cmake", "--build", project / "build")
        return project / "build"

    def assert_boxes(self, program):
        stats = program.with_suffix(".json")
        self.succeed(program, mode="user", stats=stats)
        self.assertEqual(json.loads(stats.read_text())["gate_calls"], 1000)

    def test_a_c_project_adds_the_checkout_and_builds_nothing_else(self):
        find = f'add_subdirectory("{ROOT}" privbox)'
        build = self.build("c", language="C", find=find, source=C_SOURCE, target="c")
        self.assert_boxes(build / "program")
        objects = sorted(path.name for path in build.rglob("*.o"))
        parts = [
            f"privbox_{part}.cpp.o" for part in ("batch", "c", "domain", "domain_c", "queries")
        ]
        self.assertEqual(objects, ["c_program.c.o", *parts])

    def test_an_installed_copy(self):
        prefix = self.directory / "prefix"
        self.succeed("cmake", "--install", BIN.parent, "--prefix", prefix)
        find = {"find": "find_package(privbox 0.1 REQUIRED)"}
        for language, source, target in (("CXX", CPP_SOURCE, "privbox"), ("C", C_SOURCE, "c")):
            fields = {"language": language, "source": source, "target": target, **find}
            build = self.build(target, f"-DCMAKE_PREFIX_PATH={prefix}", **fields)
            self.assert_boxes(build / "program")

        flags = self.succeed("pkg-config", "--cflags", "--libs", *prefix.rglob("privbox.pc"))
        program = self.directory / "made"
        self.succeed("gcc", "-pedantic", "-Werror", C_SOURCE, *flags.split(), "-o", program)
        self.assert_boxes(program)
        command = (prefix / "bin/privbox", "run", "--mode", "user", "--all", "--", "echo", "boxed")
        self.assertEqual(self.succeed(*command), "boxed\n")


if __name__ == "__main__":
    unittest.main()
