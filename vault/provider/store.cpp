// SPDX-License-Identifier: MIT
// Loads a key file by the URI privbox:PATH.
#include <openssl/params.h>
#include <openssl/store.h>

#include <cstring>

#include "vault_key.hpp"

namespace privbox::provider {
namespace {

struct Store {
  const Provider& provider;
  std::string path;
  bool finished = false;
};

void* open_store(void* context, const char* uri) {
  const auto& provider = *static_cast<const Provider*>(context);
  return provider.guard([&] {
    const char* colon = std::strchr(uri, ':');
    require(colon != nullptr && colon[1] != '\0', "write privbox:PATH, with the key file's path");
    return new Store{provider, colon + 1};
  });
}

const OSSL_PARAM* settable(void* /*provider*/) {
  static const OSSL_PARAM list[] = {OSSL_PARAM_int(OSSL_STORE_PARAM_EXPECT, nullptr),
                                    OSSL_PARAM_END};
  return list;
}

int set_parameters(void* store, const OSSL_PARAM* list) {
  int wanted = 0;
  OSSL_PARAM_get_int(OSSL_PARAM_locate_const(list, OSSL_STORE_PARAM_EXPECT), &wanted);
  if (wanted != 0 && wanted != OSSL_STORE_INFO_PKEY) static_cast<Store*>(store)->finished = true;
  return 1;
}

int load(void* context, OSSL_CALLBACK* callback, void* argument, OSSL_PASSPHRASE_CALLBACK* ask,
         void* ask_argument) {
  auto& store = *static_cast<Store*>(context);
  store.finished = true;
  return store.provider.guard([&] {
    require_unsealed();
    return deliver_key(store.provider, KeyFile(store.path),
                       {callback, argument, ask, ask_argument});
  });
}

int at_end(void* store) { return static_cast<Store*>(store)->finished; }

int close_store(void* store) {
  delete static_cast<Store*>(store);
  return 1;
}

}  // namespace

const OSSL_DISPATCH kStoreFunctions[] = {
    offer<OSSL_FUNC_store_open_fn>(OSSL_FUNC_STORE_OPEN, open_store),
    offer<OSSL_FUNC_store_settable_ctx_params_fn>(OSSL_FUNC_STORE_SETTABLE_CTX_PARAMS, settable),
    offer<OSSL_FUNC_store_set_ctx_params_fn>(OSSL_FUNC_STORE_SET_CTX_PARAMS, set_parameters),
    offer<OSSL_FUNC_store_load_fn>(OSSL_FUNC_STORE_LOAD, load),
    offer<OSSL_FUNC_store_eof_fn>(OSSL_FUNC_STORE_EOF, at_end),
    offer<OSSL_FUNC_store_close_fn>(OSSL_FUNC_STORE_CLOSE, close_store),
    {}};

}  // namespace privbox::provider
