// SPDX-License-Identifier: MIT
// The signer's privcalls, given what the provider would never pass.
#include <openssl/pem.h>
#include <sys/mman.h>

#include <array>
#include <climits>
#include <privbox/vault.hpp>

#include "../../vault/signer/protocol.h"
#include "support.hpp"

PRIVBOX_VAULT_IMPORT(privbox_signer);

namespace {

class Signer : public testing::Test {
 protected:
  static void SetUpTestSuite() {
    (expected_level() == 2 ? privbox::vault::create
                           : privbox::vault::create_unprotected_for_development)(privbox_signer);
    file = memfd_create("key", 0);
    EVP_PKEY* key = EVP_RSA_gen(1024);
    BIO* bio = BIO_new_fd(file, BIO_NOCLOSE);
    PEM_write_bio_PrivateKey(bio, key, nullptr, nullptr, 0, nullptr, nullptr);
    BIO_free(bio);
    EVP_PKEY_free(key);
  }

  static long load(signer_public_key* out) {
    lseek(file, 0, SEEK_SET);
    return privcall(SIGNER_LOAD, file, out);
  }

  long sign(std::size_t size = 32, std::size_t room = 128) {
    return privcall(SIGNER_SIGN, &request, buffer.data(), size, buffer.data(), room);
  }

  static inline int file = -1;
  signer_public_key parts{};
  std::array<char, 128> buffer{};
  signer_request request{
      static_cast<int>(load(&parts)), 0, SIGNER_PKCS1, NID_sha256, NID_sha256, 0};
};

TEST_F(Signer, RefusesBadPointersAndSizes) {
  EXPECT_EQ(load(nullptr), -EFAULT);
  EXPECT_EQ(privcall(SIGNER_LOAD, -1, &parts), -EBADF);
  EXPECT_EQ(privcall(SIGNER_SIGN, nullptr, buffer.data(), 32, buffer.data(), 128), -EFAULT);
  EXPECT_EQ(privcall(SIGNER_SIGN, &request, nullptr, 32, buffer.data(), 128), -EFAULT);
  EXPECT_EQ(privcall(SIGNER_SIGN, &request, buffer.data(), 32, nullptr, 128), -EFAULT);
  for (const std::size_t size : {0UL, 31UL, 64UL, 128UL, SIZE_MAX})
    EXPECT_EQ(sign(size), -SIGNER_BAD_REQUEST) << size;
  EXPECT_EQ(sign(32, 127), -SIGNER_BAD_REQUEST);
  EXPECT_EQ(sign(), 128);
}

TEST_F(Signer, RefusesBadRequests) {
  request.padding = SIGNER_PSS;
  for (int* field : {&request.handle, &request.padding, &request.digest, &request.mask_digest,
                     &request.salt_size}) {
    const int good = *field;
    for (const int bad : {INT_MIN, -5, 1000, INT_MAX}) {
      *field = bad;
      EXPECT_LE(sign(), -SIGNER_BAD_REQUEST) << bad;
    }
    *field = good;
  }
  EXPECT_EQ(sign(), 128);
}

TEST_F(Signer, RefusesABadPassphrase) {
  EXPECT_EQ(privcall(SIGNER_LOAD_WITH_TEXT, file, &parts, nullptr, 1), -EFAULT);
  EXPECT_EQ(privcall(SIGNER_LOAD_WITH_TEXT, file, &parts, &parts, SIGNER_MAX_PASSPHRASE + 1),
            -SIGNER_BAD_REQUEST);
  EXPECT_EQ(privcall(SIGNER_LOAD_WITH_FILE, file, &parts, -1), -SIGNER_BAD_PASSPHRASE_FILE);
}

TEST_F(Signer, LoadsInNoWayOnceSealed) {
  in_child([&] {
    request.seal = 1;
    EXPECT_EQ(sign(), 128);
    EXPECT_EQ(load(&parts), -SIGNER_SEALED);
    EXPECT_EQ(privcall(SIGNER_LOAD_WITH_TEXT, file, &parts, "word", 4), -SIGNER_SEALED);
    EXPECT_EQ(privcall(SIGNER_LOAD_WITH_FILE, file, &parts, file), -SIGNER_SEALED);
  });
}

TEST_F(Signer, ForgetsAFreedKey) {
  EXPECT_EQ(privcall(SIGNER_FREE, request.handle), 0);
  EXPECT_EQ(privcall(SIGNER_FREE, request.handle), -SIGNER_BAD_REQUEST);
  EXPECT_EQ(privcall(SIGNER_FREE, -1), -SIGNER_BAD_REQUEST);
  EXPECT_EQ(sign(), -SIGNER_BAD_REQUEST);
}

}  // namespace
