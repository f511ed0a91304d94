# SPDX-License-Identifier: MIT
add_executable(batch_tests boxed_test.cpp main.cpp pacing_test.cpp property_test.cpp reads_test.cpp
  writes_test.cpp)
target_link_libraries(batch_tests PRIVATE privbox::compiled privbox::batch GTest::gtest)

# A process has one back end, so each has its own runs.
function(batch_test name filter)
  foreach(back_end IN ITEMS calls uring)
    add_test(NAME batch.${name}.${back_end} COMMAND batch_tests --gtest_filter=${filter})
    set_tests_properties(batch.${name}.${back_end} PROPERTIES TIMEOUT 600 SKIP_RETURN_CODE 77
      ENVIRONMENT "PRIVBOX_BATCH=${back_end};${ARGN}")
  endforeach()
endfunction()

batch_test(hazards On/*:Pacing.* PRIVBOX_BATCH_LEAST=1)
batch_test(property Property.*)
batch_test(property.always Property.* PRIVBOX_BATCH_LEAST=1)
batch_test(boxed Boxed.* PRIVBOX_BATCH_LEAST=1 PRIVBOX_MODE=user)
privbox_guest_test(batch.boxed env PRIVBOX_MODE=kernel PRIVBOX_BATCH_LEAST=1 sh -ec
  "PRIVBOX_BATCH=auto \"$@\" && PRIVBOX_BATCH=calls \"$@\" && PRIVBOX_BATCH=uring \"$@\""
  sh $<TARGET_FILE:batch_tests> --gtest_filter=Boxed.*)

add_executable(batch_subject subject.c)
target_link_libraries(batch_subject PRIVATE privbox::c privbox::batch seccomp)

find_program(PRIVBOX_PYTHON python3 HINTS /usr/bin REQUIRED)
foreach(class IN ITEMS Calls Uring)
  string(TOLOWER batch.programs.${class} name)
  add_test(NAME ${name}
    COMMAND ${PRIVBOX_PYTHON} -B ${CMAKE_CURRENT_SOURCE_DIR}/test_programs.py --verbose ${class})
  set_tests_properties(${name} PROPERTIES SKIP_REGULAR_EXPRESSION "\nOK \\(skipped=" ENVIRONMENT
    "PYTHONPATH=${PROJECT_SOURCE_DIR}/tools/lib;PRIVBOX_BUILD_DIR=${PROJECT_BINARY_DIR}")
endforeach()
