// Runs three ranks on the stand-in that join by themselves, so that no supervisor ends the
// survivors of a failure.
#pragma once

#include <csignal>

#include "support/command.hpp"
#include "support/forked_ranks.hpp"
#include "support/on_device.hpp"

namespace cohort::test {

/// Each survivor of `body` must get an `E` about `culprit`, and then pass `afterwards`.
template <class E>
void expect_failure(
    int culprit, const testing::Matcher<std::string>& message, const std::function<void(int)>& body,
    const std::function<void()>& afterwards = [] {}) {
  const int port = free_port();
  const auto join = [&](int rank) {
    become_rank(rank, port);
    try {
      initialize("nccl");
      body(rank);
      finalize();
      ADD_FAILURE() << "rank " << rank << " got no error";
    } catch (const E& error) {
      EXPECT_THAT(error.what(), message);
      EXPECT_TRUE(culprit < 0 || error.rank() == culprit) << error.rank() << error.what();
    }
    finalize();
    EXPECT_EQ(standin::counters().communicators, 0);
    afterwards();
  };
  const std::vector<int> statuses = run_forked(3, join, culprit);
  for (int rank = 0; rank < 3; ++rank) {
    const bool was_killed = rank == culprit && statuses[rank] == 128 + SIGKILL;
    EXPECT_TRUE(statuses[rank] == 0 || was_killed) << "rank " << rank << ": " << statuses[rank];
  }
}

}  // namespace cohort::test
