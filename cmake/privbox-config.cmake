# SPDX-License-Identifier: MIT
include(${CMAKE_CURRENT_LIST_DIR}/dependencies.cmake)
if(PRIVBOX_MISSING)
  set(privbox_FOUND FALSE)
  set(privbox_NOT_FOUND_MESSAGE "${PRIVBOX_MISSING}")
  return()
endif()
include(${CMAKE_CURRENT_LIST_DIR}/targets.cmake)
include(${CMAKE_CURRENT_LIST_DIR}/vault.cmake)
