# Tests of the kernel through its raw ABI. They run only in the guest.
enable_language(ASM)

# These tests write their own code, with another assembler than the translator's.
find_library(PRIVBOX_asmjit_LIBRARY asmjit REQUIRED)
add_library(kernel_harness STATIC harness.cpp doors.S)
target_include_directories(kernel_harness PUBLIC ${PROJECT_SOURCE_DIR})
target_link_libraries(kernel_harness PUBLIC ${PRIVBOX_asmjit_LIBRARY})

add_executable(kernel_test box_test.cpp gate_test.cpp load_test.cpp run_test.cpp signal_test.cpp)
target_link_libraries(kernel_test PRIVATE kernel_harness GTest::gtest_main)
# Registers are compared with small literals throughout, and optimising would only slow the build.
target_compile_options(kernel_test PRIVATE -O0 -Wno-sign-compare)

function(kernel_vm_test name)
  add_test(NAME kernel.${name} COMMAND ${PROJECT_SOURCE_DIR}/tools/vm ${ARGN})
  set_tests_properties(kernel.${name} PROPERTIES LABELS guest TIMEOUT 900)
endfunction()

set(alone $<TARGET_FILE:kernel_test> --gtest_also_run_disabled_tests)
privbox_guest_test(kernel $<TARGET_FILE:kernel_test>)
kernel_vm_test(four_level_paging --append "no5lvl preempt=full" -- $<TARGET_FILE:kernel_test>)
kernel_vm_test(lockdown -- ${alone} --gtest_filter=Lockdown.*)
kernel_vm_test(old_cpu --append clearcpuid=bmi2 -- ${alone} --gtest_filter=OldCpu.*)

add_executable(kernel_probe probe.cpp)
target_link_libraries(kernel_probe PRIVATE kernel_harness)

find_program(PRIVBOX_PYTHON python3 HINTS /usr/bin REQUIRED)
function(kernel_python_test name script)
  add_test(NAME kernel.${name}
    COMMAND ${PRIVBOX_PYTHON} -B ${CMAKE_CURRENT_SOURCE_DIR}/${script} ${ARGN})
  set_tests_properties(kernel.${name} PROPERTIES
    LABELS guest TIMEOUT 900 ENVIRONMENT PRIVBOX_BUILD_DIR=${PROJECT_BINARY_DIR})
endfunction()

kernel_python_test(gate_path test_cost.py Gate)
kernel_python_test(protection test_protection.py)

add_executable(kernel_stress box_test.cpp stress.cpp)
target_link_libraries(kernel_stress PRIVATE kernel_harness GTest::gtest_main)
target_compile_options(kernel_stress PRIVATE -O0 -Wno-sign-compare)
kernel_python_test(stress check.py stress --quick --seconds 15)

add_executable(kernel_fuzz_generate fuzz_generate.cpp)
target_link_libraries(kernel_fuzz_generate PRIVATE kernel_harness privbox::Zydis)
add_executable(kernel_fuzz_run fuzz_run.cpp)
target_link_libraries(kernel_fuzz_run PRIVATE kernel_harness)
add_executable(kernel_fuzz_seed fuzz_seed.cpp)
target_link_libraries(kernel_fuzz_seed PRIVATE privbox::privbox)
kernel_python_test(fuzz check.py fuzz --quick --images 2000)
kernel_python_test(ship test_ship.py)
