# SPDX-License-Identifier: MIT
# Makes privbox.1 from docs/cli.md, so that the reference is written once.
find_program(PRIVBOX_LOWDOWN lowdown)
if(NOT PRIVBOX_LOWDOWN)
  message(WARNING "Without lowdown there is no man page. On Debian: apt-get install lowdown")
  return()
endif()

set(reference ${PROJECT_SOURCE_DIR}/docs/cli.md)
set(reshape ${CMAKE_CURRENT_LIST_DIR}/man_page.sed)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${reference} ${reshape})
execute_process(
  COMMAND sed -E -f ${reshape} ${reference}
  COMMAND ${PRIVBOX_LOWDOWN} -s -Tman --out-no-smarty -M title=PRIVBOX -M section=1
    -M "source=Privbox ${PROJECT_VERSION}"
  # Names are bold, and are neither hyphenated nor spread out.
  COMMAND sed -e "s/\\\\fC/\\\\fB/g" -e "/^\\.TH/i .nr HY 0" -e "/^\\.TH/a .nh\\n.ad l"
  OUTPUT_FILE ${PROJECT_BINARY_DIR}/privbox.1
  COMMAND_ERROR_IS_FATAL ANY)
install(FILES ${PROJECT_BINARY_DIR}/privbox.1 DESTINATION ${CMAKE_INSTALL_MANDIR}/man1)
