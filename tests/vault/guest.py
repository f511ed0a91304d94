# SPDX-License-Identifier: MIT
"""Runs the vault's tests in ring 2, in one boot. The servers run with PTI on only."""

import shlex
import subprocess
import sys

from harness.common import BUILD, ROOT, built, guest_command, unpacked
from harness.vault_servers import new_identities

(pti,) = sys.argv[1:]
with new_identities() as keys:
    variables = ["PRIVBOX_TEST_RING=2", "PRIVBOX_MODE=kernel", f"PRIVBOX_TEST_KEYS={keys}"]
    variables += [f"PYTHONPATH={ROOT}/tools/lib:{ROOT}/benchmarks", f"PRIVBOX_BUILD_DIR={BUILD}"]
    steps = [[built(f"bin/vault-{name}-test")] for name in ("privcall", "signer", "provider")]
    if pti == "on":
        unpacked("nginx")
        steps.append([sys.executable, "-B", ROOT / "tests/vault/test_servers.py", "--verbose"])
        steps.append([sys.executable, "-B", "-m", "harness.demo.vault", keys])
    script = " && ".join(shlex.join(map(str, step)) for step in steps)
    command = guest_command(["env", *variables, "sh", "-c", script], "--pti", pti)
    sys.exit(subprocess.run(command, stdin=subprocess.DEVNULL, check=False).returncode)
