# SPDX-License-Identifier: MIT
# Settings for the project's own programs. A dependent project gets none of them.
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_C_FLAGS_RELEASE -O2)
set(CMAKE_CXX_FLAGS_RELEASE -O2)
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
set(CMAKE_ARCHIVE_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)

option(BUILD_TESTING "Build the tests, the examples and the benchmarks too" ON)

macro(privbox_find name package)
  find_package(${name} QUIET)
  if(NOT ${name}_FOUND)
    message(FATAL_ERROR "Privbox needs ${name}. On Debian: apt-get install ${package}")
  endif()
endmacro()

# For the command line.
privbox_find(CLI11 libcli11-dev)
privbox_find(PkgConfig pkg-config)
pkg_check_modules(libdw QUIET libdw libelf)
if(NOT libdw_FOUND)
  message(FATAL_ERROR "Privbox needs libdw. On Debian: apt-get install libdw-dev")
endif()
if(NOT TARGET privbox::uring)
  message(FATAL_ERROR "Privbox needs liburing. On Debian: apt-get install liburing-dev")
endif()

add_compile_options(-Wall -Wextra -Wshadow)
if(BUILD_TESTING)
  add_compile_options(-Werror)
  enable_testing()
  privbox_find(GTest "libgtest-dev libgmock-dev")
  privbox_find(benchmark libbenchmark-dev)
endif()

# privbox_guest_test(NAME COMMAND...) runs the command in the guest, with PTI on and off.
function(privbox_guest_test name)
  foreach(pti IN ITEMS on off)
    add_test(NAME ${name}.pti_${pti} COMMAND ${PROJECT_SOURCE_DIR}/tools/vm --pti ${pti} -- ${ARGN})
    set_tests_properties(${name}.pti_${pti} PROPERTIES LABELS guest TIMEOUT 900)
  endforeach()
  # PTI is the kernel's affair, so CI runs only the kernel's own tests both ways.
  if(NOT name MATCHES "^(vault_)?kernel$")
    set_property(TEST ${name}.pti_off APPEND PROPERTY LABELS long)
  endif()
endfunction()
