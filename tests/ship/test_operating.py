# SPDX-License-Identifier: MIT
"""The commands of docs/operating.md, in the guest: Debian's own units under a real systemd."""

import contextlib
import os
import re
import socket
import subprocess
import sys
import time
import unittest
from pathlib import Path

import manual

from harness.common import BUILD, HAPROXY_LIBRARIES, IS_DEBIAN_12, ROOT, guest_command, unpacked

PAGE = "docs/operating.md"
PACKAGES = ("memcached", "redis-server")
PROGRAMS = PACKAGES if IS_DEBIAN_12 else ("memcached-1.6.38", "redis-server-8.0")
TLS_PACKAGES = ("nginx", "nginx-common", "haproxy", *HAPROXY_LIBRARIES)
TLS_PORTS = {"nginx": 443, "haproxy": 8443}
PATIENCE = 300
# The port, a request, and the end of its reply.
DIALOGUES = {
    "memcached": (11211, b"set key 0 0 2\r\nok\r\nget key\r\n", b"VALUE key 0 2\r\nok\r\nEND\r\n"),
    "redis-server": (6379, b"SET key ok\r\nGET key\r\n", b"+OK\r\n$2\r\nok\r\n"),
}

# What installing the packages would do. The host's own services stay out of the guest's systemd,
# and the files that only the host's root may read are out of the way.
INSTALL = """
rm -f /etc/*shadow* /etc/.pwd.lock /etc/{passwd,group,subuid,subgid}- /var/log/{last,fail}log
for tree; do tar -C "$tree" -c . | tar -C / -x --keep-directory-symlink --no-overwrite-dir; done
cp /usr/share/memcached/memcached.conf.default /etc/memcached.conf
for user in memcache redis haproxy; do
  getent passwd $user || useradd --system --user-group $user
done
mkdir -p /etc/systemd/system /var/{lib,log}/redis /etc/ssl/private /var/lib/haproxy/dev /units
for place in /run /etc/systemd/system /var/{lib,log}/redis /etc/ssl/private; do
  mount -t tmpfs -o mode=755 none $place
done
install -d -o memcache /run/memcached
mkdir /run/haproxy
touch /dev/log
chown -R redis /etc/redis /var/{lib,log}/redis
cp /lib/systemd/system/{memcached,redis-server,nginx,haproxy}.service /units
for name in default sysinit basic; do printf '[Unit]\\n' >/units/$name.target; done
"""
# What an operator has before the page's commands for the vault.
TLS_SITE = f"""
cmake --install '{BUILD}' --prefix /usr/local >/dev/null
if getent group privbox-vault; then groupdel privbox-vault; fi
chmod 700 /etc/ssl/private
openssl req -x509 -noenc -newkey ec -pkeyopt group:P-256 -subj /CN=site \\
  -addext subjectAltName=IP:127.0.0.1 -keyout /etc/ssl/private/site.key -out /etc/ssl/certs/site.pem
"""
SYSTEMD = [
    *("unshare", "--pid", "--fork", "--kill-child", "--mount-proc", "env", "container=other"),
    *("SYSTEMD_UNIT_PATH=/etc/systemd/system:/units", "SYSTEMD_GENERATOR_PATH=/units/none"),
    *("/lib/systemd/systemd", "--log-target=null", "--show-status=no"),
]


def shell(script, *arguments, inside=()):
    command = [*inside, "bash", "-euo", "pipefail", "-c", script, "bash", *arguments]
    result = subprocess.run(
        command, cwd=ROOT, capture_output=True, text=True, timeout=2 * PATIENCE, check=False
    )
    assert result.returncode == 0, f"{script}\n{result.stdout}{result.stderr}"
    return result.stdout


def read(path):
    with contextlib.suppress(OSError):  # of a process that has just ended
        return path.read_text()
    return ""


def retry(action):
    deadline = time.monotonic() + PATIENCE
    while True:
        try:
            return action()
        except (AssertionError, OSError):
            if time.monotonic() > deadline:
                raise
            time.sleep(0.2)


def setUpModule():
    assert Path("/proc/sys/kernel/privbox_enabled").exists()
    os.environ["PATH"] = f"{BUILD}/bin:/usr/sbin:/usr/bin"
    shell(INSTALL, *map(unpacked, PACKAGES + TLS_PACKAGES))
    shell("if getent group privbox; then groupdel privbox; fi")
    shell(*manual.commands(PAGE, "The permission"))


