// SPDX-License-Identifier: MIT
#include "vault_key.hpp"

#include <fcntl.h>
#include <openssl/core_object.h>
#include <openssl/objects.h>
#include <openssl/param_build.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <mutex>
#include <optional>
#include <privbox/vault.hpp>
#include <system_error>

PRIVBOX_VAULT_IMPORT(privbox_signer);

namespace privbox::provider {
namespace {

std::string describe(long problem) {
  switch (problem) {
    case SIGNER_NO_KEY: return "the file holds no private key, in PEM or DER";
    case SIGNER_ENCRYPTED:
      return "the key is encrypted, and the program gave no passphrase. Name a file that holds it "
             "in passphrase_file, in the provider's section of openssl.cnf";
    case SIGNER_WRONG_PASSPHRASE: return "the passphrase is wrong, or the encrypted key is damaged";
    case SIGNER_BAD_PASSPHRASE_FILE:
      return "a passphrase file is a regular file or a pipe, of up to 1 MiB";
    case SIGNER_UNSUPPORTED_ENCRYPTION:
      return "the key's encryption is unsupported. Use AES or triple DES in CBC mode, and PBKDF2 "
             "with "
             "up to 10,000,000 iterations. Convert it with `openssl pkcs8 -topk8 -v2 aes-256-cbc`";
    case SIGNER_COMMENTED_OUT:
      return "the key is commented out or quoted. Its BEGIN must start a line";
    case SIGNER_UTF16: return "the file is UTF-16. Convert it with `iconv -f UTF-16 -t UTF-8`";
    case SIGNER_PKCS12:
      return "the file is PKCS#12. Take the key out with `openssl pkcs12 -nocerts -noenc`";
    case SIGNER_OPENSSH:
      return "the key is in OpenSSH's own form. Convert a copy with `ssh-keygen -p -m PKCS8`";
    case SIGNER_BAD_PEM: return "the key is damaged: its PEM is cut short or is not base64";
    case SIGNER_BAD_DER: return "the key is damaged: its DER is cut short or malformed";
    case SIGNER_INCONSISTENT: return "the key is damaged: its private and public parts disagree";
    case SIGNER_UNSUPPORTED:
      return "the key's type is unsupported. Use RSA up to 16,384 bits, ECDSA on a named curve or "
             "Ed25519, as PKCS#8 or in OpenSSL's traditional form";
    case SIGNER_FILE_TOO_BIG: return "the file is larger than 1 MiB";
    case SIGNER_SEALED:
      return "the vault is sealed: this process has signed, and seal_at_first_signature is on. "
             "Load keys before the first signature, or turn that off in openssl.cnf";
    case SIGNER_BAD_REQUEST:
      return "RSA takes SHA-1, SHA-2 or, without PSS, SHA-3; Ed25519 takes up to 16 MiB";
    case SIGNER_CANNOT_SIGN: return "the digest or the salt does not suit the key";
    case ENOTRECOVERABLE: return privbox_vault_error();
    default: return std::generic_category().message(static_cast<int>(problem));
  }
}

void create_vault(bool unprotected) {
  static std::mutex lock;
  static std::optional<bool> created_unprotected;
  const std::lock_guard held(lock);
  if (!created_unprotected) {
    (unprotected ? vault::create_unprotected_for_development : vault::create)(privbox_signer);
    created_unprotected = unprotected;
  }
  require(unprotected || !*created_unprotected, "this process has an unprotected vault already");
}

// The passphrases go from their file to the vault.
long load_with_file(const KeyFile& key, signer_public_key& parts, const std::string& path) {
  const KeyFile passphrases(path, "the passphrase_file " + path);
  const long result =
      privcall(SIGNER_LOAD_WITH_FILE, key.descriptor(), &parts, passphrases.descriptor());
  if (result == -SIGNER_BAD_PASSPHRASE_FILE) passphrases.refuse(-result);
  if (result == -SIGNER_WRONG_PASSPHRASE) {
    key.refuse("no passphrase in " + path + " is right, or the encrypted key is damaged");
  }
  return result;
}

// OpenSSL's callback has the passphrase in ring 3, whatever is done here.
long load_with_callback(const KeyFile& key, signer_public_key& parts, const Requester& requester) {
  std::array<char, SIGNER_MAX_PASSPHRASE> text{};
  std::size_t size = 0;
  char subject[] = "the vault's key";
  const OSSL_PARAM about[] = {
      OSSL_PARAM_construct_utf8_string(OSSL_PASSPHRASE_PARAM_INFO, subject, 0), OSSL_PARAM_END};
  const bool given = requester.give_passphrase != nullptr &&
                     requester.give_passphrase(text.data(), text.size(), &size, about,
                                               requester.passphrase_argument) != 0;
  const long result =
      given ? privcall(SIGNER_LOAD_WITH_TEXT, key.descriptor(), &parts, text.data(), size)
            : -SIGNER_ENCRYPTED;
  OPENSSL_cleanse(text.data(), text.size());
  return result;
}

// Returns the key's handle, or a negated problem.
long load(const Settings& settings, const KeyFile& key, signer_public_key& parts,
          const Requester& requester) {
  const long result = privcall(SIGNER_LOAD, key.descriptor(), &parts);
  if (result != -SIGNER_ENCRYPTED) return result;
  if (lseek(key.descriptor(), 0, SEEK_SET) != 0) {
    key.refuse("an encrypted key is read twice, so it must be in a regular file");
  }
  return settings.passphrase_file.empty() ? load_with_callback(key, parts, requester)
                                          : load_with_file(key, parts, settings.passphrase_file);
}

}  // namespace

void require_unsealed() {
  if (privcall(SIGNER_IS_SEALED) == 1) {
    throw std::runtime_error("cannot load a key: " + describe(SIGNER_SEALED));
  }
}

KeyFile::KeyFile(const std::string& path, std::string title)
    : title_(std::move(title)), descriptor_(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NOCTTY)) {
  if (descriptor_ < 0) refuse(errno);
  struct stat status {};
  const int error = fstat(descriptor_, &status) != 0 ? errno : S_ISDIR(status.st_mode) ? EISDIR : 0;
  if (error != 0) {
    close(descriptor_);
    refuse(error);
  }
  owner_ = status.st_uid;
}

