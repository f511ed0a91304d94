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

privbox_python_cases(batch.programs.calls test_programs.py Calls)
privbox_python_cases(batch.programs.uring test_programs.py Uring)
