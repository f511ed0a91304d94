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

# use_release deb|deb-src RELEASE STATE sets `options` to an apt state for that release alone, in
# the directory STATE, and brings it up to date. It fails if the machine has no mirror.
use_release() {
  local state=$3
  mkdir -p "$state/lists/partial" "$state/cache"
  debian_mirrors | awk -v kind="$1" -v release="$2" '{ print kind, $1, release $2, "main" }' \
    >"$state/sources.list" || return
  # The machine's update hooks need root and concern its own lists.
  printf '#clear APT::Update::%s;\n' Pre-Invoke Post-Invoke Post-Invoke-Success >"$state/apt.conf"
  options=(-c "$state/apt.conf" -o "Dir::Etc::SourceList=$state/sources.list" -o Dir::Etc::SourceParts=/dev/null
    -o "Dir::State::Lists=$state/lists" -o "Dir::Cache=$state/cache" -o APT::Default-Release=
    -o Acquire::Retries=3)
  apt-get "${options[@]}" update >"$state/update.log" 2>&1 || cat "$state/update.log" >&2
}
