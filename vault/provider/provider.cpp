// SPDX-License-Identifier: MIT
// The provider's entry point and its list of algorithms.
#include "provider.hpp"

#include <openssl/err.h>
#include <openssl/params.h>

#include <cstdarg>

namespace privbox::provider {
namespace {

constexpr int kReason = 1;
constexpr const char* kHere = "provider=privbox";
constexpr const char* kFromPem = "provider=privbox,input=pem";
constexpr const char* kFromDer = "provider=privbox,input=der";

// TLS looks at a key's name, so those are the usual ones. The signature's name is private, so that
// no other key is ever sent here.
const OSSL_ALGORITHM kKeys[] = {{"RSA:rsaEncryption", kHere, kKeyFunctions, "RSA in a vault"},
                                {"EC:id-ecPublicKey", kHere, kKeyFunctions, "EC in a vault"},
                                {"ED25519", kHere, kKeyFunctions, "Ed25519 in a vault"},
                                {}};
const OSSL_ALGORITHM kSignatures[] = {{kSignatureName, kHere, kSignatureFunctions, nullptr}, {}};
const OSSL_ALGORITHM kStores[] = {{"privbox", kHere, kStoreFunctions, nullptr}, {}};
const OSSL_ALGORITHM kDecoders[] = {{"DER", kFromPem, kStubReaderFunctions, nullptr},
                                    {"RSA:rsaEncryption", kFromDer, kStubLoaderFunctions, nullptr},
                                    {"EC:id-ecPublicKey", kFromDer, kStubLoaderFunctions, nullptr},
                                    {"ED25519", kFromDer, kStubLoaderFunctions, nullptr},
                                    {}};

// OpenSSL gives "EC" to the first provider that offered it, also to make keys and to choose TLS
// groups. Fetching another provider's makes them all offer theirs now, and asks here again.
bool let_others_go_first(const Provider& provider) {
  static thread_local bool fetching = false;
  if (!provider.parent) return true;
  if (fetching) return false;
  fetching = true;
  ERR_set_mark();
  const Owned<EVP_KEYMGMT, EVP_KEYMGMT_free> other(
      EVP_KEYMGMT_fetch(*provider.parent, "EC", kElsewhere));
  ERR_pop_to_mark();
  fetching = false;
  return other != nullptr;
}

const OSSL_ALGORITHM* query(void* provider, int operation, int* no_cache) {
  *no_cache = 0;
  switch (operation) {
    case OSSL_OP_KEYMGMT:
      if (let_others_go_first(*static_cast<Provider*>(provider))) return kKeys;
      *no_cache = 1;
      return nullptr;
    case OSSL_OP_SIGNATURE: return kSignatures;
    case OSSL_OP_STORE: return kStores;
    case OSSL_OP_DECODER: return kDecoders;
    default: return nullptr;
  }
}

const OSSL_ITEM* reasons(void* /*provider*/) {
  static char text[] = "vault error";
  static const OSSL_ITEM items[] = {{kReason, text}, {}};
  return items;
}

const OSSL_PARAM* gettable(void* /*provider*/) {
  static const OSSL_PARAM list[] = {OSSL_PARAM_utf8_ptr(OSSL_PROV_PARAM_NAME, nullptr, 0),
                                    OSSL_PARAM_utf8_ptr(OSSL_PROV_PARAM_VERSION, nullptr, 0),
                                    OSSL_PARAM_int(OSSL_PROV_PARAM_STATUS, nullptr),
                                    OSSL_PARAM_END};
  return list;
}

int get_parameters(void* provider, OSSL_PARAM* list) {
  const Settings& settings = static_cast<Provider*>(provider)->settings;
  OSSL_PARAM* name = OSSL_PARAM_locate(list, OSSL_PROV_PARAM_NAME);
  OSSL_PARAM* version = OSSL_PARAM_locate(list, OSSL_PROV_PARAM_VERSION);
  OSSL_PARAM* status = OSSL_PARAM_locate(list, OSSL_PROV_PARAM_STATUS);
  const char* title = settings.unprotected ? "Privbox vault (UNPROTECTED)" : "Privbox vault";
  return (name == nullptr || OSSL_PARAM_set_utf8_ptr(name, title)) &&
         (version == nullptr || OSSL_PARAM_set_utf8_ptr(version, PRIVBOX_VERSION)) &&
         (status == nullptr || OSSL_PARAM_set_int(status, settings.complaint.empty()));
}

void tear_down(void* provider) { delete static_cast<Provider*>(provider); }

const OSSL_DISPATCH kFunctions[] = {
    offer<OSSL_FUNC_provider_query_operation_fn>(OSSL_FUNC_PROVIDER_QUERY_OPERATION, query),
    offer<OSSL_FUNC_provider_get_reason_strings_fn>(OSSL_FUNC_PROVIDER_GET_REASON_STRINGS, reasons),
    offer<OSSL_FUNC_provider_gettable_params_fn>(OSSL_FUNC_PROVIDER_GETTABLE_PARAMS, gettable),
    offer<OSSL_FUNC_provider_get_params_fn>(OSSL_FUNC_PROVIDER_GET_PARAMS, get_parameters),
    offer<OSSL_FUNC_provider_teardown_fn>(OSSL_FUNC_PROVIDER_TEARDOWN, tear_down),
    {}};

}  // namespace

void Provider::report(const char* format, ...) const noexcept {
  va_list arguments;
  va_start(arguments, format);
  new_error(core);
  set_error(core, kReason, format, arguments);
  va_end(arguments);
}

}  // namespace privbox::provider

[[gnu::visibility("default")]] int OSSL_provider_init(const OSSL_CORE_HANDLE* handle,
                                                      const OSSL_DISPATCH* in,
                                                      const OSSL_DISPATCH** out, void** provctx) {
  using namespace privbox::provider;
  std::unique_ptr<Provider> provider(new (std::nothrow) Provider);
  if (!provider) return 0;
  provider->core = handle;
  OSSL_FUNC_core_get_params_fn* get_settings = nullptr;
  OSSL_FUNC_core_get_libctx_fn* get_parent = nullptr;
  bool same_libcrypto = false;
  for (const OSSL_DISPATCH* service = in; service->function_id != 0; ++service) {
    switch (service->function_id) {
      case OSSL_FUNC_CORE_NEW_ERROR: provider->new_error = OSSL_FUNC_core_new_error(service); break;
      case OSSL_FUNC_CORE_VSET_ERROR:
        provider->set_error = OSSL_FUNC_core_vset_error(service);
        break;
      case OSSL_FUNC_CORE_GET_PARAMS: get_settings = OSSL_FUNC_core_get_params(service); break;
      case OSSL_FUNC_CORE_GET_LIBCTX: get_parent = OSSL_FUNC_core_get_libctx(service); break;
      case OSSL_FUNC_CRYPTO_SECURE_ALLOCATED:
        same_libcrypto = OSSL_FUNC_CRYPTO_secure_allocated(service) == CRYPTO_secure_allocated;
        break;
      default: break;
    }
  }
  provider->library.reset(OSSL_LIB_CTX_new_child(handle, in));
  if (!provider->library || get_settings == nullptr || get_parent == nullptr) return 0;
  if (same_libcrypto) provider->parent = reinterpret_cast<OSSL_LIB_CTX*>(get_parent(handle));
  const bool configured = provider->guard([&] {
    provider->settings = read_settings(handle, get_settings, provider->library.get());
    return true;
  });
  if (!configured) return 0;
  *out = kFunctions;
  *provctx = provider.release();
  return 1;
}
