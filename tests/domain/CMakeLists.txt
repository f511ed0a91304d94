# SPDX-License-Identifier: MIT
add_library(domain_plugin MODULE plugin.c)
target_link_options(domain_plugin PRIVATE -Wl,-z,lazy)

add_executable(domain_tests domain_test.cpp files_test.cpp filter_test.cpp library_test.cpp
  signal_test.cpp)
target_link_libraries(domain_tests PRIVATE privbox::compiled GTest::gtest_main)


foreach(target IN ITEMS domain_tests)
  target_compile_definitions(${target} PRIVATE PLUGIN="$<TARGET_FILE:domain_plugin>")
  target_compile_options(${target} PRIVATE -O1)
  add_dependencies(${target} domain_plugin)
  add_test(NAME domain.${target} COMMAND ${target})
  set_tests_properties(domain.${target} PROPERTIES TIMEOUT 300
    SKIP_REGULAR_EXPRESSION "PASSED  \\] 0 tests")
endforeach()
