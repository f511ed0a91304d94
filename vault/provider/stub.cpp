// SPDX-License-Identifier: MIT
#include "stub.hpp"

#include <fcntl.h>
#include <openssl/err.h>
#include <openssl/pem.h>
#include <openssl/sha.h>
#include <unistd.h>

#include <array>
#include <climits>
#include <cstring>
#include <filesystem>

namespace privbox::provider {
namespace {

std::optional<struct stat> regular_file(int descriptor) {
  struct stat status {};
  if (fstat(descriptor, &status) != 0 || !S_ISREG(status.st_mode)) return std::nullopt;
  return status;
}

// A BIO that is not of the kind asked about leaves the answer alone.
std::optional<struct stat> file_behind(BIO* input) {
  FILE* stream = nullptr;
  int descriptor = -1;
  BIO_get_fp(input, &stream);
  if (stream == nullptr) BIO_get_fd(input, &descriptor);
  return regular_file(stream != nullptr ? fileno(stream) : descriptor);
}

// The line by which a list names a stub that has a secret.
std::string fingerprint(const Provider& provider, const std::string& contents) {
  std::array<unsigned char, SHA256_DIGEST_LENGTH> digest{};
  std::array<char, 2 * SHA256_DIGEST_LENGTH + 1> digits{};
  require(EVP_Q_digest(provider.library.get(), "SHA256", kElsewhere, contents.data(),
                       contents.size(), digest.data(), nullptr) != 0,
          "no other provider has SHA-256. Activate the default one");
  OPENSSL_buf2hexstr_ex(digits.data(), digits.size(), nullptr, digest.data(), digest.size(), '\0');
  return "sha256:" + std::string(digits.data());
}

bool is_at(const Stub& stub, const std::filesystem::path& path) {
  struct stat status {};
  return stub.file && stat(path.c_str(), &status) == 0 && status.st_dev == stub.file->st_dev &&
         status.st_ino == stub.file->st_ino;
}

// The list's status, if it names the stub. A link could lead to a file that a stranger uploaded.
std::optional<struct stat> list_naming(const Stub& stub, const std::string& secret_line,
                                       const std::filesystem::path& path) {
  const int list = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NOCTTY | O_NOFOLLOW | O_NONBLOCK);
  if (list < 0) return std::nullopt;
  const Owned<BIO, BIO_free_all> lines(BIO_new_fd(list, BIO_CLOSE));
  if (!lines) close(list);
  const auto status = lines ? regular_file(list) : std::nullopt;
  std::array<char, PATH_MAX + 2> line{};
  while (status && BIO_gets(lines.get(), line.data(), line.size()) > 0) {
    const std::string entry(line.data(), std::strcspn(line.data(), "\r\n"));
    if (entry.empty()) continue;
    if (entry == secret_line || is_at(stub, path.parent_path() / entry)) return status;
  }
  return std::nullopt;
}

}  // namespace

// Every PEM block that might be a private key comes by here, so what is read is wiped.
std::optional<Stub> read_stub(BIO* input) {
  char* label = nullptr;
  char* headers = nullptr;
  unsigned char* data = nullptr;
  long size = 0;
  ERR_set_mark();
  const bool read = PEM_read_bio_ex(input, &label, &headers, &data, &size,
                                    PEM_FLAG_SECURE | PEM_FLAG_EAY_COMPATIBLE);
  std::optional<Stub> stub;
  if (read && std::strcmp(label, "PRIVBOX KEY PATH") == 0) {
    stub = {{data, data + size}, file_behind(input)};
  }
  ERR_pop_to_mark();
  OPENSSL_secure_free(label);
  OPENSSL_secure_free(headers);
  OPENSSL_secure_clear_free(data, size);
  return stub;
}

int deliver_listed_key(const Provider& provider, const Stub& stub, const Requester& requester) {
  require_unsealed();
  const std::string path = stub.contents.substr(0, stub.contents.find('\0'));
  const std::string list_path = path + ".stubs";
  const bool has_secret = path != stub.contents;
  // A stranger may see this message, so it does not tell which files exist.
  const auto list =
      list_naming(stub, has_secret ? fingerprint(provider, stub.contents) : "", list_path);
  if (!list) {
    throw std::runtime_error(
        "this key stub is not listed in " + list_path + ", or that is a link or unreadable. " +
        "If the stub is yours, make it again with `privbox-key-stub KEY " +
        (stub.file ? ">STUB`, where it is to stay"
                   : "| install -m 600 /dev/stdin STUB`, since it is not read as a file"));
  }
  // Else a local user could put a list beside a link to the key.
  const KeyFile key(path);
  const uid_t author = list->st_uid;
  if ((author != 0 && author != geteuid() && author != key.owner()) ||
      (list->st_mode & (S_IWGRP | S_IWOTH)) != 0) {
    throw std::runtime_error(list_path + " must belong to root, this user or the key's owner, " +
                             "and be writable by nobody else. Use chown and chmod");
  }
  return deliver_key(provider, key, requester);
}

}  // namespace privbox::provider
