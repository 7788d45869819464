// Elastic jobs on one machine, under `cohort run` and with plain variables.
#include <csignal>

#include "elastic/held_job.hpp"

namespace cohort::test {
namespace {

class ElasticRun : public HeldJob {};

TEST_F(ElasticRun, ReplacesDeadWorkersUpToTheLimit) {
  Process& run =
      start({program("cohort"), "run", "-n", "3", "--min-ranks", "2", "--replace-ranks=2"}, "shm");
  for (const int victim : {0, 2, 0}) ::kill(await_generation(3)[victim].pid, SIGKILL);
  await_generation(2);
  release();
  EXPECT_THAT(run.output(), HasSubstr("was killed by SIGKILL; starting replacement 2 of 2"));
  expect_success(run, 2);
}

TEST_F(ElasticRun, SigtermToTheOnlyNodeEndsTheJobAtACommit) {
  Process& run = start({program("cohort"), "run", "-n", "2", "--min-np", "1"}, "shm");
  await_generation(2);
  ::kill(run.pid(), SIGTERM);
  EXPECT_THAT(finish(run, 128 + SIGTERM), HasSubstr("asked to leave, since min_ranks is 1"));
}

TEST_F(ElasticRun, SigtermLetsRanksUnderAWrapperScriptComeToThatCommit) {
  Process& run = start(
      {program("cohort"), "run", "-n", "2", "--min-ranks=1", "sh", "-c", R"("$@"; exit $?)", "sh"},
      "shm");
  await_generation(2);
  ::kill(run.pid(), SIGTERM);
  EXPECT_EQ(occurrences(finish(run, 128 + SIGTERM), "main caught cohort: the job cannot"), 2);
}

TEST_F(ElasticRun, ASecondScopeAfterALossIsRefusedAtOnce) {
  Process& run =
      start({program("cohort"), "run", "-n", "2", "--min-ranks=1"}, "shm", {}, {"scopes=2"});
  ::kill(await_generation(2)[1].pid, SIGKILL);
  await_generation(1);
  release();
  EXPECT_THAT(finish(run, 1),
              HasSubstr("cannot open another scope: its elastic job has regrouped"));
}

TEST_F(ElasticRun, AWorkerThatDiesBeforeTheJobHasStartedIsReplaced) {
  const TempDir marks;
  const std::string die_once = R"([ "$RANK" = 0 ] && mkdir "$0/died" && kill -KILL $$; exec "$@")";
  Process& run = start({program("cohort"), "run", "-n", "2", "--min-ranks=2", "--replace-ranks=1",
                        "sh", "-c", die_once, marks.path()},
                       "shm");
  EXPECT_EQ(await_generation(2)[0].generation, 0);
  release();
  expect_success(run, 2);
}

class ElasticVariables : public HeldJob {
 protected:
  Process& start_rank(int rank, int size, Environment more = {}, const Words& arguments = {}) {
    more.insert({{"COHORT_MIN_RANKS", "1"}, {"COHORT_STARTUP_TIMEOUT", "60"}});
    return start({}, "auto", rank_variables(rank, size, port, more), arguments);
  }

