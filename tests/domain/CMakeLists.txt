# SPDX-License-Identifier: MIT
add_library(domain_plugin MODULE plugin.c)
target_link_options(domain_plugin PRIVATE -Wl,-z,lazy)

add_executable(domain_tests domain_test.cpp files_test.cpp filter_test.cpp host_test.cpp
  library_test.cpp signal_test.cpp)
target_link_libraries(domain_tests PRIVATE privbox::compiled GTest::gtest_main)
foreach(place RANGE 3)
  add_library(domain_among_code_${place} MODULE among_code.c)
  target_compile_definitions(domain_among_code_${place} PRIVATE PLACE=${place})
  add_dependencies(domain_tests domain_among_code_${place})
endforeach()

# With a monitor whose defences can be turned off. No other target has one.
add_executable(bypass_tests bypass_code_test.cpp bypass_memory_test.cpp bypass_process_test.cpp
  ${PROJECT_SOURCE_DIR}/domain/privbox_domain.cpp)
target_include_directories(bypass_tests PRIVATE ${PROJECT_SOURCE_DIR}/include)
target_compile_definitions(bypass_tests PRIVATE PRIVBOX_COMPILED= PRIVBOX_DOMAIN_TESTING)
target_link_libraries(bypass_tests PRIVATE privbox::Zydis GTest::gtest_main)

foreach(target IN ITEMS domain_tests bypass_tests)
  target_compile_definitions(${target} PRIVATE PLUGIN="$<TARGET_FILE:domain_plugin>")
  target_compile_options(${target} PRIVATE -O1)
  add_dependencies(${target} domain_plugin)
  add_test(NAME domain.${target} COMMAND ${target})
  set_tests_properties(domain.${target} PROPERTIES TIMEOUT 300
    SKIP_REGULAR_EXPRESSION "PASSED  \\] 0 tests")
endforeach()

add_executable(domain_with_box with_box.cpp)
target_link_libraries(domain_with_box PRIVATE privbox::privbox)
target_compile_options(domain_with_box PRIVATE -O0)
add_executable(domain_confined confined.c)
add_executable(domain_like_linux like_linux.c)
add_executable(domain_static like_linux.c)
target_link_options(domain_static PRIVATE -static)

find_program(PRIVBOX_PYTHON python3 HINTS /usr/bin REQUIRED)
set(programs env PYTHONPATH=${PROJECT_SOURCE_DIR}/tools/lib PRIVBOX_BUILD_DIR=${PROJECT_BINARY_DIR}
  ${PRIVBOX_PYTHON} -B ${CMAKE_CURRENT_SOURCE_DIR}/test_programs.py --verbose)
add_test(NAME domain.programs COMMAND ${programs} Library Confine)
set_tests_properties(domain.programs PROPERTIES TIMEOUT 600
  SKIP_REGULAR_EXPRESSION "\nOK \\(skipped=")
foreach(case IN ITEMS delegate dispatch without_keys)
  add_test(NAME domain.guest.${case} COMMAND ${programs} Guest.test_${case})
  set_tests_properties(domain.guest.${case} PROPERTIES TIMEOUT 1500 LABELS guest)
endforeach()
