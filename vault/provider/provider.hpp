// SPDX-License-Identifier: MIT
// What the parts of the OpenSSL provider share. docs/vault.md says how it is used.
#pragma once

#include <openssl/core_dispatch.h>
#include <openssl/core_names.h>
#include <openssl/evp.h>

#include <memory>
#include <new>
#include <optional>
#include <stdexcept>
#include <string>

#include "settings.hpp"

namespace privbox::provider {

// Hashing and public keys are left to the other providers.
inline constexpr const char* kElsewhere = "provider!=privbox";

template <class T, void (*kFree)(T*)>
struct Free {
  void operator()(T* object) const { kFree(object); }
};

template <class T, void (*kFree)(T*)>
using Owned = std::unique_ptr<T, Free<T, kFree>>;

struct Provider {
  // Runs one of OpenSSL's calls. An exception goes to its error queue, and the result is 0.
  template <class Body>
  auto guard(Body body) const noexcept -> decltype(body()) {
    try {
      return body();
    } catch (const std::exception& error) {
      report("%s", error.what());
      return {};
    }
  }

  [[gnu::format(printf, 2, 3)]] void report(const char* format, ...) const noexcept;

  const OSSL_CORE_HANDLE* core = nullptr;
  OSSL_FUNC_core_new_error_fn* new_error = nullptr;
  OSSL_FUNC_core_vset_error_fn* set_error = nullptr;
  Owned<OSSL_LIB_CTX, OSSL_LIB_CTX_free> library;
  // The context that loaded the provider, unless it belongs to another copy of libcrypto.
  std::optional<OSSL_LIB_CTX*> parent;
  Settings settings;
};

inline void require(bool condition, const char* complaint) {
  if (!condition) throw std::runtime_error(complaint);
}

// Naming the type checks the function against OpenSSL's declaration.
template <class Expected>
OSSL_DISPATCH offer(int id, Expected* function) {
  return {id, reinterpret_cast<void (*)()>(function)};
}

inline constexpr const char* kSignatureName = "PRIVBOX-SIGNATURE";

extern const OSSL_DISPATCH kKeyFunctions[];
extern const OSSL_DISPATCH kSignatureFunctions[];
extern const OSSL_DISPATCH kStoreFunctions[];
extern const OSSL_DISPATCH kStubReaderFunctions[];
extern const OSSL_DISPATCH kStubLoaderFunctions[];

}  // namespace privbox::provider
