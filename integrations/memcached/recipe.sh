# SPDX-License-Identifier: MIT
# shellcheck shell=bash disable=SC2034
# How integrations/build-server builds memcached.

drop_in_directory=.
programs=(memcached memcached-debug)

configure_server() {
  ./configure CFLAGS=-O2 --enable-tls --enable-sasl --enable-seccomp --disable-coverage --disable-docs
}

make_server() { make "$@"; }