KeyFile::~KeyFile() { close(descriptor_); }

void KeyFile::refuse(long problem) const { refuse(describe(problem)); }

void KeyFile::refuse(const std::string& cause) const {
  throw std::runtime_error("cannot load " + title_ + ": " + cause);
}

VaultKey::VaultKey(const Provider& provider, const KeyFile& file, const Requester& requester)
    : provider_(provider) {
  const Settings& settings = provider.settings;
  require(settings.complaint.empty(), settings.complaint.c_str());
  create_vault(settings.unprotected);
  signer_public_key parts{};
  handle_ = static_cast<int>(load(settings, file, parts, requester));
  if (handle_ < 0) file.refuse(-handle_);
  type_ = static_cast<signer_key_type>(parts.type);
  make_public_key(parts);
  if (!public_key_) {
    privcall(SIGNER_FREE, handle_);
    throw std::runtime_error("no other provider takes the public key. Activate the default one");
  }
}

VaultKey::~VaultKey() { privcall(SIGNER_FREE, handle_); }

const char* VaultKey::type_name() const {
  return type_ == SIGNER_RSA ? "RSA" : type_ == SIGNER_EC ? "EC" : "ED25519";
}

void VaultKey::make_public_key(const signer_public_key& parts) {
  const Owned<OSSL_PARAM_BLD, OSSL_PARAM_BLD_free> builder(OSSL_PARAM_BLD_new());
  const Owned<BIGNUM, BN_free> modulus(BN_bin2bn(parts.bytes, parts.size, nullptr));
  const Owned<BIGNUM, BN_free> exponent(BN_bin2bn(parts.exponent, parts.exponent_size, nullptr));
  if (!builder || !modulus || !exponent) return;
  if (type_ == SIGNER_RSA) {
    OSSL_PARAM_BLD_push_BN(builder.get(), OSSL_PKEY_PARAM_RSA_N, modulus.get());
    OSSL_PARAM_BLD_push_BN(builder.get(), OSSL_PKEY_PARAM_RSA_E, exponent.get());
  } else {
    OSSL_PARAM_BLD_push_octet_string(builder.get(), OSSL_PKEY_PARAM_PUB_KEY, parts.bytes,
                                     parts.size);
  }
  if (type_ == SIGNER_EC) {
    OSSL_PARAM_BLD_push_utf8_string(builder.get(), OSSL_PKEY_PARAM_GROUP_NAME,
                                    OBJ_nid2sn(parts.curve), 0);
  }
  const Owned<OSSL_PARAM, OSSL_PARAM_free> list(OSSL_PARAM_BLD_to_param(builder.get()));
  const Owned<EVP_PKEY_CTX, EVP_PKEY_CTX_free> maker(
      EVP_PKEY_CTX_new_from_name(provider_.library.get(), type_name(), kElsewhere));
  EVP_PKEY* key = nullptr;
  if (list && maker && EVP_PKEY_fromdata_init(maker.get()) > 0) {
    EVP_PKEY_fromdata(maker.get(), &key, EVP_PKEY_PUBLIC_KEY, list.get());
  }
  public_key_.reset(key);
}

std::size_t VaultKey::sign(signer_request request, std::span<const unsigned char> input,
                           std::span<unsigned char> signature) const {
  request.handle = handle_;
  request.seal = provider_.settings.seals;
  const long length = privcall(SIGNER_SIGN, &request, input.data(), input.size(), signature.data(),
                               signature.size());
  if (length < 0) throw std::runtime_error("cannot sign: " + describe(-length));
  return length;
}

int VaultKey::signing_privilege_level() {
  return static_cast<int>(privcall(SIGNER_PRIVILEGE_LEVEL));
}

int deliver_key(const Provider& provider, const KeyFile& file, const Requester& requester) {
  SharedKey key = std::make_shared<VaultKey>(provider, file, requester);
  int kind = OSSL_OBJECT_PKEY;
  const OSSL_PARAM list[] = {
      OSSL_PARAM_construct_int(OSSL_OBJECT_PARAM_TYPE, &kind),
      OSSL_PARAM_construct_utf8_string(OSSL_OBJECT_PARAM_DATA_TYPE,
                                       const_cast<char*>(key->type_name()), 0),
      OSSL_PARAM_construct_octet_string(OSSL_OBJECT_PARAM_REFERENCE, &key, sizeof key),
      OSSL_PARAM_END};
  return requester.take_key(list, requester.key_argument);
}

}  // namespace privbox::provider
