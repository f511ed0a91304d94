// SPDX-License-Identifier: MIT
// Checking a signature needs no vault: another provider does it, with the key's public half.
#pragma once

#include "vault_key.hpp"

namespace privbox::provider {

class Verification {
 public:
  using Begin = int(EVP_PKEY_CTX*, const OSSL_PARAM*);

  Verification() = default;
  Verification(const Verification& from);
  Verification& operator=(const Verification&) = delete;

  int begin_with_digest(const VaultKey& key, Begin* begin, const OSSL_PARAM* list);
  // A second call starts over, with the same padding.
  int begin_with_message(const VaultKey& key, const char* digest, const OSSL_PARAM* list);

  EVP_MD_CTX* hash() const { return hash_.get(); }
  EVP_PKEY_CTX* operation() const {
    return hash_ ? EVP_MD_CTX_get_pkey_ctx(hash_.get()) : operation_.get();
  }

 private:
  Owned<EVP_MD_CTX, EVP_MD_CTX_free> hash_;
  Owned<EVP_PKEY_CTX, EVP_PKEY_CTX_free> operation_;
};

}  // namespace privbox::provider
