# SPDX-License-Identifier: MIT
# The launcher runs before every confined program, so it loads as little as it can.
add_executable(privbox-confine launcher.cpp)
target_compile_options(privbox-confine PRIVATE -fno-exceptions)
target_link_libraries(privbox-confine PRIVATE privbox::Zydis)
target_link_options(privbox-confine PRIVATE -pie -static-libstdc++ -static-libgcc
  -Wl,-z,now,--as-needed)
set_target_properties(privbox-confine PROPERTIES POSITION_INDEPENDENT_CODE ON
  RUNTIME_OUTPUT_DIRECTORY ${CMAKE_LIBRARY_OUTPUT_DIRECTORY})