def in_build(script):
    return script.replace("build/bin/", f"'{BUILD}'/bin/")


class Container(unittest.TestCase):
    def test_the_group_alone_decides(self):
        [script] = manual.commands(PAGE, "Containers")
        # The container's environment is its own, and mode auto may judge a box not worth it.
        *prepare, start = in_build(script).splitlines()
        shell("\n".join(prepare))
        config = Path("/srv/boxed/config.json")
        text = config.read_text()
        config.write_text(text.replace('"cwd"', '"env": ["PRIVBOX_MODE=kernel"], "cwd"'))
        self.assertEqual(shell(start), "1000 system calls from ring 0\n")
        config.write_text(re.sub(r'"additionalGids": \[\d+\]', '"additionalGids": []', text))
        self.assertEqual(shell(start), "1000 system calls from ring 3\n")


class Doctor(unittest.TestCase):
    def test_names_the_lack_and_its_remedy(self):
        shell('install "$(command -v privbox)" /tmp/privbox-doctor')
        nobody = "setpriv --reuid=65534 --regid=65534"
        report = shell(f"{nobody} --clear-groups /tmp/privbox-doctor doctor")
        self.assertRegex(report, r"may create a box +NO: .*\n.*kernel.privbox_group")
        self.assertNotIn("NO", shell(f"{nobody} --groups=privbox /tmp/privbox-doctor doctor"))
        report = shell("ulimit -v 200000; privbox doctor")
        self.assertRegex(report, r"address space +NO.*\n.*LimitAS=")


