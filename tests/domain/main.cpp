// SPDX-License-Identifier: MIT
// The program counts as skipped only if every test was.
#include <gtest/gtest.h>

int main(int count, char** words) {
  constexpr int kSkipped = 77;
  testing::InitGoogleTest(&count, words);
  if (RUN_ALL_TESTS() != 0) return 1;
  const testing::UnitTest& tests = *testing::UnitTest::GetInstance();
  return tests.skipped_test_count() != 0 && tests.successful_test_count() == 0 ? kSkipped : 0;
}
