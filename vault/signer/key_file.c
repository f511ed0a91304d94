/* SPDX-License-Identifier: MIT */
/* Finds a private key in PEM or DER, PKCS#8 or traditional, among other things. */
#include <errno.h>
#include <openssl/x509.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#include "encryption.h"
#include "key.h"

/* A flag from ASN1_get_object, and more than the DER of the largest key. */
enum { MALFORMED = 0x80, MAX_KEY_DER = 6 * SIGNER_MAX_BYTES };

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

static int parse_clear(struct key* key, struct bytes der) {
  const uint8_t* cursor = der.data;
  PKCS8_PRIV_KEY_INFO* info = d2i_PKCS8_PRIV_KEY_INFO(NULL, &cursor, (long)der.size);
  if (info != NULL) {
    const int problem = unwrap_pkcs8(key, info);
    PKCS8_PRIV_KEY_INFO_free(info);
    return problem;
  }
  int problem = parse_rsa(key, der);
  if (problem == -SIGNER_BAD_DER) problem = parse_ec(key, der);
  return problem != -SIGNER_BAD_DER ? problem : -SIGNER_NO_KEY;
}

static int parse_encrypted(struct key* key, const struct encryption* encryption,
                           struct bytes ciphertext, const struct bytes* passphrase) {
  if (passphrase == NULL) return -SIGNER_ENCRYPTED;
  uint8_t* room = malloc(ciphertext.size + 1);
  if (room == NULL) return -ENOMEM;
  struct bytes der;
  int problem = decrypt(encryption, *passphrase, ciphertext, room, &der);
  if (problem == 0) problem = parse_clear(key, der);
  OPENSSL_clear_free(room, ciphertext.size);
  return problem != -SIGNER_NO_KEY ? problem : -SIGNER_BAD_DER;
}

static int parse_der_object(struct key* key, struct bytes der, const struct bytes* passphrase) {
  struct encryption encryption;
  struct bytes ciphertext;
  const int problem = encryption_of_pkcs8(der, &encryption, &ciphertext);
  if (problem == -SIGNER_NO_KEY) return parse_clear(key, der);
  return problem != 0 ? problem : parse_encrypted(key, &encryption, ciphertext, passphrase);
}

/* A SEQUENCE that begins with the version 3 and another SEQUENCE. */
static bool is_pkcs12(struct bytes der) {
  enum { LONG_FORM = 0x80 };
  if (der.size < 2 || der.data[0] != (V_ASN1_SEQUENCE | V_ASN1_CONSTRUCTED)) return false;
  const size_t header = 2 + (der.data[1] > LONG_FORM ? der.data[1] - LONG_FORM : 0);
  return header < der.size && starts_with(from(der, der.data + header), "\x02\x01\x03\x30");
}

static int parse_der(struct key* key, struct bytes der, const struct bytes* passphrase) {
  if (is_pkcs12(der)) return -SIGNER_PKCS12;
  while (der.size > 0 && der.data[0] == (V_ASN1_SEQUENCE | V_ASN1_CONSTRUCTED)) {
    const struct bytes before = der;
    struct bytes contents;
    if (!take_value(&der, V_ASN1_SEQUENCE, &contents)) return -SIGNER_BAD_DER;
    const int problem = parse_der_object(key, until(before, der.data), passphrase);
    if (problem != -SIGNER_NO_KEY) return problem;
  }
  return -SIGNER_NO_KEY;
}

