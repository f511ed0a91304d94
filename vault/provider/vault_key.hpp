// SPDX-License-Identifier: MIT
// A private key in the vault, with its public half out here.
#pragma once

#include <sys/types.h>

#include <span>

#include "../signer/protocol.h"
#include "provider.hpp"

namespace privbox::provider {

// Ring 3 opens the file, and only the vault reads it.
class KeyFile {
 public:
  explicit KeyFile(const std::string& path) : KeyFile(path, path) {}
  // An error calls it by the title.
  KeyFile(const std::string& path, std::string title);
  KeyFile(const KeyFile&) = delete;
  KeyFile& operator=(const KeyFile&) = delete;
  ~KeyFile();

  int descriptor() const { return descriptor_; }
  uid_t owner() const { return owner_; }
  // Throws, for an errno or a signer_problem.
  [[noreturn]] void refuse(long problem) const;
  [[noreturn]] void refuse(const std::string& cause) const;

 private:
  std::string title_;
  int descriptor_;
  uid_t owner_ = 0;
};

// The two callbacks with which OpenSSL asks a store or a decoder for a key.
struct Requester {
  OSSL_CALLBACK* take_key;
  void* key_argument;
  OSSL_PASSPHRASE_CALLBACK* give_passphrase;
  void* passphrase_argument;
};

// Throws if the vault is sealed. A sealed process has often dropped the right to open its files, so
// this comes first, and the error names the cause that no remedy for the others would lift.
void require_unsealed();

class VaultKey {
 public:
  // The first key creates the vault.
  VaultKey(const Provider& provider, const KeyFile& file, const Requester& requester);
  VaultKey(const VaultKey&) = delete;
  VaultKey& operator=(const VaultKey&) = delete;
  ~VaultKey();

  const Provider& provider() const { return provider_; }
  signer_key_type type() const { return type_; }
  const char* type_name() const;
  EVP_PKEY* public_key() const { return public_key_.get(); }

  // Returns the signature's length. The request needs no handle.
  std::size_t sign(signer_request request, std::span<const unsigned char> input,
                   std::span<unsigned char> signature) const;

  // Of the last signature by any key, as the CPU told it; 0 before the first.
  static int signing_privilege_level();

 private:
  void make_public_key(const signer_public_key& parts);

  const Provider& provider_;
  int handle_;
  signer_key_type type_;
  Owned<EVP_PKEY, EVP_PKEY_free> public_key_;
};

// What OpenSSL holds for a key, and what a loader's reference points to.
using SharedKey = std::shared_ptr<const VaultKey>;

// Loads a key and hands it over.
int deliver_key(const Provider& provider, const KeyFile& file, const Requester& requester);

}  // namespace privbox::provider
