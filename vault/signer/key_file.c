/* SPDX-License-Identifier: MIT */
/* Finds a private key in PEM or DER, PKCS#8 or traditional, among other things. */
#include <errno.h>
#include <openssl/x509.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#include "key.h"

/* A flag from ASN1_get_object, and more than the DER of the largest key. */
enum { MALFORMED = 0x80, MAX_KEY_DER = 6 * SIGNER_MAX_BYTES };

struct bytes {
  const uint8_t* data;
  size_t size;
};

static const uint8_t* find(struct bytes text, const char* word) {
  return memmem(text.data, text.size, word, strlen(word));
}

static struct bytes from(struct bytes text, const uint8_t* start) {
  return (struct bytes){start, text.size - (size_t)(start - text.data)};
}

static struct bytes until(struct bytes text, const uint8_t* end) {
  return (struct bytes){text.data, (size_t)(end - text.data)};
}

static bool equals(struct bytes text, const char* word) {
  return text.size == strlen(word) && find(text, word) != NULL;
}

static int parse_rsa(struct key* key, struct bytes der) {
  key->type = SIGNER_RSA;
  key->rsa = d2i_RSAPrivateKey(NULL, &der.data, (long)der.size);
  if (key->rsa == NULL) return -SIGNER_BAD_DER;
  return der.size <= MAX_KEY_DER ? 0 : -SIGNER_UNSUPPORTED;
}

/* Spelled-out curves would run much more of libcrypto on the file's numbers. They come in [0]. */
static bool spells_out_curve(struct bytes der) {
  const uint8_t* cursor = der.data;
  const uint8_t* end = der.data + der.size;
  for (bool outermost = true; cursor < end; outermost = false) {
    long size = 0;
    int tag = 0;
    int kind = 0;
    if ((ASN1_get_object(&cursor, &size, &tag, &kind, end - cursor) & MALFORMED) != 0) break;
    if (kind == V_ASN1_CONTEXT_SPECIFIC && tag == 0)
      return cursor == end || *cursor != V_ASN1_OBJECT;
    if (!outermost) cursor += size;
  }
  return false;
}

/* key->ec has the curve already if PKCS#8 named it. */
static int parse_ec(struct key* key, struct bytes der) {
  key->type = SIGNER_EC;
  if (spells_out_curve(der)) return -SIGNER_UNSUPPORTED;
  return d2i_ECPrivateKey(&key->ec, &der.data, (long)der.size) != NULL ? 0 : -SIGNER_BAD_DER;
}

static int parse_curve(struct key* key, const X509_ALGOR* algorithm) {
  int type = V_ASN1_UNDEF;
  const void* name = NULL;
  X509_ALGOR_get0(NULL, &type, &name, algorithm);
  if (type == V_ASN1_OBJECT) key->ec = EC_KEY_new_by_curve_name(OBJ_obj2nid(name));
  return key->ec != NULL ? 0 : -SIGNER_UNSUPPORTED;
}

static int parse_ed25519(struct key* key, struct bytes der) {
  if (der.size != 2 + ED25519_KEY_SIZE || der.data[0] != V_ASN1_OCTET_STRING ||
      der.data[1] != ED25519_KEY_SIZE) {
    return -SIGNER_BAD_DER;
  }
  key->type = SIGNER_ED25519;
  memcpy(key->seed, der.data + 2, ED25519_KEY_SIZE);
  return 0;
}

static int unwrap_pkcs8(struct key* key, const PKCS8_PRIV_KEY_INFO* info) {
  const ASN1_OBJECT* name = NULL;
  const X509_ALGOR* algorithm = NULL;
  const uint8_t* data = NULL;
  int size = 0;
  if (!PKCS8_pkey_get0(&name, &data, &size, &algorithm, info)) return -SIGNER_BAD_DER;
  const struct bytes inner = {data, (size_t)size};
  switch (OBJ_obj2nid(name)) {
    case NID_rsaEncryption: return parse_rsa(key, inner);
    case NID_ED25519: return parse_ed25519(key, inner);
    case NID_X9_62_id_ecPublicKey: {
      const int problem = parse_curve(key, algorithm);
      return problem != 0 ? problem : parse_ec(key, inner);
    }
    default: return -SIGNER_UNSUPPORTED;
  }
}

