# SPDX-License-Identifier: MIT
"""`privbox confine`, the example, and a domain beside a box: on this kernel, or in the guest."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

from harness.common import built, environment, guest_command, module_command, unpacked
from harness.domain_jobs import AS_NOBODY, copy_of_confine

IN_GUEST = "PRIVBOX_INTERCEPT" in os.environ
GIT = {"GIT_CONFIG_NOSYSTEM": "1", "GIT_AUTHOR_DATE": "1700000000 +0000", "TZ": "UTC"}
GIT |= {"GIT_COMMITTER_DATE": GIT["GIT_AUTHOR_DATE"], "LC_ALL": "C"}


def run(command, directory=None, **variables):
    return subprocess.run(
        command,
        cwd=directory,
        env=environment(**variables),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=600,
        check=False,
    )


def confine(*words):
    return [built("bin/privbox"), "confine", *words]


class WithDomains(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        probe = run([built("bin/example-domain")])
        lacking = re.search("domains need (protection keys|Linux|the kernel's)", probe.stderr)
        if lacking and not IN_GUEST:
            raise unittest.SkipTest(probe.stderr)
        cls.example = probe


class Library(WithDomains):
    def test_the_example_contains_zlib(self):
        self.assertEqual(self.example.returncode, 0, self.example)
        self.assertIn("wild write: the domain stopped with SIGSEGV", self.example.stdout)
        self.assertIn("stray open: /etc/passwd: Permission denied", self.example.stdout)

    def test_the_c_interface(self):
        result = run([built("bin/domain_from_c"), built("lib/libdomain_plugin.so")])
        self.assertEqual((result.returncode, result.stdout), (0, ""), result.stderr)

    def test_the_example_parses_xml_with_expat(self):
        def outline(xml):
            command = [built("bin/example-expat")]
            result = subprocess.run(command, input=xml, capture_output=True, text=True, check=False)
            return result.returncode, result.stdout, result.stderr

        xml = f'<a x="1" y="&lt;"><b><c long="{"v" * 300}"/></b><d>{"t" * 200000}</d></a>'
        expected = "a x=1 y=<\n  b\n    c long=...\n  d\n200000 bytes of text\n"
        self.assertEqual(outline(xml), (0, expected, ""))
        self.assertEqual(
            outline("<a>\n</b>"), (1, "a\n", "example-expat: line 2: mismatched tag\n")
        )
        self.assertNotIn("libexpat", run(["ldd", built("bin/example-expat")]).stdout)

    def test_a_program_without_domains_has_no_monitor(self):
        self.assertNotIn(b"privbox_domain_gate", built("bin/example-hello").read_bytes())
        self.assertIn(b"privbox_domain_gate", built("bin/example-domain").read_bytes())

    def test_an_unknown_way_to_intercept_is_refused(self):
        result = run([built("bin/example-domain")], PRIVBOX_INTERCEPT="x")
        self.assertIn("must be auto, delegate or dispatch", result.stderr)

    def test_a_box_and_a_domain_start_in_either_order(self):
        expected = "before: boxed\nafter: boxed\nafter a handler: boxed\n"
        expected += "from a box: filtered\nin a domain: filtered\n"
        for mode in ["user", "kernel"] if IN_GUEST else ["user"]:
            for order in {}, {"DOMAIN_FIRST": "1"}:
                result = run([built("bin/domain_with_box")], PRIVBOX_MODE=mode, **order)
                self.assertEqual((result.stdout, result.stderr), (expected, ""), (mode, order))

    def test_a_box_that_the_monitor_does_not_know_is_refused(self):
        for program in "domain_from_c", "domain_with_box":
            command = [built("bin/privbox"), "run", "--mode=user", "--", built(f"bin/{program}")]
            result = run(command, PRIVBOX_MODE="user")
            self.assertIn("another copy of Privbox boxes this process", result.stdout, result)

    def test_the_example_has_a_box_a_vault_and_a_domain(self):
        if not IN_GUEST:
            self.skipTest("a vault needs the patched kernel")
        lines = [
            '<login user="u" password="a&amp;b"/>',
            '<login password="a"/>',
            '<a password="a&amp;b">',
        ]
        with tempfile.NamedTemporaryFile("w", buffering=1) as password:
            password.write("a&b\n")
            result = subprocess.run(
                [built("bin/example-all-three"), password.name],
                input="\n".join(lines),
                env=environment(PRIVBOX_MODE="kernel"),
                capture_output=True,
                text=True,
                check=False,
            )
        ring = 0 if os.environ["PRIVBOX_INTERCEPT"] == "delegate" else 3
        rings = f" (loop in ring {ring}, password in ring 2)\n"
        self.assertEqual(result.stdout, f"right{rings}wrong{rings}wrong{rings}", result)


class Confine(WithDomains):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        probe = run(confine("--", "true"))
        if "no Landlock" in probe.stderr and not IN_GUEST:
            raise unittest.SkipTest(probe.stderr)

    def setUp(self):
        self.top = Path(self.enterContext(tempfile.TemporaryDirectory())).resolve()
        self.inside, self.outside = self.top / "in", self.top / "in side's"
        self.inside.mkdir()
        self.outside.mkdir()
        self.secret = self.outside / "secret"
        self.secret.write_text("secret")

    def shell(self, script, *flags, **variables):
        command = confine("--dir", ".", *flags, "--", "sh", "-c", script, "sh", self.secret)
        return run(command, self.inside, **variables)

    def assert_same_as_free(self, script):
        free = run(["sh", "-ec", script], self.outside, HOME=str(self.outside), **GIT)
        confined = self.shell(f"set -e; {script}", HOME=str(self.inside), **GIT)
        self.assertEqual((free.returncode, confined.returncode), (0, 0), confined.stderr)
        self.assertEqual(confined.stdout, free.stdout)
        self.assertGreater(len(free.stdout), 20)

    def test_sqlite3(self):
        self.assert_same_as_free("""sqlite3 db 'pragma journal_mode=wal; create table t as
            with recursive c(n) as (select 1 union all select n + 1 from c where n < 5000)
            select n, n * n % 97 m from c; create index i on t(m); vacuum'
            sqlite3 db 'pragma integrity_check; select m, sum(n) from t group by m' .sha3sum""")

    def test_git(self):
        self.assert_same_as_free("""git init -q -b main one; cd one
            git config user.name a; git config user.email a@localhost
            seq 5000 > a; git add a; git commit -qm one; echo b >> a; git commit -qam two
            git gc -q; git clone -q --no-local . ../two; git -C ../two fsck
            git -C ../two log --stat; git -c pack.threads=2 repack -adfq; git blame a | tail -2""")

    def test_zip(self):
        self.assert_same_as_free("""mkdir d; seq 20000 > d/a; touch -d 2020-01-01 d/a d
            zip -qrX out.zip d; sha256sum out.zip""")

    def test_nginx_serves_under_wrk(self):
        result = run(module_command("domain_nginx", "confined"))
        self.assertEqual(result.returncode, 0, result.stderr)
        self.assertGreater(json.loads(result.stdout)["confined"]["requests"], 0)

    def test_a_program_does_what_is_harmless_and_nothing_else(self):
        listener = self.enterContext(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
        listener.bind(str(self.outside / "socket"))
        (self.outside / "secret.link").symlink_to("secret")
        (self.top / "way_in").symlink_to("in")
        probe = [built("bin/domain_confined"), self.secret, self.outside / "socket"]
        outputs = [
            run(command, self.inside)
            for command in (probe, confine("--dir", ".", "--read", probe[0], "--", *probe))
        ]
        free, confined = (dict(map(str.split, each.stdout.splitlines())) for each in outputs)
        self.assertEqual(free, dict.fromkeys(free, "ok") | {"spawn": "ENOENT"})
        files = """open thread link symlink chmod times truncate attributes watch connect bind mem
            shared_code stat stat_by_link lstat statx statfs access readlink readlinkat fstat
            fstatat stat_by_proc entry chdir fchdir"""
        expected = dict.fromkeys(files.split(), "EACCES") | {"parent": "EPERM", "vm_readv": "EPERM"}
        self.assertEqual(confined, free | expected, outputs[1].stderr)

    def test_a_denial_is_logged_once_with_a_flag_that_works(self):
        result = self.shell('cat "$1"; (env -i cat "$1"); echo > "$1"')
        self.assertEqual(result.stderr.count("Permission denied"), 3)
        logged = [line for line in result.stderr.splitlines() if line.startswith("privbox:")]
        self.assertEqual(len(logged), 2, logged)
        for line, script in zip(logged, ['cat "$0"', 'echo x > "$0"'], strict=True):
            flag = line.partition("To allow it: ")[2]
            again = f'"$0" confine {flag} -- sh -c "$1" "$2"'
            result = run(["bash", "-c", again, built("bin/privbox"), script, self.secret])
            self.assertEqual((result.returncode, result.stderr), (0, ""))

    def test_quiet_denies_without_a_word_across_exec(self):
        result = self.shell('cat "$1"; env cat "$1"', "--quiet")
        self.assertEqual(result.stderr.count("Permission denied"), 2)
        self.assertNotIn("privbox:", result.stderr)

    def test_data_in_an_executable_segment_loads_and_a_refusal_names_its_file(self):
        good, bad = built("lib/libdomain_beside_code.so"), built("lib/libdomain_among_code_1.so")
        script = f"LD_PRELOAD='{good}' /bin/true; LD_PRELOAD='{bad}' /bin/true"
        result = self.shell(script, "--read", good, "--read", bad)
        self.assertNotIn(good.name, result.stderr)
        self.assertRegex(result.stderr, f"denied running .*{bad.name}.*-z separate-code")

    def test_ctypes_calls_back_and_code_that_cannot_run_is_explained(self):
        script = """if True:
            import ctypes, mmap, os
            callback = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int)
            print([callback(lambda x: x + n)(40) for n in (1, 2)], flush=True)
            page = mmap.mmap(-1, 4096, mmap.MAP_PRIVATE, 7)
            code = ctypes.CFUNCTYPE(None)(ctypes.addressof(ctypes.c_char.from_buffer(page)))
            for text in "0f01ef c3", "880501000000 c3":
                page[:8] = bytes.fromhex(text).ljust(8)
                print(os.wait()[1] & 127 if os.fork() else os._exit(code() or 0))
            mmap.mmap(-1, 4096, mmap.MAP_SHARED, 7)"""
        result = run(confine("--", "/usr/bin/python3", "-ISc", script))
        self.assertEqual(result.stdout, "[41, 42]\n11\n11\n", result.stderr)
        for cause in "code made at run time", "code that writes to its own page", "making shared":
            self.assertIn(f"privbox: denied {cause}", result.stderr)

    def files_run_in_place(self, *command):
        """The names of those that a confined `cat`, started by the command, has mapped as code."""
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen(command, cwd=self.inside, env=environment(), **pipes) as cat:
            os.write(cat.stdin.fileno(), b"x")
            self.assertEqual(cat.stdout.read(1), b"x")
            lines = Path(f"/proc/{cat.pid}/maps").read_text().splitlines()
        return [line.rpartition("/")[2] for line in lines if " r-xp " in line]

    @unittest.skipIf(os.getuid() != 0, "only root can read a confined program's mappings")
    def test_only_files_that_it_cannot_write_are_run_without_a_copy(self):
        self.top.chmod(0o755)
        shutil.copy("/bin/cat", self.inside)
        user = [*AS_NOBODY, copy_of_confine(self.outside), "confine", "--dir", ".", "--"]
        self.assertIn("cat", self.files_run_in_place(*user, "env", "cat"))
        self.assertNotIn("cat", self.files_run_in_place(*user, "./cat"))
        as_root = self.files_run_in_place(*confine("--", "env", "cat"))
        self.assertNotIn("cat", as_root)
        # The monitor's glibc and the program's, each on both sides of a rewritten page.
        self.assertEqual(as_root.count("libc.so.6"), 4)

    def test_read_does_not_allow_writing(self):
        result = self.shell('cat "$1"; rm -f "$1"; chmod 0 "$1"', "--read", self.outside)
        self.assertEqual(result.stdout, "secret")
        self.assertEqual(result.stderr.count("Permission denied"), 2)
        self.assertNotEqual(self.secret.stat().st_mode & 0o777, 0)

    def test_exec_enters_the_monitor_before_a_preloaded_library(self):
        plugin = built("lib/libdomain_plugin.so")
        result = self.shell(f"LD_PRELOAD='{plugin}' PLUGIN_SPEAKS=1 /bin/true", "--read", plugin)
        self.assertEqual(result.stdout, "confined\n")

    def test_scripts_arguments_variables_and_statuses_pass_through(self):
        script = self.inside / "script"
        script.write_text('#!/bin/sh -e\necho "$0|$1|$#|$X"; exit 9\n')
        script.chmod(0o755)
        result = self.shell("./script 'a b' $(seq 20000)", X="$y z")
        self.assertEqual((result.stdout, result.returncode), ("./script|a b|20001|$y z\n", 9))
        self.assertEqual(self.shell("kill -SEGV $$").returncode, -11)
        self.assertEqual(self.shell("./missing").returncode, 127)

    def test_signals_and_exec_are_as_on_linux(self):
        probe = built("bin/domain_like_linux")
        free = run([probe], self.outside)
        confined = run(confine("--dir", ".", "--read", probe, "--", probe), self.inside)
        self.assertIn("wait 0: EINTR 2 ", free.stdout)
        self.assertIn("descriptor 1023: written 1023 written status 0", free.stdout)
        self.assertEqual(confined.stdout.splitlines(), free.stdout.splitlines(), confined.stderr)

    def test_the_last_descriptor_under_a_hard_limit_can_be_used(self):
        script = "exec 1023>&1; /bin/echo written >&1023"
        command = ["prlimit", "--nofile=1024", *confine("--", "bash", "-c", script)]
        # Without these bash looks the user up, which is denied aloud.
        result = run(command, HOME="/", SHELL="/bin/bash")
        self.assertEqual((result.stdout, result.stderr), ("written\n", ""))

    def test_a_first_program_without_a_line_for_its_interpreter_is_for_the_shell(self):
        script = self.inside / "script"
        script.write_text('echo "$0|$1"\n')
        script.chmod(0o755)
        result = run(confine("--dir", ".", "--", "./script", "a b"), self.inside)
        self.assertEqual((result.stdout, result.stderr), ("./script|a b\n", ""))

    def test_the_network_needs_its_flag(self):
        listener = self.enterContext(socket.create_server(("127.0.0.1", 0)))
        connect = f"exec bash -c ': <>/dev/tcp/127.0.0.1/{listener.getsockname()[1]}'"
        refused = self.shell(connect)
        self.assertNotEqual(refused.returncode, 0)
        self.assertEqual(refused.stderr.count("denied the network. To allow it: --network"), 1)
        self.assertEqual(self.shell(connect, "--network").returncode, 0)

    def test_an_inherited_socket_is_no_way_to_the_network(self):
        listener = self.enterContext(socket.create_server(("127.0.0.1", 0)))
        for use in f"connect({listener.getsockname()})", "bind(('127.0.0.1', 0))":
            script = f"import _socket; _socket.socket(fileno=0).{use}"
            command = confine("--", "/usr/bin/python3", "-IS", "-c", script)
            with socket.socket() as given:
                result = subprocess.run(command, stdin=given, capture_output=True, check=False)
            self.assertIn(b"PermissionError", result.stderr)

    def test_only_confined_processes_can_be_slowed(self):
        other = self.enterContext(subprocess.Popen(["cat"], stdin=subprocess.PIPE))
        before = os.getpriority(os.PRIO_PROCESS, other.pid)
        result = self.shell(f"renice -n 19 -p $$ && ! renice -n 19 -p {other.pid}")
        self.assertEqual(result.returncode, 0, result)
        self.assertEqual(os.getpriority(os.PRIO_PROCESS, other.pid), before)

    def test_a_static_program_runs(self):
        program = built("bin/domain_static")
        result = run(confine("--read", program, "--", program, "show"))
        self.assertIn(str(program), result.stdout, result)

    def test_a_limit_that_stops_it_is_named(self):
        # Root has no limit on processes. This user can still reach the build.
        user = ["setpriv", "--reuid=54321", "--inh-caps=+dac_override"]
        user += ["--ambient-caps=+dac_override"]
        for limit, text in [
            (["--nproc=1", *(user if os.getuid() == 0 else [])], "ulimit -u"),
            (["--nofile=5"], "Too many open files"),
            (["--fsize=16384"], "the limit on file size"),
        ]:
            result = run(["prlimit", *limit, *confine("--", "/bin/true")])
            self.assertEqual(result.returncode, 126, result)
            self.assertIn(text, result.stderr)

    def test_no_set_id_file_is_left(self):
        self.assertEqual(self.shell(": > file; chmod 6755 file").returncode, 0)
        self.assertEqual((self.inside / "file").stat().st_mode & 0o7777, 0o755)

    def test_bad_flags_are_refused(self):
        for flags, status, text in [
            (["--dir", "/no/such", "--", "true"], 2, "No such file"),
            (["--read", "/", "--", "true"], 2, "shows the monitor's memory"),
            (["--dir", "/usr", "--", "true"], 2, "which the monitor loads"),
            (["--dir", built("lib"), "--", "true"], 2, "which the monitor loads"),
            (["--dir", self.inside], 2, "no command"),
            (["--", "no-such-program"], 127, "no such program"),
        ]:
            result = run(confine(*flags))
            self.assertEqual(result.returncode, status, result)
            self.assertIn(text, result.stderr)


class Guest(unittest.TestCase):
    def check_everything(self, way):
        unpacked("nginx")
        script = """export PRIVBOX_INTERCEPT=$4
            "$0" --gtest_brief=1; "$1" --gtest_brief=1
            if [ "$4" = delegate ]; then mode=kernel; else mode=user; fi
            PRIVBOX_MODE=$mode "$5" --gtest_brief=1
            "$2" -B "$3" Library Confine"""
        programs = [built("bin/domain_tests"), built("bin/bypass_tests"), sys.executable]
        programs += [Path(__file__).resolve(), way, built("bin/beside_tests")]
        command = guest_command(["sh", "-ec", script, *programs])
        self.assertEqual(subprocess.run(command, check=False).returncode, 0)

    def test_delegate(self):
        self.check_everything("delegate")

    def test_dispatch(self):
        self.check_everything("dispatch")

    def test_without_keys(self):
        script = '"$0"; echo $?; "$1" confine -- echo ran; echo $?'
        programs = [built("bin/example-domain"), built("bin/privbox")]
        result = run(guest_command(["sh", "-c", script, *programs], "--cpus=1", "--append=nopku"))
        self.assertEqual(result.stdout, "77\n126\n")
        self.assertEqual(result.stderr.count("need protection keys (PKU)"), 2)


if __name__ == "__main__":
    unittest.main()
