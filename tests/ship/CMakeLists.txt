# SPDX-License-Identifier: MIT
# Tests of what the manual says: installing, operating and debugging.

function(ship_subject name)
  add_executable(${name} subject.cpp)
  target_link_libraries(${name} PRIVATE privbox::compiled)
  target_compile_options(${name} PRIVATE -g -O1 ${ARGN})
  target_link_options(${name} PRIVATE ${ARGN})
endfunction()

ship_subject(ship_subject)
foreach(sanitizer IN ITEMS address thread undefined)
  ship_subject(ship_subject_${sanitizer} -fsanitize=${sanitizer})
  set_target_properties(ship_subject_${sanitizer} PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
endforeach()

find_program(PRIVBOX_PYTHON python3 HINTS /usr/bin REQUIRED)
set(unittest ${PRIVBOX_PYTHON} -B -m unittest --verbose)

function(ship_test name labels)
  add_test(NAME ship.${name} COMMAND ${ARGN} WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR})
  set_tests_properties(ship.${name} PROPERTIES LABELS "${labels}" TIMEOUT 1500
    SKIP_REGULAR_EXPRESSION "\nOK \\(skipped="
    ENVIRONMENT "PYTHONPATH=${PROJECT_SOURCE_DIR}/tools/lib;PRIVBOX_BUILD_DIR=${PROJECT_BINARY_DIR}")
endfunction()

set(in_ring_0 ${PROJECT_SOURCE_DIR}/tools/vm --cpus 1 -- env PRIVBOX_MODE=kernel)
set(tools Strace Gdb CoreDump Perf Sanitizers)
list(TRANSFORM tools PREPEND test_debugging.)
ship_test(debugging guest ${in_ring_0} ${unittest} ${tools} test_examples)
ship_test(debugging.user "" env PRIVBOX_MODE=user ${unittest} test_debugging.Stepping)
if(PRIVBOX_SERVERS)
  ship_test(operating guest ${PRIVBOX_PYTHON} -B test_operating.py --verbose)
endif()
ship_test(pages "" ${unittest} test_pages)
ship_test(installing guest ${unittest} test_installing)
if(PRIVBOX_SERVERS)
  ship_test(manual guest ${unittest} test_manual)
endif()
