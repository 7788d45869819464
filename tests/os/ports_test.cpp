// The ports that the tests give their jobs, which must differ for tests to run side by side.
#include <gtest/gtest.h>

#include <set>

#include "support/command.hpp"

namespace cohort::test {
namespace {

// Without claims, this many draws would nearly always hold a port twice.
TEST(FreePort, IsNotGivenTwiceThoughNobodyHasBoundIt) {
  std::set<int> ports;
  for (int draw = 0; draw < 500; ++draw) EXPECT_TRUE(ports.insert(free_port()).second);
}

}  // namespace
}  // namespace cohort::test
