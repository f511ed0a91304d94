# SPDX-License-Identifier: MIT
"""Projects outside the checkout, built in the ways that docs/install.md gives."""

import re
import shutil
import subprocess
import tempfile
import unittest
from pathlib import Path

from harness.common import BUILD, ROOT, guest_command
from harness.launcher import outcome_of, output_of

PROJECT = """cmake_minimum_required(VERSION 3.21)
project(user CXX)
set(CMAKE_CXX_STANDARD 17)
{find}
add_executable(program hello.cpp)
target_compile_options(program PRIVATE -Wall -Wextra -Wpedantic -Werror)
target_link_libraries(program PRIVATE privbox::compiled)
"""
FETCH = """include(FetchContent)
FetchContent_Declare(privbox GIT_REPOSITORY "file://{url}" GIT_TAG main)
FetchContent_MakeAvailable(privbox)"""
FIND = "find_package(privbox 0.1 REQUIRED)"
BATCHING_PROJECT = f"""cmake_minimum_required(VERSION 3.21)
project(user C CXX)
set(CMAKE_CXX_STANDARD 20)
{FIND}
add_executable(start start.cpp)
target_link_libraries(start PRIVATE privbox::batch)
add_executable(subject subject.c)
target_link_libraries(subject PRIVATE privbox::c privbox::batch seccomp)
"""
BATCHING_CXX = """#include <cstdio>
#include <privbox/batch.hpp>
int main() { return privbox::batch::start() != 0 || std::puts(privbox::batch::back_end()) < 0; }
"""


def tagged(mode, inside, ring):
    """What modules/host.c prints."""
    state = f"mode {mode}, ring {ring}, inside {inside}, outside 0, back inside {inside}, after 0"
    return f"linked: {state}, caught\n" + 2 * f"loaded: {state}\nunloaded\n"


