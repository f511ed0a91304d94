# SPDX-License-Identifier: MIT
include(${PROJECT_SOURCE_DIR}/cmake/vault.cmake)

# What a program links to create and call a vault.
add_library(privbox_vault STATIC host/vault.c host/unprotected.c)
set_source_files_properties(host/unprotected.c PROPERTIES COMPILE_OPTIONS
  "-mgeneral-regs-only;-fno-sanitize=all;-fno-lto")

# What runs inside every vault. It starts before there is a canary to check.
add_library(privbox_vault_runtime STATIC runtime/start.c runtime/doors.c
  runtime/emulation.c runtime/unwind.c)
target_compile_options(privbox_vault_runtime PRIVATE
  -mgeneral-regs-only -fno-stack-protector -fno-sanitize=all)

foreach(library IN ITEMS privbox_vault privbox_vault_runtime)
  target_include_directories(${library} PUBLIC ${headers})
  target_compile_definitions(${library} PRIVATE _GNU_SOURCE)
  target_compile_options(${library} PRIVATE -O2 -fno-lto)
  set_target_properties(${library} PROPERTIES POSITION_INDEPENDENT_CODE ON C_STANDARD 11)
endforeach()

add_executable(privbox_vault_translator translator/main.cpp translator/data.cpp
  translator/discover.cpp translator/elf_file.cpp translator/image.cpp translator/translate.cpp
  translator/unwind_tables.cpp)
target_compile_features(privbox_vault_translator PRIVATE cxx_std_20)
target_compile_options(privbox_vault_translator PRIVATE -O1)
target_link_libraries(privbox_vault_translator PRIVATE privbox::Zydis)
# Only a project that adds a vault needs these, so privbox_add_vault is what complains.
find_path(PRIVBOX_dw_INCLUDE elfutils/libdw.h)
find_library(PRIVBOX_dw_LIBRARY dw)
find_library(PRIVBOX_elf_LIBRARY elf)
if(PRIVBOX_dw_INCLUDE AND PRIVBOX_dw_LIBRARY AND PRIVBOX_elf_LIBRARY)
  target_include_directories(privbox_vault_translator SYSTEM PRIVATE ${PRIVBOX_dw_INCLUDE})
  target_link_libraries(privbox_vault_translator PRIVATE ${PRIVBOX_dw_LIBRARY} ${PRIVBOX_elf_LIBRARY})
else()
  set_target_properties(privbox_vault_translator PROPERTIES
    PRIVBOX_MISSING "A vault needs libdw and libelf. On Debian: apt-get install libdw-dev")
endif()
set_target_properties(privbox_vault_translator PROPERTIES OUTPUT_NAME privbox-vault-translator)

add_library(privbox::vault ALIAS privbox_vault)
add_library(privbox::vault_runtime ALIAS privbox_vault_runtime)
add_executable(privbox::vault_translator ALIAS privbox_vault_translator)
foreach(part IN ITEMS vault vault_runtime vault_translator)
  set_target_properties(privbox_${part} PROPERTIES EXPORT_NAME ${part})
  if(NOT PROJECT_IS_TOP_LEVEL)
    set_target_properties(privbox_${part} PROPERTIES EXCLUDE_FROM_ALL ON)
  endif()
endforeach()

if(PROJECT_IS_TOP_LEVEL)
  include(tls.cmake)
endif()
