# SPDX-License-Identifier: MIT
add_library(domain_plugin MODULE plugin.c)
target_link_options(domain_plugin PRIVATE -Wl,-z,lazy)

add_executable(domain_tests callback_test.cpp code_test.cpp domain_test.cpp files_test.cpp
  filter_test.cpp heap_test.cpp host_test.cpp library_test.cpp own_calls_test.cpp signal_test.cpp)
target_link_libraries(domain_tests PRIVATE privbox::compiled)
foreach(place RANGE 3)
  add_library(domain_among_code_${place} MODULE among_code.c)
  target_compile_definitions(domain_among_code_${place} PRIVATE PLACE=${place})
  add_dependencies(domain_tests domain_among_code_${place})
endforeach()

add_library(domain_beside_code MODULE beside_code.c)
target_link_options(domain_beside_code PRIVATE -Wl,-z,noseparate-code)

add_library(domain_own_calls MODULE own_calls.c)
add_library(domain_unhookable MODULE own_calls.c)
target_compile_definitions(domain_unhookable PRIVATE UNHOOKABLE)
add_dependencies(domain_tests domain_own_calls domain_unhookable)

# With a copy of the monitor whose defences can be turned off. No other target has one.
file(GLOB_RECURSE monitor CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/domain/*.?pp)
set(weakened ${CMAKE_CURRENT_BINARY_DIR}/weakened)
add_custom_command(OUTPUT ${weakened}/domain/privbox_domain.cpp DEPENDS weaken.py ${monitor}
  COMMAND ${PRIVBOX_PYTHON} ${CMAKE_CURRENT_SOURCE_DIR}/weaken.py ${PROJECT_SOURCE_DIR} ${weakened})
add_executable(bypass_tests bypass_code_test.cpp bypass_memory_test.cpp bypass_process_test.cpp
  ${weakened}/domain/privbox_domain.cpp)
target_include_directories(bypass_tests PRIVATE ${PROJECT_SOURCE_DIR}/include .)
target_compile_definitions(bypass_tests PRIVATE PRIVBOX_COMPILED)
target_link_libraries(bypass_tests PRIVATE privbox::Zydis)

add_library(domain_test_main OBJECT main.cpp)
target_link_libraries(domain_test_main PUBLIC GTest::gtest)

foreach(target IN ITEMS domain_tests bypass_tests)
  target_compile_definitions(${target} PRIVATE PLUGIN="$<TARGET_FILE:domain_plugin>")
  target_compile_options(${target} PRIVATE -O1)
  target_link_libraries(${target} PRIVATE domain_test_main)
  add_dependencies(${target} domain_plugin domain_beside_code)
  add_test(NAME domain.${target} COMMAND ${target})
  set_tests_properties(domain.${target} PROPERTIES TIMEOUT 300 SKIP_RETURN_CODE 77)
endforeach()

add_executable(domain_with_box with_box.cpp)
target_link_libraries(domain_with_box PRIVATE privbox::privbox)
target_compile_options(domain_with_box PRIVATE -O0)
add_executable(domain_from_c from_c.c)
target_link_libraries(domain_from_c PRIVATE privbox::c)
add_executable(domain_confined confined.c)
add_executable(domain_like_linux like_linux.c)
add_executable(domain_static like_linux.c)
target_link_options(domain_static PRIVATE -static)

privbox_python_cases(domain.programs test_programs.py Library Confine)
foreach(case IN ITEMS delegate dispatch without_keys)
  privbox_python_cases(domain.guest.${case} test_programs.py Guest.test_${case})
  set_tests_properties(domain.guest.${case} PROPERTIES LABELS guest)
endforeach()
