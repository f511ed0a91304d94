# SPDX-License-Identifier: MIT
# The library that `privbox run` preloads. Debian's asmjit is not position independent, so this
# builds the little of it that the translator uses from Debian's source.
set(asmjit ${CMAKE_CURRENT_BINARY_DIR}/asmjit)
add_custom_command(OUTPUT ${asmjit}.cpp
  COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/gather-asmjit ${asmjit}
  DEPENDS gather-asmjit
  COMMENT "Fetching asmjit" VERBATIM)
set_source_files_properties(${asmjit}.cpp PROPERTIES COMPILE_OPTIONS -w)
set_source_files_properties(start.cpp PROPERTIES OBJECT_DEPENDS ${asmjit}.cpp)
set_source_files_properties(hot_threads.cpp PROPERTIES COMPILE_DEFINITIONS PRIVBOX_COMPILED)

add_library(privbox-run MODULE start.cpp exec.cpp hot_threads.cpp sampler.cpp ${asmjit}.cpp)
target_include_directories(privbox-run PRIVATE ${PROJECT_SOURCE_DIR}/include)
target_include_directories(privbox-run SYSTEM PRIVATE ${asmjit})
target_compile_definitions(privbox-run PRIVATE ASMJIT_STATIC ASMJIT_BUILD_RELEASE ASMJIT_NO_BUILDER
  ASMJIT_NO_COMPILER ASMJIT_NO_FOREIGN ASMJIT_NO_JIT ASMJIT_NO_LOGGING ASMJIT_NO_TEXT
  ASMJIT_NO_VALIDATION ASMJIT_NO_INTROSPECTION)
add_dependencies(privbox-run privbox-batch)
set_target_properties(privbox-run PROPERTIES CXX_VISIBILITY_PRESET hidden)
target_link_libraries(privbox-run PRIVATE privbox::Zydis privbox::Boost.Context)
target_link_options(privbox-run PRIVATE -Wl,-z,now,-z,defs,-Bsymbolic-functions)
