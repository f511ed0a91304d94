// SPDX-License-Identifier: MIT
// Decodes a stub in two steps, PEM to DER and DER to a key: OpenSSL's loader of files, which the
// openssl command uses, takes a key from another provider in no other way.
#include <openssl/core_object.h>
#include <openssl/params.h>

#include <utility>

#include "stub.hpp"

namespace privbox::provider {
namespace {

// The first step calls the second, through OpenSSL. The DER between them says nothing, since a
// stranger could write that too.
struct Handover {
  Stub stub;
  // OpenSSL may drop an error of the second step.
  std::string failure;
};

thread_local Handover* pending = nullptr;

void* open_decoder(void* provider) { return provider; }
void close_decoder(void* /*provider*/) {}

int decodes(void* /*provider*/, int selection) {
  return selection == 0 || (selection & OSSL_KEYMGMT_SELECT_PRIVATE_KEY) != 0;
}

int hand_over(Stub stub, OSSL_CALLBACK* callback, void* argument) {
  int kind = OSSL_OBJECT_PKEY;
  unsigned char null[] = {V_ASN1_NULL, 0};
  const OSSL_PARAM list[] = {
      OSSL_PARAM_construct_int(OSSL_OBJECT_PARAM_TYPE, &kind),
      OSSL_PARAM_construct_octet_string(OSSL_OBJECT_PARAM_DATA, null, sizeof null), OSSL_PARAM_END};
  Handover handover{std::move(stub), {}};
  pending = &handover;
  const int result = callback(list, argument);
  pending = nullptr;
  require(handover.failure.empty(), handover.failure.c_str());
  return result;
}

int read(void* context, OSSL_CORE_BIO* input, int /*selection*/, OSSL_CALLBACK* callback,
         void* argument, OSSL_PASSPHRASE_CALLBACK* /*ask*/, void* /*ask_argument*/) {
  const auto& provider = *static_cast<const Provider*>(context);
  return provider.guard([&] {
    const Owned<BIO, BIO_free_all> bio(BIO_new_from_core_bio(provider.library.get(), input));
    auto stub = bio ? read_stub(bio.get()) : std::nullopt;
    if (!stub) return 1;  // another decoder's business
    return hand_over(std::move(*stub), callback, argument);
  });
}

int load(void* context, OSSL_CORE_BIO* /*input*/, int /*selection*/, OSSL_CALLBACK* callback,
         void* argument, OSSL_PASSPHRASE_CALLBACK* ask, void* ask_argument) {
  Handover* handover = std::exchange(pending, nullptr);
  if (handover == nullptr) return 1;  // another decoder's business
  const auto& provider = *static_cast<const Provider*>(context);
  return provider.guard([&] {
    try {
      return deliver_listed_key(provider, handover->stub, {callback, argument, ask, ask_argument});
    } catch (const std::runtime_error& error) {
      handover->failure = error.what();
      return 0;
    }
  });
}

}  // namespace

const OSSL_DISPATCH kStubReaderFunctions[] = {
    offer<OSSL_FUNC_decoder_newctx_fn>(OSSL_FUNC_DECODER_NEWCTX, open_decoder),
    offer<OSSL_FUNC_decoder_freectx_fn>(OSSL_FUNC_DECODER_FREECTX, close_decoder),
    offer<OSSL_FUNC_decoder_decode_fn>(OSSL_FUNC_DECODER_DECODE, read),
    {}};

const OSSL_DISPATCH kStubLoaderFunctions[] = {
    offer<OSSL_FUNC_decoder_newctx_fn>(OSSL_FUNC_DECODER_NEWCTX, open_decoder),
    offer<OSSL_FUNC_decoder_freectx_fn>(OSSL_FUNC_DECODER_FREECTX, close_decoder),
    offer<OSSL_FUNC_decoder_does_selection_fn>(OSSL_FUNC_DECODER_DOES_SELECTION, decodes),
    offer<OSSL_FUNC_decoder_decode_fn>(OSSL_FUNC_DECODER_DECODE, load),
    {}};

}  // namespace privbox::provider
