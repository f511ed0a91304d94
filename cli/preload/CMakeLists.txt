# SPDX-License-Identifier: MIT
# The library that `privbox run` preloads.
set_source_files_properties(hot_threads.cpp PROPERTIES COMPILE_DEFINITIONS PRIVBOX_COMPILED)

# A preloaded library must bring no other into the program, and export no name that it does not mean
# to hide: either would displace what a plug-in brings.
add_library(privbox_preloaded STATIC unwinding.cpp zydis.cpp)
set_target_properties(privbox_preloaded PROPERTIES POSITION_INDEPENDENT_CODE ON)
target_include_directories(privbox_preloaded SYSTEM
  PUBLIC ${PRIVBOX_Zydis_INCLUDE} ${PRIVBOX_Zycore_INCLUDE})
target_compile_definitions(privbox_preloaded PUBLIC ZYDIS_STATIC_BUILD)
target_link_options(privbox_preloaded INTERFACE -static-libstdc++ -static-libgcc
  -Wl,-z,now,-z,defs,--as-needed,--exclude-libs,ALL
  -Wl,--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map
  -Wl,--wrap=__gxx_personality_v0,--wrap=_Unwind_Resume,--undefined=__wrap__Unwind_Resume)

find_library(PRIVBOX_Boost.Context_ARCHIVE libboost_context.a REQUIRED)
add_library(privbox-run MODULE start.cpp exec.cpp hot_threads.cpp sampler.cpp)
target_include_directories(privbox-run PRIVATE ${PROJECT_SOURCE_DIR}/include)
target_include_directories(privbox-run SYSTEM PRIVATE ${PRIVBOX_Boost.Context_INCLUDE})
add_dependencies(privbox-run privbox-batch)
set_target_properties(privbox-run PROPERTIES CXX_VISIBILITY_PRESET hidden)
target_link_libraries(privbox-run PRIVATE privbox_preloaded ${PRIVBOX_Boost.Context_ARCHIVE})
target_link_options(privbox-run PRIVATE -Wl,-Bsymbolic-functions)
