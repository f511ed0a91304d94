// SPDX-License-Identifier: MIT
// OpenSSL's signature operation. The message is hashed here, and the vault does the rest.
#include <openssl/params.h>
#include <openssl/rsa.h>

#include <array>
#include <charconv>
#include <initializer_list>
#include <optional>
#include <string_view>

#include "vault_key.hpp"
#include "verification.hpp"

namespace privbox::provider {
namespace {

using Hash = Owned<EVP_MD_CTX, EVP_MD_CTX_free>;
using Digest = std::shared_ptr<EVP_MD>;

struct Scheme {
  SharedKey key;
  Digest digest;
  Digest mask_digest;
  int padding = RSA_PKCS1_PADDING;
  int salt_size = RSA_PSS_SALTLEN_AUTO;
};

struct Signing {
  const Provider& provider;
  Scheme scheme;
  Hash hash;
  // While it is set, it has the scheme and the hash.
  std::optional<Verification> verification;
};

Signing& signing_at(void* context) { return *static_cast<Signing*>(context); }

void* create(void* provider, const char* /*properties*/) {
  return new (std::nothrow) Signing{*static_cast<const Provider*>(provider), {}, {}, {}};
}

void release(void* context) { delete static_cast<Signing*>(context); }

void* copy(void* context) {
  const Signing& from = signing_at(context);
  Hash hash(from.hash ? EVP_MD_CTX_new() : nullptr);
  if (from.hash && (!hash || !EVP_MD_CTX_copy_ex(hash.get(), from.hash.get()))) return nullptr;
  return from.provider.guard([&] {
    return new Signing{from.provider, from.scheme, std::move(hash), from.verification};
  });
}

Digest fetch_digest(const Provider& provider, const char* name) {
  Digest digest(EVP_MD_fetch(provider.library.get(), name, kElsewhere), EVP_MD_free);
  require(digest != nullptr, "no provider has this digest");
  return digest;
}

const char* text_of(const OSSL_PARAM* parameter) {
  const char* text = nullptr;
  require(OSSL_PARAM_get_utf8_string_ptr(parameter, &text) != 0, "a setting has the wrong type");
  return text;
}

// OpenSSL gives these as a number, as its digits, or as a word.
int number_of(const OSSL_PARAM* parameter,
              std::initializer_list<std::pair<std::string_view, int>> words, int otherwise) {
  int number = otherwise;
  if (parameter->data_type != OSSL_PARAM_UTF8_STRING) {
    OSSL_PARAM_get_int(parameter, &number);
    return number;
  }
  const std::string_view text = text_of(parameter);
  for (const auto& [word, value] : words) {
    if (word == text) return value;
  }
  return std::from_chars(text.begin(), text.end(), number).ptr == text.end() ? number : otherwise;
}

void apply(Signing& signing, const OSSL_PARAM* list) {
  Scheme& scheme = signing.scheme;
  if (const auto* name = OSSL_PARAM_locate_const(list, OSSL_SIGNATURE_PARAM_DIGEST)) {
    Digest digest = fetch_digest(signing.provider, text_of(name));
    require(!signing.hash || EVP_MD_get_type(digest.get()) == EVP_MD_get_type(scheme.digest.get()),
            "the digest cannot change once hashing has begun");
    scheme.digest = std::move(digest);
  }
  if (const auto* name = OSSL_PARAM_locate_const(list, OSSL_SIGNATURE_PARAM_MGF1_DIGEST)) {
    scheme.mask_digest = fetch_digest(signing.provider, text_of(name));
  }
  if (const auto* mode = OSSL_PARAM_locate_const(list, OSSL_SIGNATURE_PARAM_PAD_MODE)) {
    const int padding =
        number_of(mode, {{"pkcs1", RSA_PKCS1_PADDING}, {"pss", RSA_PKCS1_PSS_PADDING}}, 0);
    require(padding == RSA_PKCS1_PADDING || padding == RSA_PKCS1_PSS_PADDING,
            "the vault pads with PKCS#1 v1.5 or PSS only");
    scheme.padding = padding;
  }
  if (const auto* salt = OSSL_PARAM_locate_const(list, OSSL_SIGNATURE_PARAM_PSS_SALTLEN)) {
    const int size = number_of(salt,
                               {{"digest", RSA_PSS_SALTLEN_DIGEST},
                                {"auto", RSA_PSS_SALTLEN_AUTO},
                                {"max", RSA_PSS_SALTLEN_MAX}},
                               RSA_PSS_SALTLEN_MAX - 1);
    require(size >= RSA_PSS_SALTLEN_MAX, "the salt's length is a number, digest, auto or max");
    scheme.salt_size = size;
  }
}

int set_parameters(void* context, const OSSL_PARAM* list) {
  if (const auto& verification = signing_at(context).verification) {
    return EVP_PKEY_CTX_set_params(verification->operation(), list);
  }
  return signing_at(context).provider.guard([&] {
    apply(signing_at(context), list);
    return 1;
  });
}

const OSSL_PARAM* parameters(void* /*context*/, void* /*provider*/) {
  static const OSSL_PARAM list[] = {
      OSSL_PARAM_octet_string(OSSL_SIGNATURE_PARAM_ALGORITHM_ID, nullptr, 0),
      OSSL_PARAM_utf8_string(OSSL_SIGNATURE_PARAM_DIGEST, nullptr, 0),
      OSSL_PARAM_utf8_string(OSSL_SIGNATURE_PARAM_MGF1_DIGEST, nullptr, 0),
      OSSL_PARAM_utf8_string(OSSL_SIGNATURE_PARAM_PAD_MODE, nullptr, 0),
      OSSL_PARAM_utf8_string(OSSL_SIGNATURE_PARAM_PSS_SALTLEN, nullptr, 0),
      OSSL_PARAM_END};
  return list;
}

// All but the algorithm's identifier.
const OSSL_PARAM* settable(void* context, void* provider) {
  return parameters(context, provider) + 1;
}

const char* name_of(const Digest& digest) {
  return digest ? EVP_MD_get0_name(digest.get()) : nullptr;
}

// A verification with the same settings knows the answers, the identifier for certificates too.
int get_parameters(void* context, OSSL_PARAM* list) {
  const auto& [provider, scheme, hash, verification] = signing_at(context);
  if (verification) return EVP_PKEY_CTX_get_params(verification->operation(), list);
  const Hash twin(EVP_MD_CTX_new());
  EVP_PKEY_CTX* check = nullptr;
  if (!twin || !scheme.key ||
      EVP_DigestVerifyInit_ex(twin.get(), &check, name_of(scheme.digest), provider.library.get(),
                              kElsewhere, scheme.key->public_key(), nullptr) <= 0) {
    return 0;
  }
  if (scheme.padding == RSA_PKCS1_PSS_PADDING &&
      (EVP_PKEY_CTX_set_rsa_padding(check, scheme.padding) <= 0 ||
       EVP_PKEY_CTX_set_rsa_pss_saltlen(check, scheme.salt_size) <= 0 ||
       (scheme.mask_digest &&
        EVP_PKEY_CTX_set_rsa_mgf1_md_name(check, name_of(scheme.mask_digest), kElsewhere) <= 0))) {
    return 0;
  }
  return EVP_PKEY_CTX_get_params(check, list);
}

// Without a key, OpenSSL starts over with the last one.
void begin(Signing& signing, const void* key) {
  if (key != nullptr) signing.scheme = {*static_cast<const SharedKey*>(key), {}, {}};
  require(signing.scheme.key != nullptr, "there is no key to sign with");
  signing.hash.reset();
  signing.verification.reset();
}

int begin_with_digest(void* context, void* key, const OSSL_PARAM* list) {
  Signing& signing = signing_at(context);
  return signing.provider.guard([&] {
    begin(signing, key);
    require(signing.scheme.key->type() != SIGNER_ED25519, "Ed25519 signs a message, not a digest");
    apply(signing, list);
    return 1;
  });
}

int begin_with_message(void* context, const char* digest, void* key, const OSSL_PARAM* list) {
  Signing& signing = signing_at(context);
  return signing.provider.guard([&] {
    begin(signing, key);
    Scheme& scheme = signing.scheme;
    const bool named = digest != nullptr && digest[0] != '\0';
    if (scheme.key->type() == SIGNER_ED25519) {
      require(!named, "Ed25519 takes no digest");
      return 1;
    }
    if (named || !scheme.digest)
      scheme.digest = fetch_digest(signing.provider, named ? digest : "SHA256");
    apply(signing, list);
    signing.hash.reset(EVP_MD_CTX_new());
    return signing.hash ? EVP_DigestInit_ex2(signing.hash.get(), scheme.digest.get(), nullptr) : 0;
  });
}

signer_request request_for(const Scheme& scheme, size_t input_size) {
  signer_request request{};
  if (scheme.digest) {
    require(input_size == static_cast<size_t>(EVP_MD_get_size(scheme.digest.get())),
            "the input is not as long as the digest");
  }
  if (scheme.key->type() != SIGNER_RSA) return request;
  require(scheme.digest != nullptr, "the vault signs digests with RSA, so one must be named");
  request.padding = scheme.padding == RSA_PKCS1_PSS_PADDING ? SIGNER_PSS : SIGNER_PKCS1;
  request.digest = EVP_MD_get_type(scheme.digest.get());
  request.mask_digest =
      scheme.mask_digest ? EVP_MD_get_type(scheme.mask_digest.get()) : request.digest;
  request.salt_size = scheme.salt_size;
  return request;
}

// Without a place for the signature, OpenSSL asks for its size.
int sign(void* context, unsigned char* out, size_t* length, size_t room, const unsigned char* input,
         size_t size) {
  const Scheme& scheme = signing_at(context).scheme;
  return signing_at(context).provider.guard([&] {
    const size_t most = EVP_PKEY_get_size(scheme.key->public_key());
    require(out == nullptr || room >= most, "the signature's buffer is too small");
    *length = out == nullptr
                  ? most
                  : scheme.key->sign(request_for(scheme, size), {input, size}, {out, room});
    return 1;
  });
}

int update(void* context, const unsigned char* data, size_t size) {
  const Signing& signing = signing_at(context);
  if (signing.hash) return EVP_DigestUpdate(signing.hash.get(), data, size);
  signing.provider.report("Ed25519 takes its message in one piece");
  return 0;
}

int finish(void* context, unsigned char* out, size_t* length, size_t room) {
  EVP_MD_CTX* hash = signing_at(context).hash.get();
  std::array<unsigned char, EVP_MAX_MD_SIZE> digest{};
  unsigned size = 0;
  if (hash == nullptr || (out != nullptr && !EVP_DigestFinal_ex(hash, digest.data(), &size)))
    return 0;
  return sign(context, out, length, room, digest.data(), size);
}

int sign_message(void* context, unsigned char* out, size_t* length, size_t room,
                 const unsigned char* message, size_t size) {
  if (!signing_at(context).hash || out == nullptr)
    return sign(context, out, length, room, message, size);
  return update(context, message, size) && finish(context, out, length, room);
}

template <Verification::Begin* kBegin>
int begin_verifying_digest(void* context, void* key, const OSSL_PARAM* list) {
  Signing& signing = signing_at(context);
  return signing.provider.guard([&] {
    begin(signing, key);
    return signing.verification.emplace().begin_with_digest(*signing.scheme.key, kBegin, list);
  });
}

int begin_verifying_message(void* context, const char* digest, void* key, const OSSL_PARAM* list) {
  Signing& signing = signing_at(context);
  return signing.provider.guard([&] {
    if (key != nullptr || !signing.verification) {
      begin(signing, key);
      signing.verification.emplace();
    }
    return signing.verification->begin_with_message(*signing.scheme.key, digest, list);
  });
}

// Calls one of OpenSSL's functions on a part of the verification.
template <auto kFunction, auto kPart, class... Arguments>
int pass_on(void* context, Arguments... arguments) {
  const auto& verification = signing_at(context).verification;
  return verification ? kFunction((*verification.*kPart)(), arguments...) : 0;
}

int recover(void* context, unsigned char* out, size_t* length, size_t room,
            const unsigned char* signature, size_t size) {
  *length = room;
  return pass_on<EVP_PKEY_verify_recover, &Verification::operation>(context, out, length, signature,
                                                                    size);
}

}  // namespace

const OSSL_DISPATCH kSignatureFunctions[] = {
    offer<OSSL_FUNC_signature_newctx_fn>(OSSL_FUNC_SIGNATURE_NEWCTX, create),
    offer<OSSL_FUNC_signature_freectx_fn>(OSSL_FUNC_SIGNATURE_FREECTX, release),
    offer<OSSL_FUNC_signature_dupctx_fn>(OSSL_FUNC_SIGNATURE_DUPCTX, copy),
    offer<OSSL_FUNC_signature_sign_init_fn>(OSSL_FUNC_SIGNATURE_SIGN_INIT, begin_with_digest),
    offer<OSSL_FUNC_signature_sign_fn>(OSSL_FUNC_SIGNATURE_SIGN, sign),
    offer<OSSL_FUNC_signature_digest_sign_init_fn>(OSSL_FUNC_SIGNATURE_DIGEST_SIGN_INIT,
                                                   begin_with_message),
    offer<OSSL_FUNC_signature_digest_sign_update_fn>(OSSL_FUNC_SIGNATURE_DIGEST_SIGN_UPDATE,
                                                     update),
    offer<OSSL_FUNC_signature_digest_sign_final_fn>(OSSL_FUNC_SIGNATURE_DIGEST_SIGN_FINAL, finish),
    offer<OSSL_FUNC_signature_digest_sign_fn>(OSSL_FUNC_SIGNATURE_DIGEST_SIGN, sign_message),
    offer<OSSL_FUNC_signature_verify_init_fn>(OSSL_FUNC_SIGNATURE_VERIFY_INIT,
                                              begin_verifying_digest<EVP_PKEY_verify_init_ex>),
    offer<OSSL_FUNC_signature_verify_fn>(OSSL_FUNC_SIGNATURE_VERIFY,
                                         pass_on<EVP_PKEY_verify, &Verification::operation>),
    offer<OSSL_FUNC_signature_verify_recover_init_fn>(
        OSSL_FUNC_SIGNATURE_VERIFY_RECOVER_INIT,
        begin_verifying_digest<EVP_PKEY_verify_recover_init_ex>),
    offer<OSSL_FUNC_signature_verify_recover_fn>(OSSL_FUNC_SIGNATURE_VERIFY_RECOVER, recover),
    offer<OSSL_FUNC_signature_digest_verify_init_fn>(OSSL_FUNC_SIGNATURE_DIGEST_VERIFY_INIT,
                                                     begin_verifying_message),
    offer<OSSL_FUNC_signature_digest_verify_update_fn>(
        OSSL_FUNC_SIGNATURE_DIGEST_VERIFY_UPDATE,
        pass_on<EVP_DigestVerifyUpdate, &Verification::hash>),
    offer<OSSL_FUNC_signature_digest_verify_final_fn>(
        OSSL_FUNC_SIGNATURE_DIGEST_VERIFY_FINAL,
        pass_on<EVP_DigestVerifyFinal, &Verification::hash>),
    offer<OSSL_FUNC_signature_digest_verify_fn>(OSSL_FUNC_SIGNATURE_DIGEST_VERIFY,
                                                pass_on<EVP_DigestVerify, &Verification::hash>),
    offer<OSSL_FUNC_signature_set_ctx_params_fn>(OSSL_FUNC_SIGNATURE_SET_CTX_PARAMS,
                                                 set_parameters),
    offer<OSSL_FUNC_signature_settable_ctx_params_fn>(OSSL_FUNC_SIGNATURE_SETTABLE_CTX_PARAMS,
                                                      settable),
    offer<OSSL_FUNC_signature_get_ctx_params_fn>(OSSL_FUNC_SIGNATURE_GET_CTX_PARAMS,
                                                 get_parameters),
    offer<OSSL_FUNC_signature_gettable_ctx_params_fn>(OSSL_FUNC_SIGNATURE_GETTABLE_CTX_PARAMS,
                                                      parameters),
    {}};

}  // namespace privbox::provider
