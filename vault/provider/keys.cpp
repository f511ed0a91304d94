// SPDX-License-Identifier: MIT
// OpenSSL's key management. Keys only come from files, and answer with their public half.
#include <openssl/params.h>

#include "vault_key.hpp"

namespace privbox::provider {
namespace {

constexpr const char* kSigningLevel = "privbox-signing-level";

const SharedKey& key_at(const void* key) { return *static_cast<const SharedKey*>(key); }

// To compare keys, OpenSSL first tries to import the other here, and leaves an error without this.
void* create_empty(void* /*provider*/) { return new (std::nothrow) SharedKey; }

void* copy(const void* key, int /*selection*/) { return new (std::nothrow) SharedKey(key_at(key)); }

void* load(const void* reference, size_t size) {
  return size == sizeof(SharedKey) ? copy(reference, OSSL_KEYMGMT_SELECT_ALL) : nullptr;
}

void release(void* key) { delete static_cast<SharedKey*>(key); }

int has(const void* key, int /*selection*/) { return key != nullptr && key_at(key) != nullptr; }

int match(const void* left, const void* right, int selection) {
  const auto equal =
      (selection & OSSL_KEYMGMT_SELECT_KEYPAIR) != 0 ? EVP_PKEY_eq : EVP_PKEY_parameters_eq;
  return equal(key_at(left)->public_key(), key_at(right)->public_key()) == 1;
}

int export_key(void* key, int selection, OSSL_CALLBACK* callback, void* argument) {
  if ((selection & OSSL_KEYMGMT_SELECT_PRIVATE_KEY) != 0) {
    key_at(key)->provider().report("the private key stays in the vault, which only signs with it");
    return 0;
  }
  return EVP_PKEY_export(key_at(key)->public_key(), selection, callback, argument);
}

const OSSL_PARAM* exportable(int /*selection*/) {
  static const OSSL_PARAM list[] = {OSSL_PARAM_BN(OSSL_PKEY_PARAM_RSA_N, nullptr, 0),
                                    OSSL_PARAM_BN(OSSL_PKEY_PARAM_RSA_E, nullptr, 0),
                                    OSSL_PARAM_utf8_string(OSSL_PKEY_PARAM_GROUP_NAME, nullptr, 0),
                                    OSSL_PARAM_octet_string(OSSL_PKEY_PARAM_PUB_KEY, nullptr, 0),
                                    OSSL_PARAM_END};
  return list;
}

int get_parameters(void* key, OSSL_PARAM* list) {
  OSSL_PARAM* level = OSSL_PARAM_locate(list, kSigningLevel);
  return (level == nullptr || OSSL_PARAM_set_int(level, VaultKey::signing_privilege_level())) &&
         EVP_PKEY_get_params(key_at(key)->public_key(), list);
}

const OSSL_PARAM* gettable(void* /*provider*/) {
  static const OSSL_PARAM list[] = {OSSL_PARAM_int(OSSL_PKEY_PARAM_BITS, nullptr),
                                    OSSL_PARAM_int(OSSL_PKEY_PARAM_SECURITY_BITS, nullptr),
                                    OSSL_PARAM_int(OSSL_PKEY_PARAM_MAX_SIZE, nullptr),
                                    OSSL_PARAM_int(kSigningLevel, nullptr), OSSL_PARAM_END};
  return list;
}

const char* operation_name(int operation) {
  return operation == OSSL_OP_SIGNATURE ? kSignatureName : nullptr;
}

}  // namespace

const OSSL_DISPATCH kKeyFunctions[] = {
    offer<OSSL_FUNC_keymgmt_new_fn>(OSSL_FUNC_KEYMGMT_NEW, create_empty),
    offer<OSSL_FUNC_keymgmt_load_fn>(OSSL_FUNC_KEYMGMT_LOAD, load),
    offer<OSSL_FUNC_keymgmt_dup_fn>(OSSL_FUNC_KEYMGMT_DUP, copy),
    offer<OSSL_FUNC_keymgmt_free_fn>(OSSL_FUNC_KEYMGMT_FREE, release),
    offer<OSSL_FUNC_keymgmt_has_fn>(OSSL_FUNC_KEYMGMT_HAS, has),
    offer<OSSL_FUNC_keymgmt_match_fn>(OSSL_FUNC_KEYMGMT_MATCH, match),
    offer<OSSL_FUNC_keymgmt_export_fn>(OSSL_FUNC_KEYMGMT_EXPORT, export_key),
    offer<OSSL_FUNC_keymgmt_export_types_fn>(OSSL_FUNC_KEYMGMT_EXPORT_TYPES, exportable),
    offer<OSSL_FUNC_keymgmt_get_params_fn>(OSSL_FUNC_KEYMGMT_GET_PARAMS, get_parameters),
    offer<OSSL_FUNC_keymgmt_gettable_params_fn>(OSSL_FUNC_KEYMGMT_GETTABLE_PARAMS, gettable),
    offer<OSSL_FUNC_keymgmt_query_operation_name_fn>(OSSL_FUNC_KEYMGMT_QUERY_OPERATION_NAME,
                                                     operation_name),
    {}};

}  // namespace privbox::provider