  std::vector<Process*> start_ranks(int size, const Environment& more = {},
                                    const Words& arguments = {}) {
    std::vector<Process*> ranks(size);
    for (int rank = 0; rank < size; ++rank) ranks[rank] = &start_rank(rank, size, more, arguments);
    await_generation(size);
    return ranks;
  }
};

TEST_F(ElasticVariables, AFounderOfOneJoinsAgainInsteadOfStartingASecondJob) {
  const pid_t founder = start_rank(0, 1).pid();
  Process& second = start_rank(1, 2);
  await_generation(2);
  ::kill(founder, SIGKILL);
  await_generation(1);
  Process& again = start_rank(0, 1);
  await_generation(2);
  release();
  for (Process* rank : {&second, &again}) expect_success(*rank, 2);
}

TEST_F(ElasticVariables, RankZeroDiesAndJoinsAgainWithTheSameVariables) {
  const auto ranks = start_ranks(3);
  ::kill(ranks[0]->pid(), SIGKILL);
  await_generation(2);
  Process& again = start_rank(0, 3);
  EXPECT_EQ(await_generation(3)[2].pid, again.pid());
  release();
  for (Process* process : {ranks[1], ranks[2], &again}) expect_success(*process, 3);
}

TEST_F(ElasticVariables, SigtermMakesARankLeaveWithNoStepRepeated) {
  const auto ranks = start_ranks(3);
  ::kill(ranks[0]->pid(), SIGTERM);
  EXPECT_THAT(finish(*ranks[0]), HasSubstr("rank 0 has left its job"));
  await_generation(2);
  release();
  for (const int rank : {1, 2})
    EXPECT_THAT(finish(*ranks[rank]), HasSubstr("has repeated 0 steps"));
}

TEST_F(ElasticVariables, AStoppedRankIsDroppedAndCannotDisturbTheJobWhenItWakes) {
  const auto ranks = start_ranks(4, {{"COHORT_TIMEOUT", "2"}});
  ::kill(ranks[0]->pid(), SIGSTOP);
  await_generation(3);
  ::kill(ranks[0]->pid(), SIGCONT);
  EXPECT_THAT(finish(*ranks[0], 1), HasSubstr("rank 0 has been dropped from its job"));

  // This one wakes when the others have ended, so that all of them look dead.
  ::kill(ranks[3]->pid(), SIGSTOP);
  EXPECT_EQ(await_generation(2)[0].generation, 2);
  release();
  for (const int rank : {1, 2}) expect_success(*ranks[rank], 2);
  ::kill(ranks[3]->pid(), SIGCONT);
  EXPECT_THAT(finish(*ranks[3], 1), HasSubstr("rank 2 has been dropped from its job"));
}

TEST_F(ElasticVariables, AChildThatARankHasForkedDoesNotHideItsDeath) {
  const auto ranks = start_ranks(2, {}, {"fork=1"});
  ::kill(ranks[0]->pid(), SIGKILL);
  await_generation(1);
  EXPECT_EQ(ranks[0]->descendants().size(), 1U) << "the job has waited for the child";
  release();
  EXPECT_TRUE(ranks[1]->wait_for_output("run has returned 1 right results"));
}

TEST_F(ElasticVariables, ANewcomerThatDoesNotFitIsRefusedAndTheJobGoesOn) {
  const auto ranks = start_ranks(2, {{"COHORT_TOKEN", "ours"}});
  EXPECT_THAT(finish(start_rank(2, 3, {{"COHORT_TOKEN", "theirs"}}), 1), HasSubstr("COHORT_TOKEN"));
  EXPECT_THAT(finish(start_rank(2, 3, {{"COHORT_TOKEN", "ours"}, {"COHORT_CHECKS", "off"}}), 1),
              HasSubstr("differ in their settings"));
  EXPECT_THAT(finish(start_rank(2, 3, {{"COHORT_TOKEN", "ours"}}, {"weights=500"}), 1),
              ContainsRegex("differ in what they track.*1000 float32.*500 float32"));
  release();
  for (Process* rank : ranks) expect_success(*rank, 2);
  EXPECT_EQ(entries_in(output()).size(), 2U);
}

TEST_F(ElasticVariables, MistakesAtStartUpAreNamed) {
  Process& first = start_rank(0, 2);
  Process& second = start_rank(1, 3);
  for (Process* rank : {&first, &second})
    EXPECT_THAT(finish(*rank, 1), HasSubstr("rank 0 has 2 and rank 1 has 3"));
  EXPECT_THAT(finish(start_rank(0, 3, {{"COHORT_STARTUP_TIMEOUT", "300ms"}}), 1),
              HasSubstr("timed out after 0.3 s, waiting for rank 1 and rank 2"));
}

}  // namespace
}  // namespace cohort::test
