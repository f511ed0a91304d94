# SPDX-License-Identifier: MIT
add_executable(example-hello hello.cpp)
target_link_libraries(example-hello PRIVATE privbox::privbox)
add_subdirectory(vault)
