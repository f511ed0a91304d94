# SPDX-License-Identifier: MIT
"""privbox-key-stub, and the openssl command with what it prints. The vault is unprotected."""

import base64
import os
import subprocess
import tempfile
import unittest
from pathlib import Path

from harness.common import environment
from harness.vault_servers import NGINX, Keeping, provider_variables

NEW_KEY = "openssl genpkey -algorithm EC -pkeyopt group:P-256"
UNLISTED = "is not listed in"
OTHER_USER = 54321


def stub_holding(contents):
    text = base64.encodebytes(contents).decode()
    return f"-----BEGIN PRIVBOX KEY PATH-----\n{text}-----END PRIVBOX KEY PATH-----\n"


class Stubs(unittest.TestCase):
    def setUp(self):
        self.directory = Path(self.enterContext(tempfile.TemporaryDirectory(suffix=" stubs")))
        self.variables = environment(**provider_variables(Keeping.UNPROTECTED, self.directory))
        self.variables["PATH"] = f"{NGINX}:{self.variables['PATH']}"
        self.succeed(f"mkdir private && {NEW_KEY} -out private/key.pem")

    def shell(self, script):
        return subprocess.run(
            ["bash", "-o", "pipefail", "-c", script],
            cwd=self.directory,
            env=self.variables,
            umask=0o022,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            check=False,
        )

    def succeed(self, script):
        result = self.shell(script)
        self.assertEqual(result.returncode, 0, result.stderr)
        return result.stdout

    def assert_reaches_key(self, source):
        expected = self.succeed("openssl pkey -pubout -in private/key.pem")
        self.assertEqual(self.succeed(f"openssl pkey -pubout {source}"), expected)

    def assert_refused(self, source, cause):
        result = self.shell(f"openssl pkey -pubout {source}")
        self.assertNotEqual(result.returncode, 0)
        self.assertIn(cause, result.stderr)

    def test_the_command_signs_and_verifies_and_cannot_export(self):
        self.succeed("privbox-key-stub private/key.pem >key.stub")
        self.assert_reaches_key("-in key.stub")
        self.succeed("openssl req -new -key key.stub -subj /CN=a -verify -out request")
        self.succeed("openssl dgst -sign key.stub -out signature request")
        self.succeed("openssl dgst -prverify key.stub -signature signature request")
        self.assertNotIn("PRIVATE", self.shell("openssl pkey -in key.stub").stdout)

    def test_a_stub_may_share_a_file_with_a_certificate(self):
        self.succeed("openssl req -x509 -key private/key.pem -subj /CN=a -out certificate")
        self.succeed("{ privbox-key-stub private/key.pem; cat certificate; } >before")
        self.succeed("{ cat certificate; privbox-key-stub private/key.pem; } >after")
        for name in ("before", "after"):
            self.assert_reaches_key(f"-in {name}")
            self.assertRegex(self.succeed(f"openssl x509 -noout -subject -in {name}"), "CN ?= ?a")

    def test_a_stub_for_an_encrypted_key(self):
        self.succeed("openssl pkey -in private/key.pem -aes256 -passout pass:sesame -out locked")
        self.succeed("privbox-key-stub locked >key.stub; echo sesame >passphrases")
        self.assert_reaches_key("-in key.stub -passin pass:sesame")
        self.assert_refused("-in key.stub -passin pass:barley", "the passphrase is wrong")
        self.variables["PRIVBOX_PASSPHRASE_FILE"] = "passphrases"
        self.assert_reaches_key("-in key.stub -passin pass:barley")

    def test_a_stub_outlives_a_renewal_and_is_listed_once(self):
        for _ in range(2):
            self.succeed("privbox-key-stub private/key.pem >key.stub")
        self.succeed(f"{NEW_KEY} -out new.pem && mv new.pem private/key.pem")
        self.assert_reaches_key("-in key.stub")
        self.assertEqual(self.succeed("wc -l <private/key.pem.stubs"), "1\n")

    def test_a_copy_reaches_nothing(self):
        self.succeed("privbox-key-stub private/key.pem >key.stub && cp key.stub upload")
        self.assert_refused("-in upload", UNLISTED)
        self.assert_refused("< <(cat key.stub)", UNLISTED)

    def test_a_stub_for_one_key_reaches_no_other(self):
        self.succeed(f"{NEW_KEY} -out other.pem && privbox-key-stub other.pem >key.stub")
        key = self.directory / "private/key.pem"
        (self.directory / "key.stub").write_text(stub_holding(bytes(key)))
        self.assert_refused("-in key.stub", UNLISTED)

    def test_a_piped_stub_is_known_by_its_secret(self):
        self.succeed("privbox-key-stub private/key.pem | install -m 600 /dev/stdin key.stub")
        self.assert_reaches_key("-in key.stub")
        self.assert_reaches_key("< <(cat key.stub)")
        listed = (self.directory / "private/key.pem.stubs").read_bytes().strip()
        for secret in (b"", b"\0", b"\0guess", b"\0" + listed):
            contents = bytes(self.directory / "private/key.pem") + secret
            (self.directory / "upload").write_text(stub_holding(contents))
            self.assert_refused("-in upload", UNLISTED)

    def test_either_upgrade_step_for_a_stub_from_before_the_lists(self):
        old = stub_holding(bytes(self.directory / "private/key.pem"))
        for step in (
            "privbox-key-stub private/key.pem >key.stub",
            "realpath key.stub >>private/key.pem.stubs",
        ):
            (self.directory / "key.stub").write_text(old)
            self.assert_refused("-in key.stub", "make it again with `privbox-key-stub KEY >STUB`")
            self.succeed(step)
            self.assert_reaches_key("-in key.stub")
            self.succeed("rm private/key.pem.stubs")

    def test_a_list_that_others_may_write_or_a_link_counts_for_nothing(self):
        self.succeed("privbox-key-stub private/key.pem >key.stub; chmod g+w private/key.pem.stubs")
        self.assert_refused("-in key.stub", "writable by nobody else")
        self.succeed("cd private; chmod g-w *; mv key.pem.stubs list; ln -s list key.pem.stubs")
        self.assert_refused("-in key.stub", UNLISTED)

    @unittest.skipUnless(os.geteuid() == 0, "only root can give a file away")
    def test_another_users_list_counts_only_for_that_users_key(self):
        self.succeed("ln -s private/key.pem link && privbox-key-stub link >key.stub")
        os.chown(self.directory / "link.stubs", OTHER_USER, -1)
        self.assert_refused("-in key.stub", "must belong to root")
        os.chown(self.directory / "private/key.pem", OTHER_USER, -1)
        self.assert_reaches_key("-in key.stub")

    def test_the_provider_may_be_named_first(self):
        flags = "-provider privbox -provider default"
        self.assertIn("PRIVATE KEY", self.succeed(f"env -u OPENSSL_CONF {NEW_KEY} {flags}"))


if __name__ == "__main__":
    unittest.main()