static int parse_pem_body(struct key* key, struct bytes text, const struct bytes* passphrase) {
  struct encryption encryption;
  const bool is_encrypted = find(text, "4,ENCRYPTED") != NULL;
  const int header_problem = is_encrypted ? encryption_of_pem(&text, &encryption) : 0;
  if (header_problem != 0) return header_problem;
  EVP_ENCODE_CTX* decoder = EVP_ENCODE_CTX_new();
  uint8_t* der = malloc(text.size + 1);
  int problem = -ENOMEM;
  if (decoder != NULL && der != NULL) {
    int size = 0;
    int rest = 0;
    for (struct bytes left = text; left.size > 0;) {
      const struct bytes line = take_line(&left);
      memcpy(der + size, line.data, line.size);
      size += (int)line.size;
    }
    problem = -SIGNER_BAD_PEM;
    EVP_DecodeInit(decoder);
    if (EVP_DecodeUpdate(decoder, der, &size, der, size) >= 0 &&
        EVP_DecodeFinal(decoder, der + size, &rest) == 1) {
      const struct bytes decoded = {der, (size_t)size + (size_t)rest};
      problem = is_encrypted ? parse_encrypted(key, &encryption, decoded, passphrase)
                             : parse_der_object(key, decoded, passphrase);
    }
    OPENSSL_cleanse(der, text.size);
  }
  free(der);
  EVP_ENCODE_CTX_free(decoder);
  return problem == -SIGNER_NO_KEY ? -SIGNER_BAD_DER : problem;
}

static int parse_pem_block(struct key* key, struct bytes label, struct bytes rest,
                           const struct bytes* passphrase) {
  const uint8_t* end = find(rest, "-----END ");
  if (end == NULL) return -SIGNER_BAD_PEM;
  if (equals(label, "PRIVATE KEY") || equals(label, "RSA PRIVATE KEY") ||
      equals(label, "EC PRIVATE KEY") || equals(label, "ENCRYPTED PRIVATE KEY")) {
    return parse_pem_body(key, until(rest, end), passphrase);
  }
  return equals(label, "OPENSSH PRIVATE KEY") ? -SIGNER_OPENSSH : -SIGNER_UNSUPPORTED;
}

/* From the worst to the best. OpenSSL reads only the best, so that one wins wherever it stands. */
enum standing { ABSENT, COMMENTED_OUT, FOREIGN, UNTIDY, TIDY };

/* By the text before a key's BEGIN and after its label's dashes. */
static enum standing standing_of(struct bytes before, struct bytes label, struct bytes after) {
  static const char kByteOrderMark[] = "\xef\xbb\xbf";
  if (ends_with(before, kByteOrderMark)) before.size -= strlen(kByteOrderMark);
  const bool tidy = (before.size == 0 || ends_with(before, "\n")) && take_line(&after).size == 0;
  while (ends_with(before, " ") || ends_with(before, "\t")) --before.size;
  if (before.size != 0 && !ends_with(before, "\n") && !ends_with(before, "\r") &&
      !ends_with(before, "-----")) {
    return COMMENTED_OUT;
  }
  if (equals(label, "OPENSSH PRIVATE KEY")) return FOREIGN;
  return tidy ? TIDY : UNTIDY;
}

struct block {
  enum standing standing;
  struct bytes label;
  struct bytes rest;
};

static struct block find_key_block(struct bytes file) {
  static const char kBegin[] = "-----BEGIN ";
  static const char kTail[] = "PRIVATE KEY-----";
  enum { MAX_LABEL = 64, DASHES = 5 };
  struct block best = {.standing = ABSENT};
  struct bytes text = file;
  for (const uint8_t* begin; best.standing != TIDY && (begin = find(text, kBegin)) != NULL;) {
    text = from(text, begin + strlen(kBegin));
    struct bytes near = {text.data, text.size < MAX_LABEL ? text.size : MAX_LABEL};
    const uint8_t* tail = find(take_line(&near), kTail);
    if (tail == NULL) continue;
    const struct bytes rest = from(text, tail + strlen(kTail));
    const struct bytes label = until(text, rest.data - DASHES);
    const enum standing standing = standing_of(until(file, begin), label, rest);
    if (standing > best.standing) best = (struct block){standing, label, rest};
  }
  return best;
}

int key_parse(struct key* key, struct bytes whole, const struct bytes* passphrase) {
  const struct block block = find_key_block(whole);
  if (block.standing == COMMENTED_OUT) return -SIGNER_COMMENTED_OUT;
  if (block.standing != ABSENT) return parse_pem_block(key, block.label, block.rest, passphrase);
  if (starts_with(whole, "\xff\xfe") || starts_with(whole, "\xfe\xff")) return -SIGNER_UTF16;
  return parse_der(key, whole, passphrase);
}
