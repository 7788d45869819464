// Forks ranks that join their job by themselves, so that no supervisor ends the survivors of a
// failure.
#pragma once

#include <gtest/gtest.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>

#include "support/command.hpp"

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

/// Makes this process one of three ranks on loopback.
inline void become_rank(int rank, int port) {
  for (const auto& [name, value] :
       rank_variables(rank, 3, port, {{"LOCAL_RANK", std::to_string(rank)}})) {
    ::setenv(name.c_str(), value.c_str(), 1);
  }
}

}  // namespace cohort::test
