# SPDX-License-Identifier: MIT
find_program(PRIVBOX_PYTHON python3 HINTS /usr/bin REQUIRED)
set(PRIVBOX_PYTHON_VARIABLES PRIVBOX_BUILD_DIR=${PROJECT_BINARY_DIR}
  PYTHONPATH=${PROJECT_SOURCE_DIR}/tools/lib:${PROJECT_SOURCE_DIR}/benchmarks)
set(PRIVBOX_RUN_CASES ${CMAKE_CURRENT_LIST_DIR}/cases.py)

# privbox_python_test(NAME ARGUMENT...) runs Python at the top of the tree.
function(privbox_python_test name)
  add_test(NAME ${name} COMMAND ${PRIVBOX_PYTHON} -B ${ARGN} WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
  set_tests_properties(${name} PROPERTIES TIMEOUT 1500 SKIP_RETURN_CODE 77
    ENVIRONMENT "${PRIVBOX_PYTHON_VARIABLES}")
endfunction()

# privbox_python_cases(NAME FILE [CASE...]) runs the unittest cases of a file in this directory.
function(privbox_python_cases name file)
  privbox_python_test(${name} ${PRIVBOX_RUN_CASES} ${CMAKE_CURRENT_SOURCE_DIR}/${file} ${ARGN})
endfunction()

# A test ROOM.NAME for each test_NAME.py in this directory.
function(privbox_python_files room)
  file(GLOB files CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} test_*.py)
  foreach(file IN LISTS files)
    string(REGEX REPLACE "^test_(.*)\\.py$" "${room}.\\1" name ${file})
    privbox_python_cases(${name} ${file})
    if(file MATCHES "^test_vm|_guest\\.py$")
      set_tests_properties(${name} PROPERTIES LABELS guest)
    endif()
  endforeach()
endfunction()
