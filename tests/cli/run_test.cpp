// cohort run.
#include <fmt/format.h>

#include <csignal>
#include <set>

#include "os/socket.hpp"
#include "support/launching.hpp"

namespace cohort::test {
namespace {

TEST(Run, StartsAJobAndChoosesWhatAutoMeans) {
  expect_job(run_command(shell("cohort run -n 3 -- launch_probe auto")), "shm", {0, 0, 0});
  SKIP_UNLESS(has_backend("gloo"), "the gloo backend");
  expect_job(run_command(shell("cohort run -n 2 --backend gloo launch_probe auto")), "gloo",
             {0, 0});
}

TEST(Run, TakesTorchrunsFlagsInBothSpellingsAndSetsItsVariables) {
  const std::string show =
      "echo $RANK $WORLD_SIZE $LOCAL_RANK $LOCAL_WORLD_SIZE $GROUP_RANK $GROUP_WORLD_SIZE "
      "$MASTER_ADDR $MASTER_PORT $TORCHELASTIC_MAX_RESTARTS $OMP_NUM_THREADS";
  const auto expected = UnorderedElementsAre("[rank 4] 4 6 0 2 2 3 head 1234 7 5",
                                             "[rank 5] 5 6 1 2 2 3 head 1234 7 5");
  for (const char* flags :
       {"--nproc-per-node 2 --nnodes 3 --node-rank 2 --master-addr head --master-port 1234 "
        "--max-restarts 7",
        "--nproc_per_node=2 --nnodes=3 --node_rank=2 --master_addr=head --master_port=1234 "
        "--max_restarts=7 --no_python"}) {
    EXPECT_THAT(lines_of(run_script(flags, show), {{"OMP_NUM_THREADS", "5"}}), expected);
  }
  EXPECT_THAT(lines_of(run_script("", show), {{"PET_NPROC_PER_NODE", "2"},
                                              {"PET_NNODES", "3"},
                                              {"PET_NODE_RANK", "2"},
                                              {"PET_MASTER_ADDR", "head"},
                                              {"PET_MASTER_PORT", "1234"},
                                              {"PET_MAX_RESTARTS", "7"},
                                              {"OMP_NUM_THREADS", "5"}}),
              expected);
}

TEST(Run, GivesEachOneNodeJobAFreshToken) {
  std::set<std::string> tokens;
  for (int job = 0; job < 2; ++job) {
    const Words lines = lines_of(run_script("-n 2 --no-prefix", "echo $COHORT_TOKEN"));
    ASSERT_THAT(lines, ElementsAre(testing::SizeIs(32), lines.at(0)));
    tokens.insert(lines[0]);
  }
  EXPECT_EQ(tokens.size(), 2U);
}

TEST(Run, PassesArgumentsUntouched) {
  const Words odd{"a b", "$HOME;`id`", "*",      "",   "[1,2]", "{}",  "%%",
                  "-n",  "--",         "--help", "++", "\"q\"", "info"};
  std::string expected;
  for (const std::string& word : odd) expected += '<' + word + '>';
  for (Words command : {Words{program("cohort"), "run", "--", "printf", "<%s>"},
                        Words{program("cohort"), "run", "-n", "1", "printf", "<%s>"}}) {
    command.insert(command.end(), odd.begin(), odd.end());
    EXPECT_EQ(run_command(command).output, "[rank 0] " + expected + '\n');
  }
}

TEST(Run, KeepsLinesWholeHoweverTheyAreWritten) {
  const Words lines = lines_of(run_script("-n 4", R"(
      for i in $(seq 200); do printf "<$RANK"; printf "$RANK" ; printf "$RANK>\n"; done
      head -c 300000 /dev/zero | tr '\0' $RANK; echo
      printf "unfinished $RANK" >&2)"));
  EXPECT_EQ(lines.size(), 4U * 202);
  for (const char rank : {'0', '1', '2', '3'}) {
    const auto count = [&](const std::string& text) {
      return std::count(lines.begin(), lines.end(), fmt::format("[rank {}] {}", rank, text));
    };
    EXPECT_EQ(count(fmt::format("<{0}{0}{0}>", rank)), 200);
    EXPECT_EQ(count(std::string(300000, rank)), 1);
    EXPECT_EQ(count(fmt::format("unfinished {}", rank)), 1);
  }
}

TEST(Run, KeepsOutputAndErrorsApart) {
  EXPECT_THAT(lines_of(shell("cohort run -- sh -c 'echo out; echo err >&2' 2>/dev/null")),
              ElementsAre("[rank 0] out"));
}

TEST(Run, GivesWorkersATerminalIfItHasOne) {
  SKIP_UNLESS(is_installed("script"), "the script command");
  const std::string ask = "cohort run -- sh -c 'test -t 1 && echo terminal || echo pipe'";
  EXPECT_EQ(run_command(shell("script -qec \"" + ask + "\" /dev/null")).output,
            "[rank 0] terminal\r\n");
  EXPECT_EQ(run_command(shell(ask)).output, "[rank 0] pipe\n");
}

TEST(Run, EndsWhenNobodyReadsItsOutput) {
  const Ended ended = run_command(shell("set -o pipefail; cohort run -n 2 -- yes | head -n 1"));
  EXPECT_EQ(ended.status, 128 + SIGPIPE) << ended.output;
}

TEST(Run, AddsEachRanksOutputToItsLog) {
  const TempDir folder;
  const auto logs = folder.path() / "new/logs";
  const Words command = run_script("-n 2 --log-dir " + logs.string(), "echo from $RANK >&2");
  EXPECT_THAT(lines_of(command), UnorderedElementsAre("[rank 0] from 0", "[rank 1] from 1"));
  lines_of(command);
  EXPECT_EQ(read_file(logs / "rank_0.log"), "from 0\nfrom 0\n");
  EXPECT_EQ(read_file(logs / "rank_1.log"), "from 1\nfrom 1\n");
}

TEST(Run, ExitsWithTheFirstFailuresStatusAndEndsTheRest) {
  const Ended exited = run_command(run_script("-n 3", "[ $RANK = 1 ] && exit 7; sleep 100 & wait"));
  EXPECT_EQ(exited.status, 7);
  EXPECT_THAT(exited.output, HasSubstr("rank 1"));
  const Ended killed = run_command(run_script("-n 2", "[ $RANK = 1 ] && kill -9 $$; sleep 100"));
  EXPECT_EQ(killed.status, 128 + SIGKILL);
  EXPECT_THAT(killed.output, HasSubstr("SIGKILL"));
  const Ended absent = run_command(shell("cohort run -n 2 --max-restarts 3 -- ./no-such-program"));
  EXPECT_EQ(absent.status, 127);
  EXPECT_THAT(absent.output, AllOf(HasSubstr("no-such-program"), Not(HasSubstr("restart"))));
}

TEST(Run, RestartsAllWorkersUpToTheLimit) {
  const TempDir folder;
  const Ended mended =
      run_command(shell("cohort run -n 3 --max-restarts 1 -- launch_probe shm fail_once=$MARK"),
                  {{"MARK", folder.path() / "failed"}});
  expect_job(mended, "shm", {0, 0, 0});
  EXPECT_THAT(mended.output, HasSubstr("restart 1 of 1"));
  const Ended hopeless =
      run_command(run_script("--max-restarts 2", "echo try $TORCHELASTIC_RESTART_COUNT; exit 3"));
  EXPECT_EQ(hopeless.status, 3);
  EXPECT_EQ(occurrences(hopeless.output, "try "), 3);
  EXPECT_THAT(hopeless.output, HasSubstr("try 2"));
}

TEST(Run, ForwardsSignalsAndDoesNotRestartAfterThem) {
  for (const int signal : {SIGINT, SIGTERM, SIGHUP}) {
    Process job(run_script("-n 2 --max-restarts 5", R"(
        trap 'echo got USR1' USR1; trap 'echo told to stop; exit 1' INT TERM HUP
        echo ready; while :; do sleep 0.05 || :; done 2>/dev/null)"));
    ASSERT_TRUE(job.wait_for_output("ready", 2));
    ::kill(job.pid(), SIGUSR1);
    ASSERT_TRUE(job.wait_for_output("got USR1", 2));
    ::kill(job.pid(), signal);
    const Ended ended = job.wait();
    EXPECT_EQ(ended.status, 128 + signal) << ended.output;
    EXPECT_GE(occurrences(ended.output, "told to stop"), 2) << ended.output;
    EXPECT_EQ(occurrences(ended.output, "ready"), 2);
    EXPECT_EQ(ended.survivors, 0);
  }
}

TEST(Run, SucceedsIfTheWorkersStopCleanlyOnSigterm) {
  Process job(run_script("-n 2", "trap 'exit 0' TERM; echo ready; while :; do sleep 0.05; done"));
  ASSERT_TRUE(job.wait_for_output("ready", 2));
  ::kill(job.pid(), SIGTERM);
  EXPECT_EQ(job.wait().status, 0);
}

TEST(Run, LeavesNoWorkerWhenItIsKilled) {
  Process job(run_script("-n 2", "echo ready; exec sleep 100"));
  ASSERT_TRUE(job.wait_for_output("ready", 2));
  ::kill(job.pid(), SIGKILL);
  EXPECT_EQ(job.wait().survivors, 0);
}

TEST(Run, RefusesBadFlagsBeforeStartingAnything) {
  const detail::Fd taken = detail::listen_on({"127.0.0.1", 0});
  const std::vector<std::pair<std::string, std::string>> cases{
      {"-n 0", "nproc_per_node is \"0\""},
      {"-n 100000", "to 1024"},
      {"-n two", "two"},
      {"--nprocs 2", "--nprocs"},
      {"--max-restarts -1", "--max-restarts"},
      {"--nnodes 2 --master-addr head", "--node-rank"},
      {"--nnodes 2 --node-rank 0", "--master-addr"},
      {"--nnodes 2 --node-rank 2 --master-addr head", "node_rank is 2"},
      {"-n 1024 --nnodes 65 --node-rank 0 --master-addr head", "65536"},
      {"--master-port 99999", "master_port"},
      {fmt::format("--master-port {}", detail::local_endpoint(taken.get()).port), "already in use"},
      {"--log-dir /dev/null/logs", "/dev/null/logs"},
  };
  for (const auto& [flags, phrase] : cases) {
    expect_refusal(run_command(run_script(flags, "echo started sum=0")), {phrase});
  }
  expect_refusal(run_command(shell("cohort run -n 2")), {"PROGRAM"});
}

TEST(Typed, NumbersInFlagsAreDecimal) {
  const Words lines = lines_of(
      run_script("-n 010 --nnodes 09 --node-rank 08\r --master-addr a", "echo $GROUP_RANK"));
  EXPECT_THAT(lines, AllOf(testing::SizeIs(10), testing::Contains("[rank 89] 8")));
  EXPECT_THAT(run_command(shell("cohort check shm -np 010 --only barrier")).output,
              HasSubstr("with 10 ranks"));
  expect_refusal(run_command(shell("cohort check shm -n 0x2")), {"\"0x2\" is not a whole number"});
}

}  // namespace
}  // namespace cohort::test
