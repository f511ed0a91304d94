/* SPDX-License-Identifier: MIT */
/*
 * PSS, HMAC, ECDSA's nonce and Ed25519 hash through EVP, which would link every algorithm that
 * libcrypto has. These stand in for it, over libcrypto's own SHA functions.
 */
#include "digests.h"

#include <openssl/sha.h>
#include <stdlib.h>
#include <string.h>

struct evp_md_st {
  int nid;
  int size;
};

struct evp_md_ctx_st {
  int nid;
  union {
    SHA_CTX sha1;
    SHA256_CTX sha256;
    SHA512_CTX sha512;
  };
};

static EVP_MD digests[] = {{NID_sha512, SHA512_DIGEST_LENGTH},
                           {NID_sha384, SHA384_DIGEST_LENGTH},
                           {NID_sha256, SHA256_DIGEST_LENGTH},
                           {NID_sha224, SHA224_DIGEST_LENGTH},
                           {NID_sha1, SHA_DIGEST_LENGTH}};

const EVP_MD* find_digest(int nid) {
  for (size_t index = 0; index < sizeof digests / sizeof *digests; ++index) {
    if (digests[index].nid == nid) return &digests[index];
  }
  return NULL;
}

EVP_MD* EVP_MD_fetch(OSSL_LIB_CTX* library, const char* name, const char* properties) {
  return strcmp(name, "SHA512") == 0 ? &digests[0] : NULL;
}

void EVP_MD_free(EVP_MD* digest) {}

int EVP_MD_get_size(const EVP_MD* digest) { return digest->size; }

int EVP_MD_get_block_size(const EVP_MD* digest) {
  return digest->size > SHA256_DIGEST_LENGTH ? SHA512_CBLOCK : SHA_CBLOCK;
}

unsigned long EVP_MD_get_flags(const EVP_MD* digest) { return 0; }

EVP_MD_CTX* EVP_MD_CTX_new(void) { return calloc(1, sizeof(EVP_MD_CTX)); }

void EVP_MD_CTX_free(EVP_MD_CTX* state) { OPENSSL_clear_free(state, sizeof *state); }

int EVP_MD_CTX_reset(EVP_MD_CTX* state) {
  if (state != NULL) OPENSSL_cleanse(state, sizeof *state);
  return 1;
}

int EVP_MD_CTX_copy_ex(EVP_MD_CTX* to, const EVP_MD_CTX* from) {
  *to = *from;
  return 1;
}

int EVP_DigestInit_ex(EVP_MD_CTX* state, const EVP_MD* digest, ENGINE* engine) {
  state->nid = digest->nid;
  switch (state->nid) {
    case NID_sha1: return SHA1_Init(&state->sha1);
    case NID_sha224: return SHA224_Init(&state->sha256);
    case NID_sha256: return SHA256_Init(&state->sha256);
    case NID_sha384: return SHA384_Init(&state->sha512);
    default: return SHA512_Init(&state->sha512);
  }
}

int EVP_DigestUpdate(EVP_MD_CTX* state, const void* data, size_t size) {
  switch (state->nid) {
    case NID_sha1: return SHA1_Update(&state->sha1, data, size);
    case NID_sha224:
    case NID_sha256: return SHA256_Update(&state->sha256, data, size);
    default: return SHA512_Update(&state->sha512, data, size);
  }
}

int EVP_DigestFinal_ex(EVP_MD_CTX* state, unsigned char* out, unsigned* size) {
  if (size != NULL) *size = (unsigned)find_digest(state->nid)->size;
  switch (state->nid) {
    case NID_sha1: return SHA1_Final(out, &state->sha1);
    case NID_sha224:
    case NID_sha256: return SHA256_Final(out, &state->sha256);
    default: return SHA512_Final(out, &state->sha512);
  }
}

int EVP_Digest(const void* data, size_t size, unsigned char* out, unsigned* out_size,
               const EVP_MD* digest, ENGINE* engine) {
  EVP_MD_CTX state;
  const int done = EVP_DigestInit_ex(&state, digest, engine) &&
                   EVP_DigestUpdate(&state, data, size) &&
                   EVP_DigestFinal_ex(&state, out, out_size);
  OPENSSL_cleanse(&state, sizeof state);
  return done;
}
