/* SPDX-License-Identifier: MIT */
/*
 * PKCS#8's PBES2 and OpenSSL's traditional PEM encryption, over libcrypto's ciphers and HMAC. Its
 * own code for the two goes through EVP, and so through every provider.
 */
#include "encryption.h"

#include <errno.h>
#include <openssl/aes.h>
#include <openssl/des.h>
#include <openssl/hmac.h>
#include <openssl/md5.h>
#include <openssl/modes.h>
#include <openssl/objects.h>

#include "digests.h"
#include "protocol.h"

struct cipher {
  int nid;
  const char* name;
  size_t key_size;
  size_t block_size;
};

static const struct cipher ciphers[] = {
    {NID_aes_128_cbc, SN_aes_128_cbc, 16, AES_BLOCK_SIZE},
    {NID_aes_192_cbc, SN_aes_192_cbc, 24, AES_BLOCK_SIZE},
    {NID_aes_256_cbc, SN_aes_256_cbc, 32, AES_BLOCK_SIZE},
    {NID_des_ede3_cbc, SN_des_ede3_cbc, 24, sizeof(DES_cblock)}};

static const struct cipher* find_cipher(int nid, struct bytes name) {
  for (const struct cipher* cipher = ciphers; cipher != (&ciphers)[1]; ++cipher) {
    if (cipher->nid == nid || equals(name, cipher->name)) return cipher;
  }
  return NULL;
}

/* Takes an AlgorithmIdentifier. */
static bool take_algorithm(struct bytes* der, int* nid, struct bytes* parameters) {
  if (!take_value(der, V_ASN1_SEQUENCE, parameters)) return false;
  const uint8_t* rest = parameters->data;
  ASN1_OBJECT* name = d2i_ASN1_OBJECT(NULL, &rest, (long)parameters->size);
  if (name == NULL) return false;
  *nid = OBJ_obj2nid(name);
  *parameters = from(*parameters, rest);
  ASN1_OBJECT_free(name);
  return true;
}

static const EVP_MD* digest_of_hmac(int nid) {
  switch (nid) {
    case NID_hmacWithSHA1: return find_digest(NID_sha1);
    case NID_hmacWithSHA224: return find_digest(NID_sha224);
    case NID_hmacWithSHA256: return find_digest(NID_sha256);
    case NID_hmacWithSHA384: return find_digest(NID_sha384);
    case NID_hmacWithSHA512: return find_digest(NID_sha512);
    default: return NULL;
  }
}

static int read_pbkdf2(struct bytes parameters, struct encryption* encryption) {
  struct bytes fields;
  struct bytes count;
  struct bytes unused;
  int hmac = NID_hmacWithSHA1;
  if (!take_value(&parameters, V_ASN1_SEQUENCE, &fields) ||
      !take_value(&fields, V_ASN1_OCTET_STRING, &encryption->salt) ||
      !take_value(&fields, V_ASN1_INTEGER, &count)) {
    return -SIGNER_BAD_DER;
  }
  take_value(&fields, V_ASN1_INTEGER, &unused); /* the key's size, which the cipher fixes */
  if (fields.size > 0 && !take_algorithm(&fields, &hmac, &unused)) return -SIGNER_BAD_DER;
  for (size_t at = 0; at < count.size; ++at) {
    encryption->iterations = encryption->iterations << 8 | count.data[at];
    if (encryption->iterations > SIGNER_MAX_ITERATIONS) return -SIGNER_UNSUPPORTED_ENCRYPTION;
  }
  if (encryption->iterations == 0) return -SIGNER_BAD_DER;
  encryption->digest = digest_of_hmac(hmac);
  return encryption->digest != NULL ? 0 : -SIGNER_UNSUPPORTED_ENCRYPTION;
}

static int read_pbes2(struct bytes parameters, struct encryption* encryption) {
  struct bytes fields;
  struct bytes of_derivation;
  struct bytes of_cipher;
  struct bytes iv;
  int derivation = NID_undef;
  int cipher = NID_undef;
  if (!take_value(&parameters, V_ASN1_SEQUENCE, &fields) ||
      !take_algorithm(&fields, &derivation, &of_derivation) ||
      !take_algorithm(&fields, &cipher, &of_cipher)) {
    return -SIGNER_BAD_DER;
  }
  encryption->cipher = find_cipher(cipher, until(fields, fields.data));
  if (derivation != NID_id_pbkdf2 || encryption->cipher == NULL) {
    return -SIGNER_UNSUPPORTED_ENCRYPTION;
  }
  if (!take_value(&of_cipher, V_ASN1_OCTET_STRING, &iv) ||
      iv.size != encryption->cipher->block_size) {
    return -SIGNER_BAD_DER;
  }
  memcpy(encryption->iv, iv.data, iv.size);
  return read_pbkdf2(of_derivation, encryption);
}

int encryption_of_pkcs8(struct bytes der, struct encryption* encryption, struct bytes* ciphertext) {
  struct bytes fields;
  struct bytes parameters;
  int scheme = NID_undef;
  *encryption = (struct encryption){0};
  if (!take_value(&der, V_ASN1_SEQUENCE, &fields) ||
      !take_algorithm(&fields, &scheme, &parameters) ||
      !take_value(&fields, V_ASN1_OCTET_STRING, ciphertext)) {
    return -SIGNER_NO_KEY;
  }
  return scheme == NID_pbes2 ? read_pbes2(parameters, encryption) : -SIGNER_UNSUPPORTED_ENCRYPTION;
}

