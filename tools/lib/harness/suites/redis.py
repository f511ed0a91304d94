# SPDX-License-Identifier: MIT
"""The units of Redis's and Valkey's suites: runtest, modules, cluster and Sentinel."""

import re
import shutil
import subprocess
from pathlib import Path

from harness.servers import Server

from .units import Flaky, Unit

IO_THREADS = ("--config", "io-threads", "2", "--config", "io-threads-do-reads", "yes")
# Valkey's own switch also keeps the threads at work under a light load.
VALKEY_IO_THREADS = ("--io-threads",)
WITH_IO_THREADS = ["unit/type/string", "unit/pubsub", "unit/networking", "integration/logging"]
WITH_TLS = ["unit/tls", "unit/type/incr", "unit/auth", "integration/replication-2"]

QUICK = {
    "ring 3": """unit/type/string unit/type/hash unit/scripting unit/shutdown integration/rdb
        integration/aof integration/logging integration/replication-2 unit/moduleapi/basics
        unit/moduleapi/fork unit/moduleapi/blockedclient unit/cluster-scripting sentinel/06-ckquorum
        threads:unit/pubsub tls:unit/tls""".split(),
    "ring 0": "unit/type/incr integration/logging unit/moduleapi/basics".split(),
}
FULL = {
    "ring 0": """unit/type/string unit/type/incr unit/type/list unit/type/list-2 unit/type/list-3
        unit/type/set unit/type/zset unit/type/hash unit/type/stream unit/type/stream-cgroups
        unit/scripting unit/functions unit/aofrw integration/aof integration/aof-multi-part
        integration/rdb integration/replication integration/replication-2
        integration/replication-3 integration/replication-4 integration/replication-psync
        integration/block-repl integration/logging unit/moduleapi/fork
        threads:unit/pubsub""".split()
}
# The names that the units above have in later versions.
RENAMED = {"unit/cluster-scripting": "unit/cluster/scripting"}
# Each of its servers is made to crash, and so writes no stats line.
WITHOUT_COUNTS = {"unit/moduleapi/crash"}
FLAKY_ON_STOCK: dict[str, Flaky] = {}


def passed_tests(output: str) -> list[str]:
    return re.findall(r"^\[ok\]: (.*?)(?: \(\d+ ms\))?$", output, re.M)


def passed_instance_tests(output: str) -> list[str]:
    """A test may print before its verdict, which then stands on a later line."""
    tests = re.split(r"^\d\d:\d\d:\d\d> ", output, flags=re.M)[1:]
    return [test.partition(": ")[0] for test in tests if re.search(r"\bOK$", test, re.M)]


def runtest(name: str, unit: str, *options: str) -> Unit:
    command = ("tclsh", "tests/test_helper.tcl", "--clients", "1", "--durable", "--no-latency")
    return Unit(name, (*command, *options, "--single", unit), passed_tests)


def runtest_units(source: Path) -> list[str]:
    """Redis 7 lists its units and later versions their directories, as Valkey does for modules."""
    tests = source / "tests"
    helper = (tests / "test_helper.tcl").read_text()

    def listed(variable: str) -> list[str]:
        return helper.partition(f"set {variable} {{")[2].partition("}")[0].split()

    def found_in(*directories: str) -> list[str]:
        return sorted(
            f"{name}/{path.stem}" for name in directories for path in tests.glob(f"{name}/*.tcl")
        )

    modules = re.findall(r"--single (\S+)", (source / "runtest-moduleapi").read_text())
    return (
        listed("::all_tests")
        + found_in(*listed("test_dirs"))
        + (modules or found_in("unit/moduleapi"))
    )


def units(server: type[Server]) -> list[Unit]:
    source = server.tree()
    threads = VALKEY_IO_THREADS if server.package() == "valkey" else IO_THREADS
    found = [runtest(name, name) for name in runtest_units(source)]
    found += [runtest(f"threads:{name}", name, *threads) for name in WITH_IO_THREADS]
    found += [runtest(f"tls:{name}", name, "--tls") for name in WITH_TLS]
    for suite in ("cluster", "sentinel"):
        for script in sorted((source / "tests" / suite / "tests").glob("*.tcl")):
            command = ("tclsh", f"tests/{suite}/run.tcl", "--single", f"/{script.name}")
            found.append(Unit(f"{suite}/{script.stem}", command, passed_instance_tests))
    return found


def make_certificates(tree: Path, script: Path, package: str) -> None:
    """The script keeps the files that it finds, and would search a minute for a group."""
    directory = tree / "tests/tls"
    directory.mkdir(exist_ok=True)
    group = ["-genparam", "-algorithm", "DH", "-pkeyopt", "group:ffdhe2048"]
    for command in (
        ["openssl", "genpkey", *group, "-out", str(directory / f"{package}.dh")],
        ["openssl", "genrsa", "-out", str(directory / "ca.key"), "2048"],
        ["bash", str(script)],
    ):
        subprocess.run(command, cwd=tree, capture_output=True, check=True)


def stage(server: type[Server], side: str, tree: Path, selected: list[Unit]) -> None:
    source, package = server.tree(side), server.package()
    shutil.copytree(source / "tests", tree / "tests", ignore=shutil.ignore_patterns("*.xo", "*.c"))
    (tree / "src").mkdir()
    for program in ("server", "cli", "benchmark"):
        shutil.copy(source / f"src/{package}-{program}", tree / "src")
    for alias in ("sentinel", "check-aof", "check-rdb"):
        (tree / f"src/{package}-{alias}").symlink_to(f"{package}-server")
    # The suite has Sentinel watch a master that is not there. Keep that on loopback.
    sentinel = tree / "tests/sentinel/tests/includes/sentinel.conf"
    sentinel.write_text(sentinel.read_text().replace("10.0.0.1 30000", "127.0.0.1 1"))
    # This test asks on one connection before another's command has been answered. Have it wait.
    for script in tree.glob("tests/cluster/tests/26-pubsubshard.tcl"):
        unanswered = r"(?<=sunsubscribe \$subscribeclient\n)(?= +set channel_list)"
        script.write_text(re.sub(unanswered, "$subscribeclient read\n", script.read_text()))
    if any(unit.name.startswith("tls:") for unit in selected):
        make_certificates(tree, source / "utils/gen-test-certs.sh", package)
