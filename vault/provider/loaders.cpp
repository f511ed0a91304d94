// SPDX-License-Identifier: MIT
// The two ways to name a key file: the URI privbox:PATH, and a PEM stub that holds the path.
#include <openssl/err.h>
#include <openssl/params.h>
#include <openssl/pem.h>
#include <openssl/store.h>

#include <cstring>
#include <optional>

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

int load(void* context, OSSL_CALLBACK* callback, void* argument, OSSL_PASSPHRASE_CALLBACK* /*ask*/,
         void* /*ask_argument*/) {
  auto& store = *static_cast<Store*>(context);
  store.finished = true;
  return store.provider.guard(
      [&] { return deliver_key(store.provider, store.path, callback, argument); });
}

int at_end(void* store) { return static_cast<Store*>(store)->finished; }

int close_store(void* store) {
  delete static_cast<Store*>(store);
  return 1;
}

void* open_decoder(void* provider) { return provider; }
void close_decoder(void* /*provider*/) {}

int decodes(void* /*provider*/, int selection) {
  return selection == 0 || (selection & OSSL_KEYMGMT_SELECT_PRIVATE_KEY) != 0;
}

// Every PEM block that might be a private key comes by here, so what is read is wiped.
std::optional<std::string> read_stub(const Provider& provider, OSSL_CORE_BIO* input) {
  const Owned<BIO, BIO_free_all> bio(BIO_new_from_core_bio(provider.library.get(), input));
  char* label = nullptr;
  char* headers = nullptr;
  unsigned char* data = nullptr;
  long size = 0;
  ERR_set_mark();
  const bool read =
      bio && PEM_read_bio_ex(bio.get(), &label, &headers, &data, &size, PEM_FLAG_SECURE);
  ERR_pop_to_mark();
  std::optional<std::string> path;
  if (read && std::strcmp(label, "PRIVBOX KEY PATH") == 0) path.emplace(data, data + size);
  OPENSSL_secure_free(label);
  OPENSSL_secure_free(headers);
  OPENSSL_secure_clear_free(data, size);
  return path;
}

int decode(void* context, OSSL_CORE_BIO* input, int /*selection*/, OSSL_CALLBACK* callback,
           void* argument, OSSL_PASSPHRASE_CALLBACK* /*ask*/, void* /*ask_argument*/) {
  const auto& provider = *static_cast<const Provider*>(context);
  return provider.guard([&] {
    const auto path = read_stub(provider, input);
    if (!path) return 1;  // another decoder's business
    require(path->find('\0') == std::string::npos, "the key stub is damaged: it holds no path");
    return deliver_key(provider, *path, callback, argument);
  });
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

const OSSL_DISPATCH kStubDecoderFunctions[] = {
    offer<OSSL_FUNC_decoder_newctx_fn>(OSSL_FUNC_DECODER_NEWCTX, open_decoder),
    offer<OSSL_FUNC_decoder_freectx_fn>(OSSL_FUNC_DECODER_FREECTX, close_decoder),
    offer<OSSL_FUNC_decoder_does_selection_fn>(OSSL_FUNC_DECODER_DOES_SELECTION, decodes),
    offer<OSSL_FUNC_decoder_decode_fn>(OSSL_FUNC_DECODER_DECODE, decode),
    {}};

}  // namespace privbox::provider
