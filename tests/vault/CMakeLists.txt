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
endif()
