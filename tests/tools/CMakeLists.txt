# SPDX-License-Identifier: MIT
find_program(PRIVBOX_PYTHON python3 HINTS /usr/bin REQUIRED)

function(privbox_python_test name)
  add_test(NAME ${name} COMMAND ${PRIVBOX_PYTHON} -B ${ARGN} WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
  set_tests_properties(${name} PROPERTIES TIMEOUT 1500 SKIP_RETURN_CODE 77 ENVIRONMENT
    "PYTHONPATH=${PROJECT_SOURCE_DIR}/tools/lib;PRIVBOX_BUILD_DIR=${PROJECT_BINARY_DIR}")
endfunction()

file(GLOB scripts CONFIGURE_DEPENDS test_*.py)
foreach(script IN LISTS scripts)
  get_filename_component(name ${script} NAME_WE)
  string(REGEX REPLACE "^test_" "" name ${name})
  if(name MATCHES "^(memcached|redis|bench)" AND NOT PRIVBOX_SERVERS)
    continue()
  endif()
  privbox_python_test(tools.${name} ${script} --verbose)
  # unittest exits with 0 after a skip, which is no pass.
  set_tests_properties(tools.${name} PROPERTIES SKIP_REGULAR_EXPRESSION "\nOK \\(skipped=")
  if(name MATCHES "^vm|_guest$")
    set_tests_properties(tools.${name} PROPERTIES LABELS guest)
  endif()
endforeach()

if(TARGET bench_load)
  add_executable(bench_statistics_test bench_statistics_test.cpp)
  target_link_libraries(bench_statistics_test PRIVATE bench_load GTest::gtest_main)
  add_test(NAME tools.bench_statistics COMMAND bench_statistics_test)
endif()

function(privbox_suite_test server mode batch)
  set(name suite.${server}.${mode}.${batch})
  privbox_python_test(${name} -m harness.suite ${server} --quick --mode ${mode} --batch ${batch})
  # They run several units at once, and some of their tests depend on timing.
  set_tests_properties(${name} PROPERTIES PROCESSORS 2)
  if(mode STREQUAL kernel)
    set_tests_properties(${name} PROPERTIES LABELS guest)
  endif()
endfunction()

if(PRIVBOX_SERVERS)
  foreach(server IN ITEMS memcached redis)
    # A host without io_uring skips the second, and still tests the box.
    privbox_suite_test(${server} user calls)
    privbox_suite_test(${server} off uring)
  endforeach()
  # The guest is slow, so there each back end has one server.
  privbox_suite_test(memcached kernel uring)
  privbox_suite_test(redis kernel calls)
endif()
