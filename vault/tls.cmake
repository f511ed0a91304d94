# SPDX-License-Identifier: MIT
# The OpenSSL provider, and the vault in which it keeps keys.
find_package(OpenSSL 3.0 QUIET COMPONENTS Crypto)
find_library(PRIVBOX_STATIC_LIBCRYPTO libcrypto.a)
if(NOT OpenSSL_FOUND OR NOT PRIVBOX_STATIC_LIBCRYPTO OR NOT OPENSSL_VERSION MATCHES "^3\\.0\\.")
  message(STATUS "No OpenSSL provider: it needs OpenSSL 3.0 with libcrypto.a (Debian 12: libssl-dev)")
  return()
endif()

privbox_add_vault(privbox_signer
  signer/calls.c signer/digests.c signer/encryption.c signer/key.c signer/key_file.c
  signer/left_out.c
  LIBRARIES ${PRIVBOX_STATIC_LIBCRYPTO} HEAP_MIB 1024)
target_include_directories(privbox_signer_inside PRIVATE ${OPENSSL_INCLUDE_DIR})
target_compile_definitions(privbox_signer_inside PRIVATE _GNU_SOURCE OPENSSL_API_COMPAT=10101)
target_compile_options(privbox_signer_inside PRIVATE
  -O2 -fstack-protector-strong -Wno-unused-parameter)

add_library(privbox_provider MODULE provider/provider.cpp provider/keys.cpp provider/settings.cpp
  provider/signature.cpp provider/store.cpp provider/stub.cpp provider/stub_decoders.cpp
  provider/vault_key.cpp provider/verification.cpp)
target_compile_definitions(privbox_provider PRIVATE PRIVBOX_VERSION="${PROJECT_VERSION}")
target_link_libraries(privbox_provider PRIVATE privbox_signer OpenSSL::Crypto)
# The vault lasts as long as the process, so the module that knows of it must too.
target_link_options(privbox_provider PRIVATE LINKER:-z,nodelete,-z,now,--exclude-libs,ALL)
set_target_properties(privbox_provider PROPERTIES PREFIX "" OUTPUT_NAME privbox
  CXX_VISIBILITY_PRESET hidden LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib/ossl-modules)
