# SPDX-License-Identifier: MIT
privbox_add_vault(passwords inside.cpp)

add_executable(example-vault main.cpp)
target_link_libraries(example-vault PRIVATE passwords)
