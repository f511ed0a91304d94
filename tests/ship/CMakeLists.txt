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

set(tools Strace Gdb CoreDump Perf Sanitizers)
list(TRANSFORM tools PREPEND test_debugging.)
add_test(NAME ship.debugging COMMAND ${PROJECT_SOURCE_DIR}/tools/vm --cpus 1 --
    env PRIVBOX_MODE=kernel ${PRIVBOX_PYTHON_VARIABLES} ${PRIVBOX_PYTHON} -B -m unittest --verbose
    ${tools} test_examples
  WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR})
privbox_python_cases(ship.debugging.user test_debugging.py Stepping)
set_property(TEST ship.debugging.user APPEND PROPERTY ENVIRONMENT PRIVBOX_MODE=user)
privbox_python_cases(ship.headers test_headers.py)
privbox_python_cases(ship.release test_release.py)
privbox_python_cases(ship.pages test_pages.py)
privbox_python_cases(ship.installing test_installing.py)
set_tests_properties(ship.debugging ship.installing ship.release PROPERTIES LABELS guest TIMEOUT 1500)
if(PRIVBOX_SERVERS)
  privbox_python_test(ship.operating tests/ship/test_operating.py --verbose)
  privbox_python_cases(ship.manual test_manual.py)
  set_tests_properties(ship.operating ship.manual PROPERTIES LABELS guest)
endif()
