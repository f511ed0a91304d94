# SPDX-License-Identifier: MIT

# Runs a test program in mode user on the host, and in mode kernel in the guest.
function(privbox_test_in_both_modes name target)
  add_test(NAME ${name}.user COMMAND ${target})
  set_tests_properties(${name}.user PROPERTIES ENVIRONMENT PRIVBOX_MODE=user TIMEOUT 600)
  privbox_guest_test(${name}.kernel env PRIVBOX_MODE=kernel $<TARGET_FILE:${target}>)
endfunction()

add_executable(library_tests addresses_test.cpp allocation_test.cpp bypass_test.cpp calls_test.cpp
  costs_test.cpp optimised_test.cpp pace_test.cpp signals_test.cpp system_test.cpp
  transparency_test.cpp)
target_link_libraries(library_tests PRIVATE privbox::compiled GTest::gtest_main)
foreach(answer IN ITEMS 1 2)
  add_library(test_plugin_${answer} MODULE plugin.c)
  target_compile_definitions(test_plugin_${answer} PRIVATE ANSWER=${answer})
  target_compile_definitions(library_tests PRIVATE
    PLUGIN_${answer}="$<TARGET_FILE:test_plugin_${answer}>")
  add_dependencies(library_tests test_plugin_${answer})
endforeach()
add_library(test_plugin_user MODULE plugin_user.c)
target_link_options(test_plugin_user PRIVATE -Wl,-z,now,-z,relro)
target_compile_definitions(library_tests PRIVATE PLUGIN_USER="$<TARGET_FILE:test_plugin_user>")
add_dependencies(library_tests test_plugin_user)
privbox_test_in_both_modes(library library_tests)
# The same, with nearly all code optimised as soon as it has run.
add_test(NAME library.optimised COMMAND library_tests)
set_tests_properties(library.optimised PROPERTIES
  ENVIRONMENT "PRIVBOX_MODE=user;PRIVBOX_WARM_UP=1" TIMEOUT 600)
add_test(NAME library.paced COMMAND library_tests --gtest_filter=Pace.*:Optimised.*)
set_tests_properties(library.paced PROPERTIES ENVIRONMENT "PRIVBOX_MODE=user;PRIVBOX_PACE=32")

add_executable(auto_test auto_test.cpp pace_test.cpp)
target_link_libraries(auto_test PRIVATE privbox::compiled GTest::gtest_main)
add_executable(auto_subject auto_subject.c)
add_test(NAME library.auto
  COMMAND ${PROJECT_SOURCE_DIR}/tools/vm --cpus 1 -- ${CMAKE_CURRENT_SOURCE_DIR}/explain-auto
    $<TARGET_FILE:auto_test> $<TARGET_FILE:privbox_cli> $<TARGET_FILE:auto_subject>)
set_tests_properties(library.auto PROPERTIES LABELS guest TIMEOUT 900)

add_executable(differential_test differential_test.cpp forms.cpp machine.cpp)
target_link_libraries(differential_test PRIVATE privbox::compiled privbox::Zydis GTest::gtest_main)
privbox_test_in_both_modes(library.differential differential_test)

# Only the twin can be stepped through.
add_executable(marks_test address_map_test.cpp marks_test.cpp steps_test.cpp)
target_link_libraries(marks_test PRIVATE privbox::privbox GTest::gtest_main)
add_test(NAME library.marks COMMAND marks_test)
set_tests_properties(library.marks PROPERTIES ENVIRONMENT PRIVBOX_MODE=user)

add_executable(c_program c_program.c)
target_link_libraries(c_program PRIVATE privbox::c)

find_program(PRIVBOX_PYTHON python3 HINTS /usr/bin REQUIRED)
set(programs env PRIVBOX_BUILD_DIR=${PROJECT_BINARY_DIR}
  ${PRIVBOX_PYTHON} -B ${CMAKE_CURRENT_SOURCE_DIR}/test_programs.py --verbose)
add_test(NAME library.programs COMMAND ${programs} Host)
add_test(NAME library.compilers COMMAND ${programs} Compilers)
add_test(NAME library.projects COMMAND ${programs} Projects)
privbox_guest_test(library.programs ${programs} Guest)
