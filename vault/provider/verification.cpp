// SPDX-License-Identifier: MIT
#include "verification.hpp"

namespace privbox::provider {

Verification::Verification(const Verification& from)
    : hash_(from.hash_ ? EVP_MD_CTX_new() : nullptr),
      operation_(from.operation_ ? EVP_PKEY_CTX_dup(from.operation_.get()) : nullptr) {
  require(from.hash_ ? hash_ && EVP_MD_CTX_copy_ex(hash(), from.hash()) : operation_ != nullptr,
          "the verification cannot be copied");
}

int Verification::begin_with_digest(const VaultKey& key, Begin* begin, const OSSL_PARAM* list) {
  operation_.reset(
      EVP_PKEY_CTX_new_from_pkey(key.provider().library.get(), key.public_key(), kElsewhere));
  return operation_ && begin(operation_.get(), list) > 0;
}

int Verification::begin_with_message(const VaultKey& key, const char* digest,
                                     const OSSL_PARAM* list) {
  EVP_PKEY* new_key = hash_ ? nullptr : key.public_key();
  if (!hash_) hash_.reset(EVP_MD_CTX_new());
  return hash_ && EVP_DigestVerifyInit_ex(hash(), nullptr, digest, key.provider().library.get(),
                                          kElsewhere, new_key, list) > 0;
}

}  // namespace privbox::provider
