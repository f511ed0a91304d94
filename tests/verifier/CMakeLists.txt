# SPDX-License-Identifier: MIT
add_library(verifier_tested SHARED tested.c)
target_include_directories(verifier_tested PRIVATE ${PROJECT_SOURCE_DIR}/kernel/verifier)

add_library(verifier_harness STATIC harness.cpp)
target_include_directories(verifier_harness PUBLIC ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(verifier_harness PUBLIC verifier_tested privbox::Zydis)
target_compile_options(verifier_harness PRIVATE -O1)

# verifier_test(NAME OPTIMISATION SOURCE...): most of these take longer to optimise than to run.
function(verifier_test name optimisation)
  add_executable(verifier_${name}_test ${ARGN})
  target_compile_options(verifier_${name}_test PRIVATE ${optimisation})
  target_link_libraries(verifier_${name}_test PRIVATE verifier_harness GTest::gtest_main)
  add_test(NAME verifier.${name} COMMAND verifier_${name}_test)
endfunction()

verifier_test(rules -O0 rules_test.cpp image_test.cpp)

verifier_test(cli -O0 cli_test.cpp)
add_dependencies(verifier_cli_test privbox_cli)
target_compile_definitions(verifier_cli_test PRIVATE PRIVBOX_PROGRAM="$<TARGET_FILE:privbox_cli>")

add_executable(verifier_generate_forms
  ${PROJECT_SOURCE_DIR}/kernel/verifier/allowlist/generate_forms.cpp)
target_compile_options(verifier_generate_forms PRIVATE -O1)
target_link_libraries(verifier_generate_forms PRIVATE privbox::Zydis)
add_test(NAME verifier.forms_are_current
  COMMAND sh -c [["$0" | diff -u "$1" -]] $<TARGET_FILE:verifier_generate_forms>
          ${PROJECT_SOURCE_DIR}/kernel/verifier/forms.h)

verifier_test(decoder -O2 decoder_test.cpp)
verifier_test(cpu -O1 cpu_test.cpp)

find_library(PRIVBOX_Z3_LIBRARY z3 REQUIRED)
verifier_test(proof -O0 proof_test.cpp prover.cpp)
target_link_libraries(verifier_proof_test PRIVATE ${PRIVBOX_Z3_LIBRARY})

verifier_test(coverage -O1 coverage_test.cpp)

find_package(benchmark REQUIRED)
add_executable(verifier_benchmark benchmark.cpp)
target_link_libraries(verifier_benchmark PRIVATE verifier_harness benchmark::benchmark)

# tools/fuzz builds these with clang. This target only lists them for clang-tidy.
add_library(verifier_fuzzers OBJECT EXCLUDE_FROM_ALL fuzz/code.cpp fuzz/image.cpp fuzz/translator.cpp)
target_link_libraries(verifier_fuzzers PRIVATE privbox)
add_test(NAME verifier.fuzz COMMAND ${PROJECT_SOURCE_DIR}/tools/fuzz)

add_executable(verifier_boxed_sleeper boxed_sleeper.c)
target_link_libraries(verifier_boxed_sleeper PRIVATE privbox::c)
privbox_guest_test(verifier.cli_guest ${CMAKE_CURRENT_SOURCE_DIR}/cli_guest.sh
  $<TARGET_FILE:privbox_cli> $<TARGET_FILE:verifier_boxed_sleeper>)
