/* SPDX-License-Identifier: MIT */
/* Signs with libcrypto's low-level functions, which need none of its providers. */
#include "key.h"

#include <errno.h>
#include <openssl/md5.h>
#include <openssl/objects.h>
#include <openssl/sha.h>
#include <stdbool.h>
#include <string.h>

#include "digests.h"

/* libcrypto has these in its archive and in no header. */
int ossl_ed25519_public_from_private(OSSL_LIB_CTX* library, uint8_t* point, const uint8_t* seed,
                                     const char* properties);
#if OPENSSL_VERSION_PREREQ(3, 2)
int ossl_ed25519_sign(uint8_t* signature, const uint8_t* message, size_t size, const uint8_t* point,
                      const uint8_t* seed, uint8_t has_domain, uint8_t is_hashed,
                      uint8_t has_context, const uint8_t* context, size_t context_size,
                      OSSL_LIB_CTX* library, const char* properties);
#define PLAIN_ED25519 0, 0, 0, NULL, 0, NULL, NULL
#else
int ossl_ed25519_sign(uint8_t* signature, const uint8_t* message, size_t size, const uint8_t* point,
                      const uint8_t* seed, OSSL_LIB_CTX* library, const char* properties);
#define PLAIN_ED25519 NULL, NULL
#endif

static bool rsa_is_consistent(RSA* rsa) {
  static const uint8_t kProbe[SHA_DIGEST_LENGTH] = {1};
  uint8_t signature[SIGNER_MAX_BYTES];
  uint8_t recovered[SIGNER_MAX_BYTES];
  const int size = RSA_private_encrypt(sizeof kProbe, kProbe, signature, rsa, RSA_PKCS1_PADDING);
  return size > 0 &&
         RSA_public_decrypt(size, signature, recovered, rsa, RSA_PKCS1_PADDING) == sizeof kProbe &&
         memcmp(recovered, kProbe, sizeof kProbe) == 0;
}

static int publish_rsa(RSA* rsa, struct signer_public_key* out) {
  if (RSA_size(rsa) > SIGNER_MAX_BYTES) return -SIGNER_UNSUPPORTED;
  /* Longer ones could keep the check busy for hours. */
  const BIGNUM* parts[] = {RSA_get0_e(rsa),   RSA_get0_d(rsa),    RSA_get0_p(rsa),
                           RSA_get0_q(rsa),   RSA_get0_dmp1(rsa), RSA_get0_dmq1(rsa),
                           RSA_get0_iqmp(rsa)};
  for (const BIGNUM** part = parts; part != (&parts)[1]; ++part) {
    if (BN_num_bits(*part) > RSA_bits(rsa)) return -SIGNER_INCONSISTENT;
  }
  if (!rsa_is_consistent(rsa)) return -SIGNER_INCONSISTENT;
  out->size = (uint32_t)BN_bn2bin(RSA_get0_n(rsa), out->bytes);
  out->exponent_size = (uint32_t)BN_bn2bin(RSA_get0_e(rsa), out->exponent);
  return 0;
}

static int publish_ec(const EC_KEY* ec, struct signer_public_key* out) {
  const EC_GROUP* group = EC_KEY_get0_group(ec);
  out->curve = EC_GROUP_get_curve_name(group);
  if (out->curve == NID_undef || out->curve == NID_sm2) return -SIGNER_UNSUPPORTED;
  if (!EC_KEY_check_key(ec)) return -SIGNER_INCONSISTENT;
  out->size = EC_POINT_point2oct(group, EC_KEY_get0_public_key(ec), POINT_CONVERSION_UNCOMPRESSED,
                                 out->bytes, sizeof out->bytes, NULL);
  return out->size != 0 ? 0 : -SIGNER_INCONSISTENT;
}

