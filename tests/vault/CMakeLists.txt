# SPDX-License-Identifier: MIT
add_library(vault_workloads OBJECT workloads.cpp)
set_target_properties(vault_workloads PROPERTIES POSITION_INDEPENDENT_CODE ON)

privbox_add_vault(subject subject.c typed.cpp LIBRARIES vault_workloads HEAP_MIB 16)
target_compile_options(subject_inside PRIVATE -fstack-protector-strong)

add_executable(vault-privcall-test privcall_test.cpp)
target_compile_options(vault-privcall-test PRIVATE -O1)
target_link_libraries(vault-privcall-test PRIVATE subject vault_workloads privbox::compiled GTest::gmock)
add_test(NAME vault.privcall COMMAND vault-privcall-test --gtest_filter=-Ring2.*)

if(TARGET privbox_provider)
  find_package(OpenSSL REQUIRED)
  add_executable(vault-provider-test provider_test.cpp)
  target_compile_options(vault-provider-test PRIVATE -O0)
  target_compile_definitions(vault-provider-test PRIVATE PROVIDER="$<TARGET_FILE:privbox_provider>")
  target_link_libraries(vault-provider-test PRIVATE OpenSSL::SSL GTest::gmock)
  add_dependencies(vault-provider-test privbox_provider)
  add_test(NAME vault.provider COMMAND vault-provider-test)

  add_executable(vault-signer-test signer_test.cpp)
  target_compile_options(vault-signer-test PRIVATE -O0)
  target_link_libraries(vault-signer-test PRIVATE privbox_signer OpenSSL::Crypto GTest::gtest_main)
  add_test(NAME vault.signer COMMAND vault-signer-test)

  privbox_python_cases(vault.building test_building.py)
  privbox_python_test(vault.servers tests/vault/test_servers.py --verbose Handshakes)
  privbox_python_cases(vault.stubs test_stubs.py)
  foreach(pti IN ITEMS on off)
    privbox_python_test(vault.ring2.pti_${pti} tests/vault/guest.py ${pti})
    set_tests_properties(vault.ring2.pti_${pti} PROPERTIES LABELS guest)
  endforeach()
endif()
