# SPDX-License-Identifier: MIT
add_executable(example-hello hello.cpp)
target_link_libraries(example-hello PRIVATE privbox::privbox)
add_subdirectory(vault)
add_executable(example-domain domain.cpp)
target_link_libraries(example-domain PRIVATE privbox::compiled)
