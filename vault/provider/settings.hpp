// SPDX-License-Identifier: MIT
// The provider's section of openssl.cnf.
#pragma once

#include <openssl/core_dispatch.h>

#include <string>

namespace privbox::provider {

struct Settings {
  bool unprotected = false;
  bool seals = false;
  std::string passphrase_file;
  // What is wrong with the section, if anything. OpenSSL goes on in silence without a provider that
  // fails to start, so this one starts, and refuses each key with this.
  std::string complaint;
};

Settings read_settings(const OSSL_CORE_HANDLE* core, OSSL_FUNC_core_get_params_fn* get,
                       OSSL_LIB_CTX* library);

}  // namespace privbox::provider
