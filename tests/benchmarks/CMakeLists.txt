# SPDX-License-Identifier: MIT
if(PRIVBOX_SERVERS)
  privbox_python_files(benchmarks)
endif()

if(TARGET bench_load)
  add_executable(bench_statistics_test bench_statistics_test.cpp)
  target_link_libraries(bench_statistics_test PRIVATE bench_load GTest::gtest_main)
  add_test(NAME benchmarks.statistics COMMAND bench_statistics_test)
endif()
