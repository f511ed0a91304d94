/* SPDX-License-Identifier: MIT */
/* A private key inside the vault. Functions that return int return 0 or a negated problem. */
#ifndef PRIVBOX_SIGNER_KEY_H
#define PRIVBOX_SIGNER_KEY_H

#include <openssl/ec.h>
#include <openssl/rsa.h>
#include <stddef.h>

#include "bytes.h"
#include "protocol.h"

enum { ED25519_KEY_SIZE = 32, ED25519_SIGNATURE_SIZE = 64 };

struct key {
  enum signer_key_type type;
  RSA* rsa;
  EC_KEY* ec;
  uint8_t seed[ED25519_KEY_SIZE];
  uint8_t point[ED25519_KEY_SIZE];
};

/*
 * Finds the first private key in a file's contents. The key must be zeroed before. An encrypted one
 * is SIGNER_ENCRYPTED if the passphrase is NULL.
 */
int key_parse(struct key* key, struct bytes whole, const struct bytes* passphrase);

/* Checks that the key's parts agree, and gives the public ones. */
int key_publish(struct key* key, struct signer_public_key* out);

/* Returns the length of the signature, which is at most SIGNER_MAX_BYTES. */
int key_sign(const struct key* key, const struct signer_request* request, const uint8_t* input,
             size_t size, uint8_t* signature);

/* After a fork, or each child would repeat the same blinded computation for a side channel. */
int key_renew_blinding(struct key* key);

void key_clear(struct key* key);

#endif
