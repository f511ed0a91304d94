# SPDX-License-Identifier: MIT
# A user's project: a program that tags nothing, a library that it links and one that it loads.
cmake_minimum_required(VERSION 3.21)
project(modules C CXX)
find_package(privbox REQUIRED)
add_compile_options(-Wall -Wextra -Werror)

add_library(linked SHARED linked.cpp)
add_library(plugin MODULE plugin.c)
foreach(library IN ITEMS linked plugin)
  target_link_libraries(${library} PRIVATE privbox::module)
  target_link_options(${library} PRIVATE LINKER:-z,defs,--as-needed)
endforeach()

add_executable(host host.c)
target_link_libraries(host PRIVATE linked privbox::c)
add_executable(idle-host idle_host.c)
target_link_libraries(idle-host PRIVATE privbox::c)
add_executable(bare-host host.c)
target_link_libraries(bare-host PRIVATE linked)
