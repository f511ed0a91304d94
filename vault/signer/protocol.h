/* SPDX-License-Identifier: MIT */
/* The privcalls of the vault that holds TLS keys. Both the signer and the provider include this. */
#ifndef PRIVBOX_SIGNER_PROTOCOL_H
#define PRIVBOX_SIGNER_PROTOCOL_H

#include <stdint.h> /* NOLINT(modernize-deprecated-headers) */

/* Each returns -errno or a negated signer_problem if it fails. */
enum signer_call {
  SIGNER_LOAD,            /* (descriptor, signer_public_key* out): the key's handle */
  SIGNER_FREE,            /* (handle) */
  SIGNER_SIGN,            /* (signer_request*, input, input size, out, out size): the length */
  SIGNER_PRIVILEGE_LEVEL, /* (): the level at which the last signature was made */
  SIGNER_LOAD_WITH_FILE,  /* (as SIGNER_LOAD, a descriptor that has a passphrase on each line) */
  SIGNER_LOAD_WITH_TEXT,  /* (as SIGNER_LOAD, a passphrase, its size) */
  SIGNER_IS_SEALED        /* () */
};

enum signer_problem {
  SIGNER_NO_KEY = 1000,
  SIGNER_ENCRYPTED,
  SIGNER_WRONG_PASSPHRASE,
  SIGNER_BAD_PASSPHRASE_FILE,
  SIGNER_UNSUPPORTED_ENCRYPTION,
  SIGNER_COMMENTED_OUT,
  SIGNER_UTF16,
  SIGNER_PKCS12,
  SIGNER_OPENSSH,
  SIGNER_BAD_PEM,
  SIGNER_BAD_DER,
  SIGNER_INCONSISTENT,
  SIGNER_UNSUPPORTED,
  SIGNER_FILE_TOO_BIG,
  SIGNER_SEALED,
  SIGNER_BAD_REQUEST,
  SIGNER_CANNOT_SIGN
};

enum signer_key_type { SIGNER_RSA, SIGNER_EC, SIGNER_ED25519 };
enum signer_padding { SIGNER_PKCS1, SIGNER_PSS };

enum {
  SIGNER_MAX_BYTES = 2048, /* of a modulus, a point or a signature */
  SIGNER_MAX_FILE = 1 << 20,
  SIGNER_MAX_PASSPHRASE = 1024,     /* as in OpenSSL */
  SIGNER_MAX_ITERATIONS = 10000000, /* of PBKDF2: seconds, for which signals wait */
  SIGNER_MAX_MESSAGE = 16 << 20
};

struct signer_public_key {
  int32_t type;
  int32_t curve; /* a NID */
  uint32_t size;
  uint32_t exponent_size;
  uint8_t bytes[SIGNER_MAX_BYTES]; /* the modulus, big-endian, or the point */
  uint8_t exponent[SIGNER_MAX_BYTES];
};

/* The input is a digest, or for Ed25519 the message. The last four concern RSA alone. */
struct signer_request {
  int32_t handle;
  int32_t seal; /* no key may be loaded from now on */
  int32_t padding;
  int32_t digest; /* a NID */
  int32_t mask_digest;
  int32_t salt_size; /* or RSA_PSS_SALTLEN_* */
};

#endif
