// SPDX-License-Identifier: MIT
// A stub is a PEM block that names a key file. Anyone can write one, so it reaches the key only if
// the list beside that key, KEY.stubs, names the stub in turn.
#pragma once

#include <sys/stat.h>

#include <optional>

#include "vault_key.hpp"

namespace privbox::provider {

struct Stub {
  // The key's path. In version 2, a zero byte and a secret follow.
  std::string contents;
  // Of the file that it was read from, if OpenSSL was given one.
  std::optional<struct stat> file;
};

// Reads the next PEM block. Empty if that is no stub.
std::optional<Stub> read_stub(BIO* input);

// As deliver_key. Throws unless the key lists the stub.
int deliver_listed_key(const Provider& provider, const Stub& stub, const Requester& requester);

}  // namespace privbox::provider
