# SPDX-License-Identifier: MIT
# shellcheck shell=bash disable=SC2034,SC2154
# How integrations/build-server builds Redis and Valkey.

drop_in_directory=src
programs=("src/$package-server")

configure_server() { :; }

# Debian's source works with the system's jemalloc only, and its unit waits for
# sd_notify. The suite's modules come last, since the first make in src/ removes them.
# The later versions' own -O3 brings LTO, which would compile all again at each link.
make_server() {
  make -C src BUILD_TLS=yes USE_SYSTEM_JEMALLOC=yes USE_SYSTEMD=yes OPTIMIZATION=-O2 DEBUG= PYTHON= "$@" &&
    make -C tests/modules
}
