# SPDX-License-Identifier: MIT
cmake_minimum_required(VERSION 3.21)
project(privbox VERSION 0.1.0 LANGUAGES C CXX)

include(GNUInstallDirs)
include(cmake/dependencies.cmake)
if(PRIVBOX_MISSING)
  message(FATAL_ERROR "${PRIVBOX_MISSING}")
endif()
if(PROJECT_IS_TOP_LEVEL)
  include(cmake/development.cmake)
endif()

# The headers find jit/ and the verifier by relative paths, so they are installed as a tree.
set(PRIVBOX_INSTALL_TREE ${CMAKE_INSTALL_INCLUDEDIR}/privbox-0)
set(headers $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
  $<INSTALL_INTERFACE:${PRIVBOX_INSTALL_TREE}/include>)

add_library(privbox INTERFACE)
add_library(privbox::privbox ALIAS privbox)
target_include_directories(privbox INTERFACE ${headers})
target_compile_features(privbox INTERFACE cxx_std_20)
target_link_libraries(privbox INTERFACE ${PRIVBOX_DEPENDENCIES})

# It links from C, in a project that has not enabled C++.
add_library(privbox_c STATIC lib/privbox_c.cpp lib/privbox_queries.cpp domain/privbox_domain.cpp
  lib/privbox_domain_c.cpp)
add_library(privbox::c ALIAS privbox_c)
target_include_directories(privbox_c PUBLIC ${headers})
target_link_libraries(privbox_c PRIVATE ${PRIVBOX_DEPENDENCIES} stdc++ m)
set_source_files_properties(lib/privbox_queries.cpp PROPERTIES COMPILE_DEFINITIONS PRIVBOX_COMPILED)
# A program offers the runtime to its shared libraries, even if it tags nothing itself.
set(PRIVBOX_EXPORT_RUNTIME
  -Wl,-u,privbox_module_services_1,--export-dynamic-symbol=privbox_module_services_1)
target_link_options(privbox_c INTERFACE
  $<$<STREQUAL:$<TARGET_PROPERTY:TYPE>,EXECUTABLE>:${PRIVBOX_EXPORT_RUNTIME}>)
# Start-up time is spent here, whatever the build type.
target_compile_options(privbox_c PRIVATE -O2)
set_target_properties(privbox_c PROPERTIES CXX_STANDARD 20 POSITION_INDEPENDENT_CODE ON EXPORT_NAME c)

# For C++ projects that would rather compile the runtime once.
add_library(privbox_compiled INTERFACE)
add_library(privbox::compiled ALIAS privbox_compiled)
target_compile_features(privbox_compiled INTERFACE cxx_std_17)
target_compile_definitions(privbox_compiled INTERFACE PRIVBOX_COMPILED)
target_link_libraries(privbox_compiled INTERFACE privbox_c)
set_target_properties(privbox_compiled PROPERTIES EXPORT_NAME compiled)

# For a shared library, in C or C++. It needs no other library, and exports nothing.
add_library(privbox_module STATIC lib/privbox_module.cpp lib/privbox_queries.cpp)
add_library(privbox::module ALIAS privbox_module)
target_include_directories(privbox_module PUBLIC ${headers})
target_compile_definitions(privbox_module PUBLIC PRIVBOX_COMPILED PRIVBOX_MODULE)
target_compile_options(privbox_module PRIVATE -O2 -fno-exceptions)
set_target_properties(privbox_module PROPERTIES CXX_STANDARD 20 POSITION_INDEPENDENT_CODE ON
  CXX_VISIBILITY_PRESET hidden EXPORT_NAME module)

# The batching loop, for C++ and for C. A program that never calls it takes none of it from the
# archive, and so needs no liburing.
if(TARGET privbox::uring)
  target_sources(privbox_c PRIVATE lib/privbox_batch.cpp)
  target_include_directories(privbox_c SYSTEM PRIVATE ${PRIVBOX_uring_INCLUDE})
  add_library(privbox_batch INTERFACE)
  add_library(privbox::batch ALIAS privbox_batch)
  target_include_directories(privbox_batch INTERFACE ${headers})
  target_link_libraries(privbox_batch INTERFACE privbox::uring)
  set_target_properties(privbox_batch PROPERTIES EXPORT_NAME batch)
endif()

add_subdirectory(vault)

if(NOT PROJECT_IS_TOP_LEVEL)
  set_target_properties(privbox_c privbox_module PROPERTIES EXCLUDE_FROM_ALL ON)
  return()
endif()

add_subdirectory(cli)
if(BUILD_TESTING)
  include(tests/support/python.cmake)
  foreach(part IN ITEMS examples integrations benchmarks
      tests/base tests/batch tests/verifier tests/kernel tests/vault_kernel tests/library tests/domain
      tests/cli tests/integrations tests/benchmarks tests/tools tests/ship tests/vault)
    add_subdirectory(${part})
  endforeach()
endif()
include(cmake/install.cmake)
