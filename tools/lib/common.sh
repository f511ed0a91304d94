# SPDX-License-Identifier: MIT
# shellcheck shell=bash
# What the scripts in tools/ share. Source it.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
build=$root/build
cache=${XDG_CACHE_HOME:-$HOME/.cache}/privbox

step() { printf '==> [%d:%02d] %s\n' $((SECONDS / 60)) $((SECONDS % 60)) "$*" >&2; }

die() {
  echo "${0##*/}: $*" >&2
  exit 1
}

# Prints the comment at the top of the calling script.
usage() { sed -n '3,/^[^#]/s/^# \?//p' "$0"; }

usage_error() {
  echo "${0##*/}: $*" >&2
  usage >&2
  exit 2
}

# install_packages LIST... installs the packages in tools/lib/packages/LIST.txt.
install_packages() {
  local list names=()
  for list in "$@"; do
    mapfile -t -O "${#names[@]}" names < <(grep '^[a-z0-9]' "$root/tools/lib/packages/$list.txt")
  done
  "$root/tools/packages" "${names[@]}"
}

# python_tools LIST prints the bin directory of a cached virtual environment
# that holds tools/lib/packages/LIST.pip.
python_tools() {
  local requirements=$root/tools/lib/packages/$1.pip venv
  venv=$cache/python/$1-$({ python3 --version; cat "$requirements"; } | sha256sum | cut -c-16)
  mkdir -p "$cache/python"
  (
    flock 9
    [[ -e $venv/complete ]] && exit
    step "Installing the Python tools for $1"
    python3 -m venv --clear "$venv" &&
      "$venv/bin/pip" install --quiet --disable-pip-version-check -r "$requirements" &&
      touch "$venv/complete"
  ) 9>"$venv.lock" >&2 || return
  echo "$venv/bin"
}

# logged LOG COMMAND... runs a noisy command, and shows its output only if it fails.
logged() {
  local log=$1
  shift
  "$@" >"$log" 2>&1 && return
  tail -n 40 "$log" >&2
  die "$1 failed. Its whole output is in $log"
}

# server_row NAME prints that server's row of integrations/servers.txt, or fails.
server_row() { awk -v name="$1" '/^[a-z]/ && $1 == name' "$root/integrations/servers.txt" | grep .; }

# server_target NAME prints the target that builds both sides of that server, or fails.
server_target() { server_row "$1" | awk '{ print $5 "-privbox" }' | grep .; }

# The kernel is the longest build, so it runs beside the others.
start_kernel_build() {
  mkdir -p "$build"
  step "Building the guest's kernel in the background (about 10 minutes, once)"
  # In a process group of its own, so that an early exit can stop all of it.
  set -m
  "$root/tools/kernel" >"$build/kernel.log" 2>&1 </dev/null &
  kernel_build=$!
  set +m
  trap 'kill -- "-$kernel_build" 2>/dev/null' EXIT
}

finish_kernel_build() {
  local waited=0
  while kill -0 "$kernel_build" 2>/dev/null; do
    if ((++waited % 30 == 0)); then step "Waiting for the kernel: $(tail -n 1 "$build/kernel.log")"; fi
    sleep 1
  done
  trap - EXIT
  wait "$kernel_build" && return
  tail -n 40 "$build/kernel.log" >&2
  die "the kernel did not build. The whole output is in $build/kernel.log"
}

# run_module MODULE ARGUMENT... runs a program of tools/lib/harness/ or benchmarks/drivers/.
run_module() { PYTHONPATH=$root/tools/lib:$root/benchmarks /usr/bin/python3 -B -m "$@"; }
