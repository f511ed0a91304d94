# SPDX-License-Identifier: MIT
# shellcheck shell=bash disable=SC2034
# How integrations/build-server builds Redis.

version=7.0.15
drop_in_directory=src
programs=(src/redis-server)

configure_server() { :; }

# Debian's source works with the system's jemalloc only, and its unit waits for
# sd_notify. The suite's modules come last, since the first make in src/ removes them.
make_server() {
  make -C src BUILD_TLS=yes USE_SYSTEM_JEMALLOC=yes USE_SYSTEMD=yes DEBUG= PYTHON= "$@" &&
    make -C tests/modules
}