/* "DEK-Info: AES-128-CBC,0123...", with the IV in hex. */
int encryption_of_pem(struct bytes* body, struct encryption* encryption) {
  static const char kHeader[] = "DEK-Info: ";
  *encryption = (struct encryption){0};
  const uint8_t* header = find(*body, kHeader);
  if (header == NULL) return -SIGNER_BAD_PEM;
  *body = from(*body, header + strlen(kHeader));
  const struct bytes line = take_line(body);
  const uint8_t* comma = find(line, ",");
  if (comma == NULL) return -SIGNER_BAD_PEM;
  encryption->cipher = find_cipher(NID_undef, until(line, comma));
  if (encryption->cipher == NULL) return -SIGNER_UNSUPPORTED_ENCRYPTION;
  const struct bytes digits = from(line, comma + 1);
  if (digits.size != 2 * encryption->cipher->block_size) return -SIGNER_BAD_PEM;
  for (size_t at = 0; at < digits.size; ++at) {
    const int digit = OPENSSL_hexchar2int(digits.data[at]);
    if (digit < 0) return -SIGNER_BAD_PEM;
    encryption->iv[at / 2] = (uint8_t)(encryption->iv[at / 2] << 4 | digit);
  }
  return 0;
}

/* Each derivation fills whole digests, so it may write past the key. */
enum { KEY_ROOM = 32 + EVP_MAX_MD_SIZE };

static bool derive_by_pbkdf2(const struct encryption* encryption, struct bytes passphrase,
                             uint8_t key[KEY_ROOM]) {
  const size_t size = (size_t)EVP_MD_get_size(encryption->digest);
  uint8_t link[EVP_MAX_MD_SIZE];
  HMAC_CTX* hmac = HMAC_CTX_new();
  bool done = hmac != NULL &&
              HMAC_Init_ex(hmac, passphrase.data, (int)passphrase.size, encryption->digest, NULL);
  for (size_t start = 0; done && start < encryption->cipher->key_size; start += size) {
    const uint8_t block_number[4] = {0, 0, 0, (uint8_t)(1 + start / size)};
    done = HMAC_Update(hmac, encryption->salt.data, encryption->salt.size) &&
           HMAC_Update(hmac, block_number, sizeof block_number);
    for (uint32_t left = encryption->iterations; done && left > 0; --left) {
      done = HMAC_Final(hmac, link, NULL) && HMAC_Init_ex(hmac, NULL, 0, NULL, NULL) &&
             (left == 1 || HMAC_Update(hmac, link, size));
      for (size_t at = 0; done && at < size; ++at) key[start + at] ^= link[at];
    }
  }
  HMAC_CTX_free(hmac);
  OPENSSL_cleanse(link, sizeof link);
  return done;
}

/* A chain of MD5, salted with the start of the IV. */
static void derive_traditionally(const struct encryption* encryption, struct bytes passphrase,
                                 uint8_t key[KEY_ROOM]) {
  MD5_CTX state;
  for (size_t start = 0; start < encryption->cipher->key_size; start += MD5_DIGEST_LENGTH) {
    MD5_Init(&state);
    if (start > 0) MD5_Update(&state, key + start - MD5_DIGEST_LENGTH, MD5_DIGEST_LENGTH);
    MD5_Update(&state, passphrase.data, passphrase.size);
    MD5_Update(&state, encryption->iv, PKCS5_SALT_LEN);
    MD5_Final(key + start, &state);
  }
  OPENSSL_cleanse(&state, sizeof state);
}

static void decipher(const struct encryption* encryption, const uint8_t* key, struct bytes in,
                     uint8_t* out) {
  uint8_t iv[sizeof encryption->iv];
  memcpy(iv, encryption->iv, sizeof iv);
  if (encryption->cipher->nid == NID_des_ede3_cbc) {
    DES_key_schedule schedules[3];
    for (int at = 0; at < 3; ++at)
      DES_set_key_unchecked((const_DES_cblock*)key + at, &schedules[at]);
    DES_ede3_cbc_encrypt(in.data, out, (long)in.size, &schedules[0], &schedules[1], &schedules[2],
                         (DES_cblock*)iv, DES_DECRYPT);
    OPENSSL_cleanse(schedules, sizeof schedules);
    return;
  }
  AES_KEY schedule;
  AES_set_decrypt_key(key, 8 * (int)encryption->cipher->key_size, &schedule);
  /* AES_cbc_encrypt has a pushf, which a vault may not run. */
  CRYPTO_cbc128_decrypt(in.data, out, in.size, &schedule, iv, (block128_f)AES_decrypt);
  OPENSSL_cleanse(&schedule, sizeof schedule);
}

/* Nothing authenticates the text. A wrong key shows as other than one SEQUENCE and its padding. */
static int unpad(struct bytes text, size_t block_size, struct bytes* der) {
  struct bytes padding = text;
  struct bytes contents;
  bool whole = take_value(&padding, V_ASN1_SEQUENCE, &contents) && padding.size > 0 &&
               padding.size <= block_size;
  for (size_t at = 0; whole && at < padding.size; ++at) whole = padding.data[at] == padding.size;
  *der = until(text, padding.data);
  return whole ? 0 : -SIGNER_WRONG_PASSPHRASE;
}

int decrypt(const struct encryption* encryption, struct bytes passphrase, struct bytes ciphertext,
            uint8_t* room, struct bytes* der) {
  const size_t block_size = encryption->cipher->block_size;
  if (ciphertext.size == 0 || ciphertext.size % block_size != 0) return -SIGNER_BAD_DER;
  uint8_t key[KEY_ROOM] = {0};
  bool derived = true;
  if (encryption->digest != NULL) {
    derived = derive_by_pbkdf2(encryption, passphrase, key);
  } else {
    derive_traditionally(encryption, passphrase, key);
  }
  if (derived) decipher(encryption, key, ciphertext, room);
  OPENSSL_cleanse(key, sizeof key);
  return derived ? unpad((struct bytes){room, ciphertext.size}, block_size, der) : -ENOMEM;
}
