# SPDX-License-Identifier: MIT
# Tests of the vault's verifier, and of its kernel side through the raw ABI.
enable_language(ASM)

add_executable(vault_kernel_test fixture.S support.cpp privcall_test.cpp process_test.cpp
  protection_test.cpp memory_ways_test.cpp register_ways_test.cpp ../kernel/box_test.cpp)
target_link_libraries(vault_kernel_test PRIVATE kernel_harness GTest::gtest_main)
# An optimiser would put the secret itself into the program, where the scans would find it.
target_compile_options(vault_kernel_test PRIVATE -O0 -Wno-sign-compare)

privbox_guest_test(vault_kernel $<TARGET_FILE:vault_kernel_test>)
set(alone $<TARGET_FILE:vault_kernel_test> --gtest_also_run_disabled_tests)
function(vault_kernel_boot_test name parameters filter)
  add_test(NAME vault_kernel.${name} COMMAND ${PROJECT_SOURCE_DIR}/tools/vm --append ${parameters}
    -- ${alone} --gtest_filter=${filter})
  set_tests_properties(vault_kernel.${name} PROPERTIES LABELS guest TIMEOUT 900)
endfunction()
vault_kernel_boot_test(four_level_paging "no5lvl preempt=full" -*.DISABLED_*:*.RoomsRunOut:*.GivesUp*)
vault_kernel_boot_test(lockdown lockdown=integrity Lockdown.*)
vault_kernel_boot_test(old_cpu nofsgsbase OldCpu.*)
# QEMU's Intel CPU has Meltdown, as far as Linux knows.
add_test(NAME vault_kernel.hidden COMMAND ${PROJECT_SOURCE_DIR}/tools/vm --cpu vendor=GenuineIntel
  -- $<TARGET_FILE:vault_kernel_test> --gtest_filter=-*.RoomsRunOut:*.GivesUp*)
set_tests_properties(vault_kernel.hidden PROPERTIES LABELS guest TIMEOUT 900)

find_library(PRIVBOX_Z3_LIBRARY z3 REQUIRED)
add_executable(vault_verifier_test verifier_test.cpp)
target_include_directories(vault_verifier_test PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(vault_verifier_test PRIVATE
  privbox::Zydis ${PRIVBOX_Z3_LIBRARY} GTest::gtest_main)
target_compile_options(vault_verifier_test PRIVATE -O0)
add_test(NAME vault_kernel.verifier COMMAND vault_verifier_test)
