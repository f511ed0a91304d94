# SPDX-License-Identifier: MIT
option(PRIVBOX_SERVERS "Fetch and build memcached and Redis, stock and boxed" OFF)
if(NOT PRIVBOX_SERVERS)
  return()
endif()

set(builder ${CMAKE_CURRENT_SOURCE_DIR}/build-server)
set(libraries $<TARGET_FILE:privbox::c>)
foreach(dependency IN LISTS PRIVBOX_DEPENDENCIES)
  list(APPEND libraries $<TARGET_LINKER_FILE:${dependency}>)
endforeach()

# Adds the targets PROGRAM-stock and PROGRAM-privbox, built from integrations/NAME.
function(privbox_server name program)
  set(here ${CMAKE_CURRENT_SOURCE_DIR}/${name})
  set(output ${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/${program})
  add_custom_command(OUTPUT ${output}-stock
    COMMAND ${builder} ${name} stock ${PROJECT_BINARY_DIR}
    DEPENDS ${here}/recipe.sh
    COMMENT "Building ${program}-stock" VERBATIM)
  add_custom_command(OUTPUT ${output}-privbox
    COMMAND ${builder} ${name} privbox ${PROJECT_BINARY_DIR} ${libraries}
    DEPENDS ${output}-stock privbox_c ${here}/privbox.patch ${here}/privbox_loop.c
      ${here}/privbox_loop.h ${PROJECT_SOURCE_DIR}/include/privbox.h
      ${PROJECT_SOURCE_DIR}/include/privbox/batch.h
    COMMENT "Building ${program}-privbox" VERBATIM)
  add_custom_target(${program}-stock ALL DEPENDS ${output}-stock)
  add_custom_target(${program}-privbox ALL DEPENDS ${output}-privbox)
  add_dependencies(${program}-privbox ${program}-stock)
endfunction()

privbox_server(memcached memcached)
privbox_server(redis redis-server)