class Installing(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.directory = Path(cls.enterClassContext(tempfile.TemporaryDirectory()))
        output_of(["cpack", "--config", BUILD / "CPackConfig.cmake", "-B", cls.directory])
        [cls.deb] = cls.directory.glob("privbox_*_amd64.deb")
        output_of(["dpkg-deb", "--extract", cls.deb, cls.directory / "root"])
        cls.prefix = cls.directory / "root/usr"

    def configure(self, name, find, *options):
        project = self.directory / name
        project.mkdir()
        shutil.copy(ROOT / "examples/hello.cpp", project)
        (project / "CMakeLists.txt").write_text(PROJECT.format(find=find))
        return outcome_of(["cmake", "-G", "Ninja", "-B", "build", *options], project)

    def build(self, name, find, *options):
        configured = self.configure(name, find, *options)
        self.assertEqual((configured.status, configured.errors.decode()), (0, ""))
        log = output_of(["cmake", "--build", self.directory / name / "build", "-v"]).decode()
        self.assertRegex(log, r"(?m)^(?!.*\+\+20).* -c \S*hello.cpp")
        return self.directory / name / "build"

    def modules(self):
        build = self.directory / "modules"
        if not build.exists():
            options = ["-S", ROOT / "tests/ship/modules", f"-DCMAKE_PREFIX_PATH={self.prefix}"]
            output_of(["cmake", "-G", "Ninja", "-B", build, *options])
            output_of(["cmake", "--build", build])
        return build

    def test_libraries_share_the_programs_runtime(self):
        command = ["env", "PRIVBOX_MODE=user", "./host", "./libplugin.so"]
        self.assertEqual(output_of(command, self.modules()).decode(), tagged("user", 1, 3))

    def test_libraries_run_natively_in_a_program_with_no_runtime(self):
        for mode, notices in {"auto": 0, "user": 3}.items():
            command = ["env", f"PRIVBOX_MODE={mode}", "./bare-host", "./libplugin.so"]
            result = outcome_of(command, self.modules())
            self.assertEqual((result.status, result.output.decode()), (0, tagged("off", 0, 3)))
            self.assertEqual(result.errors.count(b"Link the program with privbox::"), notices)

    def test_a_program_with_no_tag_makes_no_box_until_a_library_wants_one(self):
        for plugins, lines in [([], 0), (["./libplugin.so"], 1)]:
            command = ["env", "PRIVBOX_MODE=user", "PRIVBOX_STATS=/dev/stdout", "./idle-host"]
            stats = output_of([*command, *plugins], self.modules())
            self.assertEqual(stats.count(b'"mode":"user"'), lines)

    def test_a_library_brings_and_exports_nothing_of_ours(self):
        plugin = self.modules() / "libplugin.so"
        self.assertEqual(output_of(["nm", "-Dj", "--defined-only", plugin]), b"report\n")
        self.assertEqual(
            re.findall(rb"NEEDED +(\S+)", output_of(["objdump", "-p", plugin])), [b"libc.so.6"]
        )

    def repository(self):
        """Of the files as they are now, committed or not."""
        git = ["git", f"--git-dir={self.directory}/privbox.git", f"--work-tree={ROOT}"]
        git += ["-c", "user.name=Test", "-c", "user.email=test@localhost"]
        for command in (["init", "-b", "main"], ["add", "--all"], ["commit", "-m", "Privbox"]):
            output_of([*git, *command], ROOT)
        return self.directory / "privbox.git"

    def test_projects_from_the_deb_and_from_git_run_in_ring_0(self):
        packaged = self.build("packaged", FIND, f"-DCMAKE_PREFIX_PATH={self.prefix}")
        fetched = self.build("fetched", FETCH.format(url=self.repository()))
        objects = sorted(path.name for path in fetched.rglob("*.o"))
        parts = [
            f"privbox_{part}.cpp.o" for part in ("batch", "c", "domain", "domain_c", "queries")
        ]
        self.assertEqual(objects, ["hello.cpp.o", *parts])

        script = """export PRIVBOX_MODE=kernel; "$1/program"; "$2/program"
            "$4/host" "$4/libplugin.so"
            dpkg-deb --extract "$3" /; /usr/bin/privbox run --all -- echo installed"""
        command = ["sh", "-ec", script, "sh", packaged, fetched, self.deb, self.modules()]
        output = output_of(guest_command(command, "--cpus", "1")).decode()
        hello = "1000 system calls from ring 0\n"
        self.assertEqual(output, 2 * hello + tagged("kernel", 1, 0) + "installed\n")

    def test_both_batching_headers_work_from_the_deb(self):
        project = self.directory / "batching"
        project.mkdir()
        shutil.copy(ROOT / "tests/batch/subject.c", project)
        (project / "start.cpp").write_text(BATCHING_CXX)
        (project / "CMakeLists.txt").write_text(BATCHING_PROJECT)
        prefix = f"-DCMAKE_PREFIX_PATH={self.prefix}"
        output_of(["cmake", "-G", "Ninja", "-B", "build", prefix], project)
        output_of(["cmake", "--build", "build"], project)
        by_calls = ["env", "PRIVBOX_BATCH=calls"]
        self.assertEqual(output_of([*by_calls, project / "build/start"]), b"calls\n")
        self.assertRegex(output_of([*by_calls, project / "build/subject"]), rb"^calls [1-9]")

    def test_run_finds_its_batching_library_in_the_deb(self):
        command = [self.prefix / "bin/privbox", "run", "--batch", "--", "cat", "/proc/self/maps"]
        [library] = self.prefix.resolve().rglob("libprivbox-batch.so")
        self.assertIn(str(library), output_of(command).decode())

    def test_apt_accepts_the_deb(self):
        plan = output_of(["apt-get", "install", "--simulate", "--reinstall", self.deb]).decode()
        self.assertIn("Inst privbox ", plan)
        depends = output_of(["dpkg-deb", "--field", self.deb, "Depends"]).decode()
        names = {name.removesuffix("t64") for name in re.split("[ ,]", depends)}
        self.assertLessEqual({"libzydis-dev", "libdw1", "libc6"}, names)
        self.assertTrue((self.prefix / "share/privbox/systemd/privbox.conf").exists())

    def test_the_debs_settings_for_the_vault_name_its_own_paths(self):
        data = self.prefix / "share/privbox"
        drop_in = (data / "systemd/privbox-vault.conf").read_text()
        self.assertIn('"OPENSSL_CONF=/usr/share/privbox/openssl.cnf"', drop_in)
        [module] = re.findall(r'(?m)^module = "/usr/(.*)"$', (data / "openssl.cnf").read_text())
        self.assertTrue((self.prefix / module).exists())

    def test_only_a_vault_needs_libdw(self):
        source = f'add_subdirectory("{ROOT}" privbox)'
        lacking = "-DPRIVBOX_dw_LIBRARY="
        self.assertEqual(self.configure("box-alone", source, lacking).status, 0)
        result = self.configure("vault", f"{source}\nprivbox_add_vault(keys hello.cpp)", lacking)
        self.assertNotEqual(result.status, 0)
        self.assertRegex(result.errors.decode(), r"apt-get\s+install\s+libdw-dev")

    def test_a_missing_dependency_is_named_with_its_package(self):
        hidden = ["-DCMAKE_FIND_ROOT_PATH=/nowhere", "-DCMAKE_FIND_ROOT_PATH_MODE_INCLUDE=ONLY"]
        [config] = self.prefix.rglob("privbox-config.cmake")
        ways = {"lacking-package": FIND, "lacking-source": f'add_subdirectory("{ROOT}" privbox)'}
        for name, find in ways.items():
            result = self.configure(name, find, f"-Dprivbox_DIR={config.parent}", *hidden)
            self.assertNotEqual(result.status, 0)
            for package in ("zydis", "zycore", "boost-context"):
                self.assertRegex(result.errors.decode(), rf"apt-get\s+install\s+lib{package}-dev")

    def test_cxx17_callers(self):
        for compiler in ("g++", "clang++"):
            command = [compiler, "-std=c++17", "-Wall", "-Wextra", "-Wpedantic", "-Werror"]
            command += [f"-I{ROOT}/include", ROOT / "examples/hello.cpp"]
            output_of([*command, "-fsyntax-only", "-DPRIVBOX_COMPILED"])
            self.assertIn(b"link privbox::compiled", outcome_of([*command, "-M"]).errors)

    def test_the_compiled_runtime_keeps_the_translator_out_of_a_callers_file(self):
        command = ["g++", "-std=c++20", "-M", "-DPRIVBOX_COMPILED", f"-I{ROOT}/include"]
        headers = subprocess.check_output([*command, ROOT / "examples/hello.cpp"], text=True)
        self.assertIn("privbox/box.hpp", headers)
        self.assertNotRegex(headers, "include/(Zydis|boost)/|jit/(translate|discover)/")


if __name__ == "__main__":
    unittest.main()
