# SPDX-License-Identifier: MIT
find_package(CLI11 REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(libdw REQUIRED IMPORTED_TARGET libdw libelf)
include(GNUInstallDirs)
add_subdirectory(preload)
add_subdirectory(batch)
add_subdirectory(../domain/confine confine)

add_executable(privbox_cli main.cpp doctor.cpp launch.cpp run.cpp status.cpp verify.cpp
  blind_spots.cpp child.cpp confine.cpp explain.cpp symbols.cpp explain/boxed_code.cpp
  explain/disassembly.cpp explain/print.cpp
  explain/record.cpp explain/report.cpp profile.cpp profile/loops.cpp profile/print.cpp)
add_executable(privbox-prices prices.cpp)
add_dependencies(privbox_cli privbox-confine privbox-prices)
set_target_properties(privbox_cli PROPERTIES OUTPUT_NAME privbox)
target_include_directories(privbox_cli PRIVATE ${PROJECT_SOURCE_DIR}/include)
target_compile_definitions(privbox_cli PRIVATE PRIVBOX_VERSION="${PROJECT_VERSION}"
  PRIVBOX_LIBRARY_DIRECTORY="${CMAKE_INSTALL_LIBDIR}/privbox")
# Nothing here is hot, and optimising CLI11 takes most of the build.
target_compile_options(privbox_cli PRIVATE -O1)
target_link_libraries(privbox_cli PRIVATE CLI11::CLI11 privbox::Zydis privbox::uring PkgConfig::libdw)
