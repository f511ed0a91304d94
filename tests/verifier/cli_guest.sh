#!/usr/bin/env bash
# SPDX-License-Identifier: MIT
# usage: cli_guest.sh PRIVBOX BOXED_SLEEPER. The command line on the patched kernel; run by tools/vm.
set -euo pipefail
sleeper=$2
[[ -e /proc/sys/kernel/privbox_enabled ]] || { echo "this test runs under tools/vm"; exit 1; }
work=$(mktemp -d)
chmod 755 "$work"
privbox=$work/privbox # where an ordinary user can reach it
cp "$1" "$privbox"

# expect STATUS PATTERN COMMAND...
expect() {
  local output status=0
  output=$("${@:3}" 2>&1) || status=$?
  [[ $status == "$1" ]] && grep -qE "$2" <<<"$output" && return
  printf '%s\nexited with %s, not %s, or did not print /%s/:\n%s\n' "${*:3}" "$status" "$1" "$2" "$output"
  exit 1
}
as_nobody() { setpriv --reuid 65534 --regid 65534 --clear-groups "$@"; }

expect 0 'auto +chooses kernel' "$privbox" doctor
if grep -qw pti /proc/cpuinfo; then pti=on; else pti=off; fi
expect 0 "PTI +$pti" "$privbox" doctor
expect 0 'may create a box +NO: needs CAP_SYS_ADMIN' as_nobody "$privbox" doctor
echo 65534 >/proc/sys/kernel/privbox_group
expect 0 'may create a box +yes' as_nobody "$privbox" doctor
expect 0 'vault +not available: .*kernel.privbox_vault_group' as_nobody "$privbox" doctor
echo 65534 >/proc/sys/kernel/privbox_vault_group
expect 0 '"vault":\{"available":true.*"domains":\{"available":true,"reason":"","intercept":"delegate"' \
  as_nobody "$privbox" doctor --json

coproc server { PRIVBOX_MODE=kernel exec "$sleeper" "$work/image"; }
pid=$!
read -r _ <&"${server[0]}"
expect 0 '^gate_calls: 1000$' "$privbox" status "$pid"
expect 0 "^$pid +verifier_boxed_ +1000 " "$privbox" status "$pid"
expect 1 'Run as its owner or as root' as_nobody "$privbox" status "$pid"
expect 1 'has no code in ring 0' "$privbox" status $$
expect 0 '^accepted: [0-9]+ images' "$privbox" verify "$work/image"

echo 0 >/proc/sys/kernel/privbox_enabled
expect 0 'may create a box +NO: sysctl kernel.privbox_enabled is 0' "$privbox" doctor
