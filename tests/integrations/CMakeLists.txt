# SPDX-License-Identifier: MIT
if(NOT PRIVBOX_SERVERS)
  return()
endif()

privbox_python_files(integrations)

function(privbox_suite_test server mode batch)
  set(name suite.${server}.${mode}.${batch})
  privbox_python_test(${name} -m harness.suites.run ${server} --quick --mode ${mode} --batch ${batch})
  # They run several units at once, and some of their tests depend on timing.
  set_tests_properties(${name} PROPERTIES PROCESSORS 2)
  if(mode STREQUAL kernel)
    set_tests_properties(${name} PROPERTIES LABELS guest)
  endif()
endfunction()

foreach(server IN ITEMS memcached redis)
  # A host without io_uring skips the second, and still tests the box.
  privbox_suite_test(${server} user calls)
  privbox_suite_test(${server} off uring)
endforeach()
# The guest is slow, so there each back end has one server.
privbox_suite_test(memcached kernel uring)
privbox_suite_test(redis kernel calls)
