# SPDX-License-Identifier: MIT
option(PRIVBOX_SERVERS "Fetch and build the servers, stock and boxed" OFF)
if(NOT PRIVBOX_SERVERS)
  return()
endif()

set(builder ${CMAKE_CURRENT_SOURCE_DIR}/build-server)
set(libraries $<TARGET_FILE:privbox::c>)
foreach(dependency IN LISTS PRIVBOX_DEPENDENCIES)
  list(APPEND libraries $<TARGET_LINKER_FILE:${dependency}>)
endforeach()

# Adds the targets PROGRAM-stock and PROGRAM-privbox for a row of servers.txt.
function(privbox_server name version family patch program built)
  set(here ${CMAKE_CURRENT_SOURCE_DIR}/${family})
  set(output ${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/${program})
  add_custom_command(OUTPUT ${output}-stock
    COMMAND ${builder} ${name} stock ${PROJECT_BINARY_DIR}
    DEPENDS ${here}/recipe.sh
    COMMENT "Building ${program}-stock" VERBATIM)
  add_custom_command(OUTPUT ${output}-privbox
    COMMAND ${builder} ${name} privbox ${PROJECT_BINARY_DIR} ${libraries}
    DEPENDS ${output}-stock privbox_c ${here}/${patch} ${here}/privbox_loop.c
      ${here}/privbox_loop.h ${PROJECT_SOURCE_DIR}/include/privbox.h
      ${PROJECT_SOURCE_DIR}/include/privbox/batch.h
    COMMENT "Building ${program}-privbox" VERBATIM)
  set(all "")
  if(built STREQUAL "all")
    set(all ALL)
  endif()
  add_custom_target(${program}-stock ${all} DEPENDS ${output}-stock)
  add_custom_target(${program}-privbox ${all} DEPENDS ${output}-privbox)
  add_dependencies(${program}-privbox ${program}-stock)
endfunction()

set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS servers.txt)
file(STRINGS servers.txt rows REGEX "^[a-z]")
foreach(row IN LISTS rows)
  separate_arguments(row)
  privbox_server(${row})
endforeach()
