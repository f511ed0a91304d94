# SPDX-License-Identifier: MIT
# shellcheck shell=bash disable=SC2034
# How integrations/build-server builds memcached.

drop_in_directory=.
programs=(memcached memcached-debug)

configure_server() {
  # The patch changes Makefile.am, and the source's own files name one version of automake.
  autoreconf --force --install &&
    ./configure CFLAGS=-O2 --enable-tls --enable-sasl --enable-seccomp --disable-coverage --disable-docs
}

make_server() { make "$@"; }
