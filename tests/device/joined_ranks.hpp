// Runs three ranks on the stand-in that join by themselves, so that no supervisor ends the
// survivors of a failure.
#pragma once

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>

#include "support/command.hpp"
#include "support/on_device.hpp"

namespace cohort::test {

/// Returns each process's status as a shell gives it. The one at `last` is killed if it has
/// stopped.
inline std::vector<int> run_forked(int count, const std::function<void(int)>& body, int last) {
  std::fflush(nullptr);
  std::vector<pid_t> pids;
  for (int rank = 0; rank < count; ++rank) {
    if (pids.emplace_back(::fork()) != 0) continue;
    ::prctl(PR_SET_PDEATHSIG, SIGKILL);
    ::alarm(60);
    const bool had_failed = testing::Test::HasFailure();
    EXPECT_NO_THROW(body(rank));
    std::fflush(nullptr);
    ::_exit(testing::Test::HasFailure() && !had_failed ? 1 : 0);
  }
  std::vector<int> statuses(count);
  for (int turn = 1; turn <= count; ++turn) {
    const int rank = (last + turn) % count;
    int status = 0;
    while (::waitpid(pids[rank], &status, WUNTRACED) > 0 && WIFSTOPPED(status))
      ::kill(pids[rank], SIGKILL);
    statuses[rank] = WIFSIGNALED(status) ? 128 + WTERMSIG(status) : WEXITSTATUS(status);
  }
  return statuses;
}

inline void become_rank(int rank, int port) {
  for (const auto& [name, value] :
       rank_variables(rank, 3, port, {{"LOCAL_RANK", std::to_string(rank)}})) {
    ::setenv(name.c_str(), value.c_str(), 1);
  }
}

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