static bool is_encrypted_pkcs8(struct bytes der) {
  X509_SIG* envelope = d2i_X509_SIG(NULL, &der.data, (long)der.size);
  X509_SIG_free(envelope);
  return envelope != NULL;
}

static int parse_der_object(struct key* key, struct bytes der) {
  const uint8_t* cursor = der.data;
  PKCS8_PRIV_KEY_INFO* info = d2i_PKCS8_PRIV_KEY_INFO(NULL, &cursor, (long)der.size);
  if (info != NULL) {
    const int problem = unwrap_pkcs8(key, info);
    PKCS8_PRIV_KEY_INFO_free(info);
    return problem;
  }
  int problem = parse_rsa(key, der);
  if (problem == -SIGNER_BAD_DER) problem = parse_ec(key, der);
  if (problem != -SIGNER_BAD_DER) return problem;
  return is_encrypted_pkcs8(der) ? -SIGNER_ENCRYPTED : -SIGNER_NO_KEY;
}

/* The size of the SEQUENCE at the start, with its header, or 0. */
static size_t sequence_size(struct bytes der) {
  const uint8_t* contents = der.data;
  long size = 0;
  int tag = 0;
  int kind = 0;
  const int flags = ASN1_get_object(&contents, &size, &tag, &kind, (long)der.size);
  if (flags != V_ASN1_CONSTRUCTED || tag != V_ASN1_SEQUENCE) return 0;
  return (size_t)(contents - der.data) + (size_t)size;
}

static int parse_der(struct key* key, struct bytes der) {
  while (der.size > 0 && der.data[0] == (V_ASN1_SEQUENCE | V_ASN1_CONSTRUCTED)) {
    const size_t size = sequence_size(der);
    if (size == 0) return -SIGNER_BAD_DER;
    const int problem = parse_der_object(key, (struct bytes){der.data, size});
    if (problem != -SIGNER_NO_KEY) return problem;
    der = from(der, der.data + size);
  }
  return -SIGNER_NO_KEY;
}

static int parse_base64(struct key* key, struct bytes text) {
  EVP_ENCODE_CTX* decoder = EVP_ENCODE_CTX_new();
  uint8_t* der = malloc(text.size + 1);
  int problem = -ENOMEM;
  if (decoder != NULL && der != NULL) {
    int size = 0;
    int rest = 0;
    problem = -SIGNER_BAD_PEM;
    EVP_DecodeInit(decoder);
    if (EVP_DecodeUpdate(decoder, der, &size, text.data, (int)text.size) >= 0 &&
        EVP_DecodeFinal(decoder, der + size, &rest) == 1) {
      problem = parse_der_object(key, (struct bytes){der, (size_t)size + (size_t)rest});
    }
    OPENSSL_cleanse(der, text.size);
  }
  free(der);
  EVP_ENCODE_CTX_free(decoder);
  return problem == -SIGNER_NO_KEY ? -SIGNER_BAD_DER : problem;
}

static int parse_pem_block(struct key* key, struct bytes label, struct bytes rest) {
  const uint8_t* end = find(rest, "-----END ");
  if (end == NULL) return -SIGNER_BAD_PEM;
  const struct bytes body = until(rest, end);
  if (equals(label, "ENCRYPTED PRIVATE KEY") || find(body, "4,ENCRYPTED") != NULL) {
    return -SIGNER_ENCRYPTED;
  }
  if (equals(label, "PRIVATE KEY") || equals(label, "RSA PRIVATE KEY") ||
      equals(label, "EC PRIVATE KEY")) {
    return parse_base64(key, body);
  }
  return -SIGNER_UNSUPPORTED;
}

int key_parse(struct key* key, const uint8_t* file, size_t size) {
  static const char kBegin[] = "-----BEGIN ";
  static const char kDashes[] = "-----";
  const struct bytes whole = {file, size};
  struct bytes text = whole;
  for (const uint8_t* begin; (begin = find(text, kBegin)) != NULL;) {
    text = from(text, begin + strlen(kBegin));
    const uint8_t* dashes = find(text, kDashes);
    if (dashes == NULL) return -SIGNER_BAD_PEM;
    const struct bytes label = until(text, dashes);
    text = from(text, dashes + strlen(kDashes));
    if (find(label, "PRIVATE KEY") != NULL) return parse_pem_block(key, label, text);
  }
  return parse_der(key, whole);
}
