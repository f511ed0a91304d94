# SPDX-License-Identifier: MIT
"""What docs/compatibility.md promises to the users of the first release, taken from git."""

import json
import shlex
import subprocess
import tempfile
import unittest
from pathlib import Path

from harness.common import BUILD, ROOT, built, environment, guest_command, python_command
from harness.launcher import outcome_of, output_of
from harness.vault_servers import Keeping, provider_variables

RELEASE = "6a28895"
PROJECT = """cmake_minimum_required(VERSION 3.21)
project(user C CXX)
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${{PROJECT_BINARY_DIR}}/bin)
{find}
add_subdirectory("{examples}" examples)
add_executable(hello EXCLUDE_FROM_ALL "{examples}/hello.cpp")
target_link_libraries(hello PRIVATE privbox::compiled)
"""
FROM_RING = "1000 system calls from ring {}\n"
ECHO_SERVERS = [f"test_examples.Examples.test_{name}" for name in ("cpp", "c", "asio")]
# Each takes a directory of programs. Without a vault in ring 2, the example ends with an error.
VAULT = """echo secret >/tmp/password
    printf 'guess\\nsecret\\n' | {0}/example-vault /tmp/password"""
DOMAIN = "{0}/example-domain | tail -n 1"
FROM_VAULT_AND_DOMAIN = "wrong\nright\nthe host goes on, and its secret is intact\n"


def in_guest(*steps):
    return output_of(guest_command(["sh", "-ec", "\n".join(steps)], "--cpus", "1")).decode()


def vault_and_domain(programs):
    return [step.format(shlex.quote(str(programs))) for step in (VAULT, DOMAIN)]


class Release(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        if outcome_of(["git", "cat-file", "-e", RELEASE], ROOT).status != 0:
            raise unittest.SkipTest(f"this copy has no git history, and so no commit {RELEASE}")
        cls.directory = Path(cls.enterClassContext(tempfile.TemporaryDirectory()))
        cls.tree = cls.directory / "release"
        archive = output_of(["git", "archive", "--prefix=release/", RELEASE], ROOT)
        subprocess.run(["tar", "-x"], input=archive, cwd=cls.directory, check=True)
        targets = ["hello", "example-vault", "example-domain"]
        cls.binaries = cls.build("old", f'add_subdirectory("{cls.tree}" privbox)', targets)

    @classmethod
    def build(cls, name, find, targets, *options):
        project = cls.directory / name
        project.mkdir()
        text = PROJECT.format(find=find, examples=cls.tree / "examples")
        (project / "CMakeLists.txt").write_text(text)
        for command in (
            ["cmake", "-G", "Ninja", "-B", "build", *options],
            ["cmake", "--build", "build", "--parallel", "2", "--target", *targets],
        ):
            subprocess.run(command, cwd=project, check=True)
        return project / "build/bin"

    def test_its_examples_build_in_each_way_and_run_in_rings_0_and_2(self):
        prefix = self.directory / "prefix"
        output_of(["cmake", "--install", BUILD, "--prefix", prefix])
        projects = [
            self.build("source", f'add_subdirectory("{ROOT}" privbox)', ["all"]),
            self.build(
                "found", "find_package(privbox REQUIRED)", ["all"], f"-DCMAKE_PREFIX_PATH={prefix}"
            ),
        ]
        hello = self.tree / "examples/hello.cpp"
        flags = output_of(["pkg-config", "--cflags", "--libs", *prefix.rglob("privbox.pc")])
        by_hand = {
            "pkg-config": flags.decode().split(),
            "bare": [f"-I{ROOT}/include", "-lasmjit", "-lZydis", "-lboost_context"],
        }
        for name, options in by_hand.items():
            command = ["g++", "-std=c++20", hello, *options, "-o", self.directory / name]
            subprocess.run(command, check=True)

        hellos = [self.directory / name for name in by_hand]
        hellos += [programs / "example-hello" for programs in projects]
        steps = ["export PRIVBOX_MODE=kernel", *(shlex.quote(str(path)) for path in hellos)]
        steps.append(f"cd {shlex.quote(str(Path(__file__).resolve().parent))}")
        for programs in projects:
            servers = python_command("-m", "unittest", *ECHO_SERVERS, build=programs.parent)
            steps += [*vault_and_domain(programs), shlex.join(servers)]
        self.assertEqual(in_guest(*steps), 4 * FROM_RING.format(0) + 2 * FROM_VAULT_AND_DOMAIN)

    def test_its_binaries_work_on_this_kernel(self):
        hello = shlex.quote(str(self.binaries / "hello"))
        refusal = f"PRIVBOX_MODE=kernel {hello} 2>&1 | grep -c 'ABI version'"
        output = in_guest(hello, *vault_and_domain(self.binaries), refusal)
        # The kernel refuses its guards, as CHANGELOG.md says, so mode auto runs it natively.
        self.assertEqual(output, FROM_RING.format(3) + FROM_VAULT_AND_DOMAIN + "1\n")

    def test_the_files_that_it_stored_open(self):
        files = {name: self.directory / name for name in ("IMAGE", "REPORT", "STATS")}
        variables = {f"PRIVBOX_{name}": str(path) for name, path in files.items()}
        subprocess.run(
            [self.binaries / "hello"], env=environment(PRIVBOX_MODE="user", **variables), check=True
        )
        privbox = built("bin/privbox")

        explained = output_of([privbox, "explain", files["REPORT"]]).decode()
        self.assertIn("ring_after", explained)
        verified = outcome_of([privbox, "verify", files["IMAGE"]])
        self.assertRegex(verified.output + verified.errors, rb"(?s)rejected at \+0x.*[Rr]ebuild")

        today = environment(PRIVBOX_MODE="user", PRIVBOX_STATS=str(files["STATS"]))
        subprocess.run([built("bin/example-hello")], env=today, check=True)
        old, new = map(json.loads, files["STATS"].read_text().splitlines())
        self.assertEqual(list(new)[: len(old)], list(old))
        self.assertEqual((old["gate_calls"], new["gate_calls"]), (1000, 1000))

    def test_its_key_stub_reaches_the_key_after_the_upgrade_step(self):
        script = """openssl genpkey -algorithm EC -pkeyopt group:P-256 -out key.pem
            "$1"/integrations/nginx/privbox-key-stub key.pem >key.stub
            realpath key.stub >>key.pem.stubs
            openssl pkey -pubout -in key.pem >expected
            openssl pkey -pubout -in key.stub | cmp - expected"""
        variables = environment(**provider_variables(Keeping.UNPROTECTED, self.directory))
        command = ["sh", "-ec", script, "sh", self.tree]
        result = subprocess.run(
            command, cwd=self.directory, env=variables, umask=0o022, check=False
        )
        self.assertEqual(result.returncode, 0)
