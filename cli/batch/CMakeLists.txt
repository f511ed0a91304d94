# SPDX-License-Identifier: MIT
# The library that `privbox run --batch` preloads. It has its own copy of liburing, so that a shared
# one in the process is the program's, and is noticed.
find_library(PRIVBOX_uring_ARCHIVE liburing.a REQUIRED)
add_library(privbox-batch MODULE bypasses.cpp filters.cpp forward.cpp lifetime.cpp processes.cpp
  signals.cpp sockets.cpp waits.cpp watchdog.cpp)
set_target_properties(privbox-batch PROPERTIES CXX_VISIBILITY_PRESET hidden)
target_include_directories(privbox-batch PRIVATE ${PROJECT_SOURCE_DIR}/include)
target_include_directories(privbox-batch SYSTEM PRIVATE ${PRIVBOX_uring_INCLUDE})
target_link_libraries(privbox-batch PRIVATE ${PRIVBOX_uring_ARCHIVE} privbox_preloaded)