class Systemd(unittest.TestCase):
    def setUp(self):
        unshare = self.enterContext(subprocess.Popen(SYSTEMD, stdin=subprocess.DEVNULL))
        self.addCleanup(unshare.kill)
        self.addCleanup(Path("/proc/sys/kernel/privbox_enabled").write_text, "1")
        pid = retry(lambda: shell(f"pgrep --parent {unshare.pid}")).strip()
        self.inside = ("nsenter", "--target", pid, "--pid", "--mount", f"--wd={ROOT}")
        retry(lambda: self.shell("systemctl is-active default.target"))

    def shell(self, script):
        return shell(in_build(script), inside=self.inside)

    def connect(self, name):
        address = ("127.0.0.1", DIALOGUES[name][0])
        return self.enterContext(retry(lambda: socket.create_connection(address, PATIENCE)))

    def serve(self, name, connection, rounds=20):
        _, request, end = DIALOGUES[name]
        for _ in range(rounds):
            connection.sendall(request)
            reply = b""
            while not reply.endswith(end):
                reply += (more := connection.recv(4096))
                self.assertTrue(more, reply)

    def of_server(self, name, files):
        """Reads them from the server's directory in /proc."""
        [comm] = [p for p in Path("/proc").glob("[0-9]*/comm") if read(p) == f"{name}\n"]
        return "".join(map(read, comm.parent.glob(files)))

    def counts(self, name):
        lines = self.of_server(name, "privbox")
        return {key: int(value) for key, value in re.findall(r"(\w+): (\d+)", lines)}

    def assert_never_died(self, name):
        state = self.shell(f"systemctl show -p NRestarts -p ActiveState {name}")
        self.assertEqual(sorted(state.split()), ["ActiveState=active", "NRestarts=0"])

    def add_override(self, name, file, text):
        directory = Path(f"/etc/systemd/system/{name}.service.d")
        directory.mkdir(exist_ok=True)
        (directory / file).write_text(f"[Service]\n{text}\n")

    def check_native(self, name):
        self.serve(name, self.connect(name))
        self.assertEqual(self.counts(name)["code_bytes"], 0)
        self.assert_never_died(name)

    def test_from_debians_units_to_a_box_and_back(self):
        replace, override = manual.commands(PAGE, "Debian's memcached and Redis")
        self.shell(replace.replace(" ".join(PACKAGES), " ".join(PROGRAMS)))
        for name in PACKAGES:
            self.add_override(name, "patience.conf", f"TimeoutStartSec={PATIENCE}")
        self.shell("systemctl daemon-reload; systemctl start memcached redis-server")
        for name in PACKAGES:
            with self.subTest("without the override", name=name):
                self.check_native(name)

        self.shell(override)
        for name in PACKAGES:
            with self.subTest("with the override alone", name=name):
                self.serve(name, self.connect(name), 1)
                self.assertGreater(self.counts(name)["code_bytes"], 0)
            self.add_override(name, "mode.conf", "Environment=PRIVBOX_MODE=kernel")
        self.shell("systemctl daemon-reload; systemctl restart memcached redis-server")
        connections = {name: self.connect(name) for name in PACKAGES}
        for name, connection in connections.items():
            with self.subTest("with the override", name=name):
                self.serve(name, connection, 1)
                before = self.counts(name)["gate_calls"]
                self.serve(name, connection)
                self.assertGreaterEqual(self.counts(name)["gate_calls"], before + 40)
                status = self.of_server(name, "status")
                self.assertRegex(status, r"Uid:\t[1-9](.*\n)+CapEff:\t0+\n(.*\n)+Seccomp:\t2")

        with self.subTest("monitoring"):
            output = self.shell(*manual.commands(PAGE, "Monitoring"))
            self.assertRegex(output, r"\(memcached\)\ngate_calls: [1-9]")
            self.assertRegex(output, r"\ngate_calls: [1-9]\d+\n(.*\n){2}code_bytes: [1-9]\d+\n")

        self.shell(*manual.commands(PAGE, "Switching it off"))
        for name, connection in connections.items():
            with self.subTest("switched off", name=name):
                self.serve(name, connection, 1)
                before = self.counts(name)
                self.serve(name, connection)
                self.assertEqual(self.counts(name), before)
                retry(lambda name=name: self.assert_a_thread_polls_from_libc(name))
                self.assert_never_died(name)

    def installed(self, script):
        return self.shell(f"cd /; PATH=/usr/local/bin:/usr/sbin:/usr/bin\n{script}")

    def check_serves_from_the_vault(self, name):
        url = f"https://127.0.0.1:{TLS_PORTS[name]}/"
        self.shell(f"curl -q --noproxy '*' -sSf --cacert /etc/ssl/certs/site.pem {url}")
        load = self.shell(f"wrk -t1 -c4 -d3 --timeout {PATIENCE} -H 'Connection: close' {url}")
        self.assertNotRegex(load, r"Non-2xx|(connect|write|timeout) [1-9]")
        self.assertRegex(load, r" [1-9]\d* requests in")
        script = manual.commands(PAGE, "Watching a vault")[0].replace("nginx", name)
        status = self.installed(script)
        self.assertRegex(status, rf"\({name}\)\nvault: {'open' if name == 'nginx' else 'none'}\n")
        self.assertRegex(status, rf"\n\d+ +{name} +sealed +[1-9]\d*\n")
        self.assert_never_died(name)

    def test_nginx_and_haproxy_serve_tls_from_the_vault(self):
        self.shell(TLS_SITE)
        for name in TLS_PORTS:
            # So that the group alone is what grants the vault.
            hardening = f"TimeoutStartSec={PATIENCE}\nCapabilityBoundingSet=~CAP_SYS_ADMIN"
            self.add_override(name, "test.conf", hardening)
        self.installed(*manual.commands(PAGE, "TLS keys in the vault"))
        for name in TLS_PORTS:
            with self.subTest(name):
                self.installed(*manual.commands(PAGE, name))
                self.check_serves_from_the_vault(name)

    def assert_a_thread_polls_from_libc(self, name):
        """And not from the twin. memcached's main thread always did."""
        maps = self.of_server(name, "maps")
        [(start, end)] = re.findall(r"(\w+)-(\w+) r-xp .*/libc.so.6", maps)
        waits = re.findall(r"^232 .* (\w+)$", self.of_server(name, "task/*/syscall"), re.M)
        native = [pc for pc in waits if int(start, 16) <= int(pc, 16) < int(end, 16)]
        self.assertGreaterEqual(len(native), 2 if name == "memcached" else 1)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--in-guest"]:
        unittest.main(argv=[sys.argv[0], *sys.argv[2:]])
    for package in PACKAGES + TLS_PACKAGES:
        unpacked(package)
    if PROGRAMS != PACKAGES:  # which are built only when named
        subprocess.run([ROOT / "tools/build", *(f"{p}-privbox" for p in PROGRAMS)], check=True)
    command = [sys.executable, "-B", Path(__file__).resolve(), "--in-guest", *sys.argv[1:]]
    sys.exit(subprocess.call(guest_command(command, "--cpus", "1")))
