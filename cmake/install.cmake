# SPDX-License-Identifier: MIT
# `cmake --install`: the headers, the C library and the command line.
include(CMakePackageConfigHelpers)

set(package_directory ${CMAKE_INSTALL_LIBDIR}/cmake/privbox)

install(DIRECTORY include base batch jit domain DESTINATION ${PRIVBOX_INSTALL_TREE}
  PATTERN *.cpp EXCLUDE)
install(DIRECTORY kernel/abi kernel/verifier DESTINATION ${PRIVBOX_INSTALL_TREE}/kernel
  PATTERN allowlist EXCLUDE)
install(TARGETS privbox privbox_c privbox_compiled privbox_module privbox_batch EXPORT privbox)
install(TARGETS privbox_vault privbox_vault_runtime privbox_vault_translator EXPORT privbox
  RUNTIME DESTINATION ${CMAKE_INSTALL_LIBDIR}/privbox)
install(FILES cmake/vault.cmake DESTINATION ${package_directory})
if(TARGET privbox_provider)
  install(TARGETS privbox_provider DESTINATION ${CMAKE_INSTALL_LIBDIR}/ossl-modules)
  install(PROGRAMS integrations/nginx/privbox-key-stub TYPE BIN)
  configure_file(cmake/install_vault_settings.cmake.in install_vault_settings.cmake @ONLY)
  install(SCRIPT ${PROJECT_BINARY_DIR}/install_vault_settings.cmake)
endif()
install(TARGETS privbox_cli)
install(TARGETS privbox-run privbox-batch privbox-confine
  DESTINATION ${CMAKE_INSTALL_LIBDIR}/privbox)
install(DIRECTORY docs LICENSES DESTINATION ${CMAKE_INSTALL_DOCDIR})
install(FILES README.md CHANGELOG.md CONTRIBUTING.md LICENSE DESTINATION ${CMAKE_INSTALL_DOCDIR})
include(cmake/man_page.cmake)

install(EXPORT privbox NAMESPACE privbox:: FILE targets.cmake DESTINATION ${package_directory})
write_basic_package_version_file(privbox-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES cmake/privbox-config.cmake cmake/dependencies.cmake
  ${PROJECT_BINARY_DIR}/privbox-config-version.cmake DESTINATION ${package_directory})

file(RELATIVE_PATH PRIVBOX_PC_TO_PREFIX /${CMAKE_INSTALL_LIBDIR}/pkgconfig /)
foreach(file IN ITEMS privbox.pc privbox-module.pc)
  configure_file(cmake/${file}.in ${file} @ONLY)
  install(FILES ${PROJECT_BINARY_DIR}/${file} DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
endforeach()

install(DIRECTORY deploy/ DESTINATION ${CMAKE_INSTALL_DATADIR}/privbox
  PATTERN privbox-vault.conf.in EXCLUDE)

# `cpack` puts the same files in a .deb.
set(CPACK_GENERATOR DEB)
set(CPACK_SOURCE_GENERATOR "")
set(CPACK_PACKAGE_CONTACT Privbox)
set(CPACK_PACKAGE_DIRECTORY ${PROJECT_BINARY_DIR})
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "Run a function verified and sandboxed in ring 0")
set(CPACK_DEBIAN_PACKAGE_DESCRIPTION
  "The headers, the static libraries and the privbox command. Programs that use them run
natively on a kernel without the Privbox patch.")
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION libdevel)
set(CPACK_DEBIAN_PACKAGE_DEPENDS
  "libboost-context-dev, liburing-dev, libzycore-dev, libzydis-dev")
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
include(CPack)
