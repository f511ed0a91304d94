/* SPDX-License-Identifier: MIT */
/* How a key file is encrypted. Functions that return int return 0 or a negated problem. */
#ifndef PRIVBOX_SIGNER_ENCRYPTION_H
#define PRIVBOX_SIGNER_ENCRYPTION_H

#include <openssl/evp.h>

#include "bytes.h"

struct encryption {
  const struct cipher* cipher;
  uint8_t iv[EVP_MAX_IV_LENGTH];
  /* Of PBKDF2. A traditional PEM has no digest. */
  const EVP_MD* digest;
  struct bytes salt;
  uint32_t iterations;
};

/* From an EncryptedPrivateKeyInfo. Anything else is SIGNER_NO_KEY. */
int encryption_of_pkcs8(struct bytes der, struct encryption* encryption, struct bytes* ciphertext);

/* Takes the headers from the body of a traditional PEM block. */
int encryption_of_pem(struct bytes* body, struct encryption* encryption);

/* `room` is as large as the ciphertext. On success `der` is a whole SEQUENCE in it. */
int decrypt(const struct encryption* encryption, struct bytes passphrase, struct bytes ciphertext,
            uint8_t* room, struct bytes* der);

#endif
