# SPDX-License-Identifier: MIT
include_guard(GLOBAL)

# privbox_add_vault(NAME SOURCE... [LIBRARIES LIBRARY...] [HEAP_MIB SIZE])
#
# Adds the library NAME, which holds the vault for a program to create, and the target NAME_inside,
# which compiles its sources and takes the usual target_* commands. docs/vault.md is the reference.
function(privbox_add_vault name)
  cmake_parse_arguments(PARSE_ARGV 1 vault "" HEAP_MIB LIBRARIES)
  if(NOT name MATCHES "^[A-Za-z_][A-Za-z0-9_]*$")
    message(FATAL_ERROR "privbox_add_vault: the name '${name}' must be a C identifier.")
  endif()
  if(NOT DEFINED vault_HEAP_MIB)
    set(vault_HEAP_MIB 64)
  elseif(NOT vault_HEAP_MIB MATCHES "^[0-9]+$")
    message(FATAL_ERROR "privbox_add_vault: HEAP_MIB takes a number, not '${vault_HEAP_MIB}'.")
  endif()
  get_target_property(missing privbox::vault_translator PRIVBOX_MISSING)
  if(missing)
    message(FATAL_ERROR "privbox_add_vault: ${missing}")
  endif()
  set(stem ${CMAKE_CURRENT_BINARY_DIR}/${name}.vault)

  # An ordinary static program, linked for its place in the window. It is never run as it is.
  add_executable(${name}_inside EXCLUDE_FROM_ALL ${vault_UNPARSED_ARGUMENTS})
  set_target_properties(${name}_inside PROPERTIES OUTPUT_NAME ${name}.vault SUFFIX .elf
    RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR} POSITION_INDEPENDENT_CODE OFF
    LINK_SEARCH_START_STATIC ON LINK_SEARCH_END_STATIC ON)
  target_compile_options(${name}_inside PRIVATE
    "$<$<COMPILE_LANGUAGE:C,CXX>:-fPIE;-fstack-clash-protection;-fno-sanitize=all>"
    "$<$<COMPILE_LANGUAGE:C,CXX>:-ffunction-sections;-fdata-sections>")
  target_link_options(${name}_inside PRIVATE -static -fno-sanitize=all
    LINKER:-Ttext-segment=0x10000000,--emit-relocs,--gc-sections,-z,nostart-stop-gc
    LINKER:--entry=privbox_vault_enter,--undefined=privbox_vault_syscall,--defsym=main=0
    LINKER:--undefined=__wrap__Unwind_SetIP,--wrap=_Unwind_SetIP,--wrap=_Unwind_Find_FDE)
  target_link_libraries(${name}_inside PRIVATE ${vault_LIBRARIES} privbox::vault_runtime)

  if(CMAKE_C_COMPILER_LOADED)
    set(source ${stem}.c)
  else()
    set(source ${stem}.cpp)
  endif()
  add_custom_command(OUTPUT ${source} BYPRODUCTS ${stem}.map
    COMMAND privbox::vault_translator
      ${name} $<TARGET_FILE:${name}_inside> ${vault_HEAP_MIB} ${source} ${stem}.map
    DEPENDS ${name}_inside privbox::vault_translator
    COMMENT "Translating the vault ${name}" VERBATIM)
  add_library(${name} STATIC ${source})
  set_target_properties(${name} PROPERTIES POSITION_INDEPENDENT_CODE ON)
  target_compile_options(${name} PRIVATE -w)
  target_link_libraries(${name} PUBLIC privbox::vault)
  if(CMAKE_CXX_COMPILER_LOADED)
    target_compile_features(${name}_inside PRIVATE cxx_std_20)
    target_compile_features(${name} INTERFACE cxx_std_20)
  endif()
endfunction()
