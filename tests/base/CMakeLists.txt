# SPDX-License-Identifier: MIT
add_executable(prices_test prices_test.cpp)
target_compile_options(prices_test PRIVATE -O0)
target_link_libraries(prices_test PRIVATE GTest::gtest_main)
add_test(NAME base.prices COMMAND prices_test)