int key_publish(struct key* key, struct signer_public_key* out) {
  *out = (struct signer_public_key){.type = key->type};
  if (key->type == SIGNER_RSA) return publish_rsa(key->rsa, out);
  if (key->type == SIGNER_EC) return publish_ec(key->ec, out);
  if (!ossl_ed25519_public_from_private(NULL, key->point, key->seed, NULL)) {
    return -SIGNER_CANNOT_SIGN;
  }
  out->size = ED25519_KEY_SIZE;
  memcpy(out->bytes, key->point, ED25519_KEY_SIZE);
  return 0;
}

/* RSA_sign takes any length, which would let ring 3 choose more of the block. */
static size_t digest_size(int nid) {
  switch (nid) {
    case NID_sha1: return SHA_DIGEST_LENGTH;
    case NID_md5_sha1: return MD5_DIGEST_LENGTH + SHA_DIGEST_LENGTH;
    case NID_sha224:
    case NID_sha3_224: return SHA224_DIGEST_LENGTH;
    case NID_sha256:
    case NID_sha3_256: return SHA256_DIGEST_LENGTH;
    case NID_sha384:
    case NID_sha3_384: return SHA384_DIGEST_LENGTH;
    case NID_sha512:
    case NID_sha3_512: return SHA512_DIGEST_LENGTH;
    default: return SIZE_MAX;
  }
}

/* The padding is made here: a raw private operation would let ring 3 decrypt as well. */
static int sign_rsa(RSA* rsa, const struct signer_request* request, const uint8_t* digest,
                    size_t size, uint8_t* signature) {
  if (size != digest_size(request->digest)) return -SIGNER_BAD_REQUEST;
  if (request->padding == SIGNER_PKCS1) {
    unsigned length = 0;
    const bool done = RSA_sign(request->digest, digest, (unsigned)size, signature, &length, rsa);
    return done ? (int)length : -SIGNER_CANNOT_SIGN;
  }
  const EVP_MD* hash = find_digest(request->digest);
  const EVP_MD* mask = find_digest(request->mask_digest);
  if (request->padding != SIGNER_PSS || hash == NULL || mask == NULL ||
      request->salt_size > SIGNER_MAX_BYTES) {
    return -SIGNER_BAD_REQUEST;
  }
  uint8_t padded[SIGNER_MAX_BYTES];
  if (!RSA_padding_add_PKCS1_PSS_mgf1(rsa, padded, digest, hash, mask, request->salt_size)) {
    return -SIGNER_CANNOT_SIGN;
  }
  const int length = RSA_private_encrypt(RSA_size(rsa), padded, signature, rsa, RSA_NO_PADDING);
  return length > 0 ? length : -SIGNER_CANNOT_SIGN;
}

int key_sign(const struct key* key, const struct signer_request* request, const uint8_t* input,
             size_t size, uint8_t* signature) {
  if (key->type == SIGNER_ED25519) {
    const bool done =
        ossl_ed25519_sign(signature, input, size, key->point, key->seed, PLAIN_ED25519);
    return done ? ED25519_SIGNATURE_SIZE : -SIGNER_CANNOT_SIGN;
  }
  if (size > SHA512_DIGEST_LENGTH) return -SIGNER_BAD_REQUEST;
  if (key->type == SIGNER_RSA) return sign_rsa(key->rsa, request, input, size, signature);
  unsigned length = 0;
  const bool done = ECDSA_sign(0, input, (int)size, signature, &length, key->ec);
  return done ? (int)length : -SIGNER_CANNOT_SIGN;
}

int key_renew_blinding(struct key* key) {
  if (key->type != SIGNER_RSA) return 0;
  RSA* fresh = RSAPrivateKey_dup(key->rsa);
  if (fresh == NULL) return -ENOMEM;
  RSA_free(key->rsa);
  key->rsa = fresh;
  return 0;
}

void key_clear(struct key* key) {
  RSA_free(key->rsa);
  EC_KEY_free(key->ec);
  OPENSSL_cleanse(key, sizeof *key);
}
