# SPDX-License-Identifier: MIT
# shellcheck shell=bash
# Reaches any release on the machine's mirrors of Debian, without root, and leaves the machine's
# apt configuration alone. Source it.

# debian_mirrors prints the machine's own mirrors of Debian, each with the suffix of its suites.
debian_mirrors() {
  # shellcheck disable=SC2016  # apt expands these
  apt-get indextargets --format '$(ORIGIN) $(LABEL) $(REPO_URI)' 'Identifier: Packages' |
    awk '$1 == "Debian" && $2 == "Debian" && NF == 3 { print $3 }
      $1 == "Debian" && $2 == "Debian-Security" { print $3, "-security" }' | sort -u | grep . && return
  # Without package lists apt knows no origins, so go by the suites' names.
  # shellcheck disable=SC2016
  apt-get indextargets --no-release-info --format '$(REPO_URI) $(RELEASE) $(COMPONENT)' |
    awk '{ suffix = sub(/-security$/, "", $2) ? "-security" : "" }
      $3 == "main" && $2 ~ /^(bookworm|trixie|forky)$/ { print $1, suffix }' | sort -u | grep .
}

# use_own_lists STATE [OPTION...] sets `options` to package lists in the directory STATE, and brings
# those up to date.
use_own_lists() {
  local state=$1
  mkdir -p "$state/lists/partial" "$state/cache"
  # The machine's update hooks need root and concern its own lists.
  printf '#clear APT::Update::%s;\n' Pre-Invoke Post-Invoke Post-Invoke-Success >"$state/apt.conf"
  options=(-c "$state/apt.conf" -o "Dir::State::Lists=$state/lists" -o "Dir::Cache=$state/cache"
    -o Acquire::Retries=3 "${@:2}")
  apt-get "${options[@]}" update >"$state/update.log" 2>&1 || cat "$state/update.log" >&2
}

# use_release deb|deb-src RELEASE STATE does that for one release alone. It fails if the machine has
# no mirror.
use_release() {
  mkdir -p "$3"
  debian_mirrors | awk -v kind="$1" -v release="$2" '{ print kind, $1, release $2, "main" }' \
    >"$3/sources.list" || return
  use_own_lists "$3" -o "Dir::Etc::SourceList=$3/sources.list" -o Dir::Etc::SourceParts=/dev/null \
    -o APT::Default-Release=
}
