# SPDX-License-Identifier: MIT
# The OpenSSL provider, and the vault in which it keeps keys.
option(PRIVBOX_PROVIDER "Build the OpenSSL provider" ON)
if(NOT PRIVBOX_PROVIDER)
  return()
endif()
find_package(OpenSSL QUIET COMPONENTS Crypto)
find_library(PRIVBOX_STATIC_LIBCRYPTO libcrypto.a)
# signer/left_out.c depends on the insides of libcrypto.
if(NOT PRIVBOX_STATIC_LIBCRYPTO OR NOT OPENSSL_VERSION MATCHES "^3\\.[05]\\.")
  message(FATAL_ERROR "The provider needs OpenSSL 3.0 or 3.5 with libcrypto.a, and found "
    "'${OPENSSL_VERSION}'. On Debian: apt-get install libssl-dev. -DPRIVBOX_PROVIDER=OFF does without.")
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
