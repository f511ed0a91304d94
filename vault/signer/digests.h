/* SPDX-License-Identifier: MIT */
#ifndef PRIVBOX_SIGNER_DIGESTS_H
#define PRIVBOX_SIGNER_DIGESTS_H

#include <openssl/evp.h>

/* SHA-1 or one of SHA-2, by its NID; else NULL. */
const EVP_MD* find_digest(int nid);

#endif
