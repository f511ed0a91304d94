# SPDX-License-Identifier: MIT
privbox_add_vault(passwords inside.cpp)

add_executable(example-vault main.cpp)
target_link_libraries(example-vault PRIVATE passwords)

add_executable(example-all-three all_three.cpp)
target_link_libraries(example-all-three PRIVATE passwords privbox::compiled)

if(TARGET privbox_provider)
  find_package(OpenSSL REQUIRED)
  add_executable(example-leaky-server leaky_server.c)
  target_link_libraries(example-leaky-server PRIVATE OpenSSL::SSL)
  add_dependencies(example-leaky-server privbox_provider)
endif()
