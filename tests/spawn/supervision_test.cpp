// `cohort run` and a spawning parent treat their workers alike. The timeout is far beyond each
// test's deadline unless the test is about it.
#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <csignal>
#include <regex>
#include <thread>

#include "os/process.hpp"
#include "supervised.hpp"
#include "terminal.hpp"

namespace cohort::test {
namespace {

using namespace std::chrono_literals;
using detail::ProcessState;

std::vector<pid_t> announced(const std::string& output, const std::string& what = "") {
  std::vector<pid_t> pids;
  const std::regex line(what + " is process (\\d+)\\.");
  for (std::sregex_iterator found(output.begin(), output.end(), line), end; found != end; ++found) {
    pids.push_back(std::stoi((*found)[1]));
  }
  return pids;
}

bool all_become(const std::vector<pid_t>& pids, ProcessState state) {
  return !pids.empty() && comes_true([&] {
    return std::ranges::all_of(pids, [&](pid_t pid) { return detail::state_of(pid) == state; });
  });
}

// A named pipe that is full, and whose reader takes nothing.
class StalledReader {
 public:
  explicit StalledReader(const TempDir& folder) : path(folder.path() / "pipe") {
    ::mkfifo(path.c_str(), 0600);
    end_.reset(::open(path.c_str(), O_RDWR | O_CLOEXEC | O_NONBLOCK));
    while (::write(end_.get(), "x", 1) == 1) {
    }
  }

  const std::string path;

 private:
  detail::Fd end_;
};

class Supervision : public SupervisedTest {
 protected:
  // Stops the job from its terminal for longer than its timeouts, and expects it to end well.
  void expect_to_survive_ctrl_z(const std::string& arguments, int processes) {
    Terminal terminal(held({{"COHORT_TIMEOUT", "3"}}));
    terminal.type(job(arguments) + '\n');
    ASSERT_TRUE(terminal.wait_for_output(" is process ", processes)) << terminal.output();
    std::this_thread::sleep_for(100ms);
    terminal.type("\x1a");
    ASSERT_TRUE(terminal.wait_for_output("Stopped")) << terminal.output();
    const std::vector<pid_t> pids = announced(terminal.output());
    EXPECT_TRUE(all_become(pids, ProcessState::stopped));
    std::this_thread::sleep_for(3500ms);
    terminal.type("bg\n");
    EXPECT_TRUE(all_become(pids, ProcessState::running));
    // Long enough for a deadline that has passed to be noticed.
    std::this_thread::sleep_for(300ms);
    release();
    terminal.type("wait $!; echo status $?.\n");
    ASSERT_TRUE(terminal.wait_for_output("status ")) << terminal.output();
    EXPECT_THAT(terminal.output(), HasSubstr("status 0."));
    EXPECT_EQ(terminal.exit().survivors, 0);
  }
};

TEST_P(Supervision, StoppedWorkersAreNamedAfterTheTimeoutThoughNobodyWaitsForThem) {
  const Environment hasty{
      {"COHORT_TIMEOUT", "1"}, {"COHORT_STALL_WARNING", "0.3"}, {"COHORT_STARTUP_TIMEOUT", "60"}};
  Process only(bash(job("shm stop", 1)), hasty);
  Process every(bash(job("shm stop", 3)), hasty);
  for (Process* process : {&only, &every}) {
    const Ended ended = process->wait();
    EXPECT_EQ(ended.status, 1);
    EXPECT_EQ(ended.survivors, 0);
    EXPECT_THAT(ended.output, HasSubstr("has been stopped for 0.3 s"));
    EXPECT_THAT(ended.output, ContainsRegex("cohort: rank . has been stopped for 1 s"));
  }
}

TEST_P(Supervision, DescendantsEndWithAJobThatSucceedsOrFails) {
  for (const auto& [scenario, succeeds] : {std::pair("helpers", true), {"helpers_kill", false}}) {
    const Ended ended = run_command(bash(job(fmt::format("shm {} 1", scenario))));
    EXPECT_EQ(ended.status == 0, succeeds) << ended.output;
    EXPECT_EQ(announced(ended.output, "a helper").size(), 4U) << ended.output;
    EXPECT_EQ(occurrences(ended.output, "killing 4 processes that the workers"), succeeds ? 1 : 0);
  }
}

TEST_P(Supervision, AFilterThatAWorkerWritesToMayFinish) {
  const Ended ended = run_command(bash(job("shm filter")));
  EXPECT_EQ(ended.status, 0);
  EXPECT_EQ(occurrences(ended.output, "filtered words"), 2) << ended.output;
}

TEST_P(Supervision, DescendantsEndUnderAHardLimitOnFileLocks) {
  // Root could raise the limit again.
  const std::string start = ::geteuid() == 0 ? "setpriv --bounding-set=-sys_resource " : "";
  const Ended ended = run_command(bash("ulimit -x 100; " + start + job("shm helpers")));
  EXPECT_EQ(ended.status, 0) << ended.output;
  EXPECT_TRUE(all_become(announced(ended.output, "a helper"), ProcessState::ended));
  EXPECT_THAT(run_command(bash("ulimit -x 100 -R 1000000; " + job("shm none"))).output,
              HasSubstr("children may outlive the job"));
}

TEST_P(Supervision, AStopSignalReachesANestedJob) {
  const std::string outer = fmt::format("exec {} run -- ", quoted_program("cohort"));
  Process process({"env", "--default-signal", "bash", "-c", outer + job("shm helpers")}, held());
  ASSERT_TRUE(process.wait_for_output(" is process ", 6)) << process.output();
  const std::vector<pid_t> pids = announced(process.output());
  ::kill(process.pid(), SIGTSTP);
  EXPECT_TRUE(all_become(pids, ProcessState::stopped));
  EXPECT_TRUE(all_become({process.pid()}, ProcessState::stopped));
  ::kill(process.pid(), SIGCONT);
  EXPECT_TRUE(all_become(pids, ProcessState::running));
  release();
  EXPECT_EQ(process.wait().status, 0);
}

TEST_P(Supervision, DescendantsEndWhenTheSupervisorOrItsProcessGroupIsKilled) {
  for (const int sign : {1, -1}) {
    Process process(bash("exec " + job("shm helpers")), held());
    ASSERT_TRUE(process.wait_for_output(" is process ", 6)) << process.output();
    ::kill(sign * process.pid(), SIGKILL);
    EXPECT_TRUE(all_become(announced(process.output()), ProcessState::ended));
    EXPECT_EQ(process.wait().survivors, 0);
  }
}

TEST_P(Supervision, AChildsExceptionIsNotTakenForTheCauseOfALaterDeath) {
  for (const std::string& backend : transports()) {
    if (backend == "mpi" && !is_spawn()) continue;
    const Ended ended = run_command(bash(job(backend + " child_throws 1")));
    EXPECT_EQ(ended.status, is_spawn() ? 1 : 128 + SIGKILL);
    EXPECT_THAT(ended.output, testing::EndsWith("cohort: rank 1 was killed by SIGKILL\n"));
    EXPECT_EQ(occurrences(ended.output, "a bad sample"), 2) << ended.output;
  }
}

TEST_P(Supervision, CtrlZStopsWorkersAndTheirDescendantsAndCountsTowardNoTimeout) {
  expect_to_survive_ctrl_z("shm helpers", 6);
}

TEST_P(Supervision, AStopSignalToTheSupervisorAloneStopsAndContinuesTheJob) {
  Process process({"env", "--default-signal", "bash", "-c", "exec " + job("shm helpers")}, held());
  ASSERT_TRUE(process.wait_for_output(" is process ", 6)) << process.output();
  std::vector<pid_t> pids = announced(process.output());
  pids.push_back(process.pid());
  for (int round = 0; round < 2; ++round) {
    ::kill(process.pid(), SIGTSTP);
    EXPECT_TRUE(all_become(pids, ProcessState::stopped));
    ::kill(process.pid(), SIGCONT);
    EXPECT_TRUE(all_become(pids, ProcessState::running));
  }
  release();
  EXPECT_EQ(process.wait().status, 0);
}

TEST_P(Supervision, AWorkerReadsTheTerminalBeforeAndAfterCtrlZ) {
  Terminal terminal({});
  terminal.type(job("shm read 1") + '\n');
  ASSERT_TRUE(terminal.wait_for_output("the reader is process ")) << terminal.output();
  terminal.type("\x1a");
  ASSERT_TRUE(terminal.wait_for_output("Stopped")) << terminal.output();
  // Until the reader has taken its signal, it could still take the line that is meant for the
  // shell.
  ASSERT_TRUE(all_become(announced(terminal.output()), ProcessState::stopped));
  terminal.type("fg; echo status $?.\nsome words\n");
  EXPECT_TRUE(terminal.wait_for_output("read <some words>")) << terminal.output();
  EXPECT_TRUE(terminal.wait_for_output("status 0.")) << terminal.output();
  EXPECT_EQ(terminal.exit().survivors, 0);
}

TEST_P(Supervision, OutputThatCannotBeWrittenFailsTheJob) {
  for (const std::string scenario : {"print", "print_unsynced", "print_forced"}) {
    const Ended full = run_command(bash(job("shm " + scenario) + " >/dev/full"));
    EXPECT_EQ(full.status, 1);
    EXPECT_THAT(full.output, HasSubstr("to standard output: No space left on device"));
  }
  EXPECT_EQ(run_command(bash(job("shm print_error") + " 2>/dev/full")).status, 1);
  EXPECT_EQ(run_command(bash(job("shm print") + " 1</dev/null")).status, 1);
  EXPECT_EQ(run_command(bash(job("shm print_silenced") + " >/dev/full")).status, 0);
}

TEST_P(Supervision, APipeWithoutAReaderFailsTheJob) {
  for (const std::string prelude : {"", "trap '' PIPE; "}) {
    const Ended ended = run_command(bash(prelude + "exec > >(:); wait $!; " + job("shm print")));
    EXPECT_EQ(ended.status, is_spawn() ? 1 : 128 + SIGPIPE);
    EXPECT_THAT(ended.output, ContainsRegex("SIGPIPE|Broken pipe"));
  }
}

TEST_P(Supervision, AStalledReaderDoesNotKeepTheJobFromEndingOnASignal) {
  const StalledReader reader(folder_);
  Process process(bash(fmt::format("exec {} >{} 2>&1", job("shm helpers"), reader.path)),
                  held({{"COHORT_GRACE", "0.3"}}));
  // The status is the same if the signal comes before the job is stuck in its first line.
  std::this_thread::sleep_for(500ms);
  ::kill(process.pid(), SIGTERM);
  const Ended ended = process.wait();
  EXPECT_EQ(ended.status, 128 + SIGTERM);
  EXPECT_EQ(ended.survivors, 0);
}

TEST_P(Supervision, AStalledReaderDoesNotKeepTheJobFromEndingOnAFailure) {
  const StalledReader reader(folder_);
  const Ended ended = run_command(bash(job("shm flood_kill 1") + " >" + reader.path));
  EXPECT_NE(ended.status, 0);
  EXPECT_THAT(ended.output, HasSubstr("cohort: rank 1 was killed by SIGKILL"));
}

INSTANTIATE_TEST_SUITE_P(, Supervision, SupervisedTest::supervisors(), backend_name);

using SupervisionOfSpawn = Supervision;

TEST_P(SupervisionOfSpawn, TheApplicationsOwnChildIsLeftAlone) {
  const Ended ended = run_command(bash(job("shm helpers_beside_child")));
  EXPECT_EQ(ended.status, 0);
  EXPECT_THAT(ended.output, HasSubstr("the application's child is alive"));
}

INSTANTIATE_TEST_SUITE_P(, SupervisionOfSpawn, testing::Values("fork", "reexecute"), backend_name);

// Only under `cohort run` does a worker run code of its own before it joins.
class SupervisionOfRun : public Supervision {
 protected:
  // Runs a script in each worker, in which "$0" is supervised_job.
  static std::vector<std::string> script(const std::string& flags, const std::string& text) {
    return bash(fmt::format("exec {} run {} -- sh -c '{}' {}", quoted_program("cohort"), flags,
                            text, quoted_program("supervised_job")));
  }
};

TEST_P(SupervisionOfRun, CtrlZCountsTowardNoTimeoutAtTheStartOfAScope) {
  expect_to_survive_ctrl_z("shm late_start 0", 2);
}

TEST_P(SupervisionOfRun, CtrlZCountsTowardNoTimeoutAtTheEndOfAScope) {
  expect_to_survive_ctrl_z("shm late_end 1", 2);
}

TEST_P(SupervisionOfRun, CtrlZCountsTowardNoTimeoutOfANamedOperation) {
  expect_to_survive_ctrl_z("shm late_name 1", 2);
}

TEST_P(SupervisionOfRun, AWorkerThatExitsBeforeJoiningIsNamedAtOnce) {
  for (const int absent : {0, 2}) {
    for (const char* order :
         {"[ $RANK = {} ] && exec sleep 0.3", "[ $RANK = {} ] && exit; sleep 0.3"}) {
      const Ended ended = run_command(
          script("-n 3", fmt::format(fmt::runtime(order), absent) + R"(; exec "$0" shm none)"));
      EXPECT_EQ(ended.status, 1);
      EXPECT_THAT(ended.output,
                  testing::EndsWith(fmt::format(
                      "cohort: rank {} exited with status 0 before joining the job\n", absent)));
    }
  }
}

TEST_P(SupervisionOfRun, OtherNodesHearOfAWorkerThatExitsBeforeJoining) {
  SKIP_UNLESS(has_backend("gloo"), "Gloo");
  const int port = free_port();
  const auto node = [&](int index) {
    return script(
        fmt::format("-n 2 --nnodes 2 --node-rank {} --master-addr 127.0.0.1 --master-port {}",
                    index, port),
        R"([ $RANK = 3 ] || exec "$0" gloo none; until [ -e $RELEASE_FILE ]; do sleep 0.01; done)");
  };
  const Environment environment = held();
  Process first(node(0), environment);
  Process second(node(1), environment);
  ASSERT_TRUE(comes_true([&] {
    return run_command({program("cohort"), "report", std::to_string(first.pid())})
               .output.find("\n  rank 3: has not joined") != std::string::npos;
  }));
  release();
  for (Process* process : {&first, &second}) {
    const Ended ended = process->wait();
    EXPECT_EQ(ended.status, 1);
    EXPECT_THAT(ended.output,
                testing::EndsWith("cohort: rank 3 exited with status 0 before joining the job\n"));
  }
}

TEST_P(SupervisionOfRun, AWorkerThatMissesALaterScopeIsNamed) {
  const Ended ended =
      run_command(script("-n 2", R"([ $RANK = 1 ] && exec "$0" shm none; "$0" shm two_scopes)"));
  EXPECT_EQ(ended.status, 1);
  EXPECT_THAT(ended.output, HasSubstr("rank 1 exited with status 0 before joining"));
}

TEST_P(SupervisionOfRun, AWorkerThatNobodyWaitsForMayExitEarly) {
  for (const char* text :
       {"true", "[ $RANK = 0 ] || sleep 0.3", R"("$0" shm none; "$0" shm two_scopes)",
        R"([ $RANK = 1 ] || { sleep 0.2; WORLD_SIZE=1 LOCAL_WORLD_SIZE=1 "$0" shm none; })"}) {
    const Ended ended = run_command(script("-n 2", text));
    EXPECT_EQ(ended.status, 0) << text << '\n' << ended.output;
  }
}

TEST_P(SupervisionOfRun, AStoppedRankBelowAWrapperIsNamedAfterTheProgramsOwnTimeout) {
  const Ended ended = run_command(script("", R"("$0" shm own_timeout; echo over)"));
  EXPECT_EQ(ended.status, 1);
  EXPECT_THAT(ended.output, HasSubstr("rank 0 has been stopped for 0.2 s"));
}

TEST_P(SupervisionOfRun, LostOutputIsNoticedWithoutThePrefixAndInALog) {
  const Ended direct = run_command(script("--no-prefix", R"("$0" shm print >/dev/full)"));
  EXPECT_EQ(direct.status, 1);
  EXPECT_THAT(direct.output, HasSubstr("rank 0 could not write to standard output"));

  std::filesystem::create_symlink("/dev/full", folder_.path() / "rank_0.log");
  const Ended logged = run_command(
      script("--log-dir " + folder_.path().string(), "echo a; sleep 0.2; echo the end"));
  EXPECT_EQ(logged.status, 1);
  EXPECT_THAT(logged.output, HasSubstr("rank_0.log\": No space left on device"));
  EXPECT_THAT(logged.output, HasSubstr("[rank 0] the end"));
}

TEST_P(SupervisionOfRun, AJobThatHasSucceededWaitsForASlowReader) {
  const Ended ended =
      run_command(bash(fmt::format("set -o pipefail; {} run -- seq 9000 | (sleep 1; wc -l)",
                                   quoted_program("cohort"))),
                  {{"COHORT_GRACE", "0.1"}});
  EXPECT_EQ(ended.status, 0);
  EXPECT_EQ(ended.output, "9000\n");
}

TEST_P(SupervisionOfRun, ASignalThatEnforcesALimitNamesIt) {
  const auto output_of = [&](const std::string& limit, const std::string& text) {
    return run_command(bash(fmt::format("ulimit -c 0 {}; {} run -- sh -c '{}'", limit,
                                        quoted_program("cohort"), text)))
        .output;
  };
  EXPECT_THAT(output_of("-f 1", "exec seq 9000 >" + (folder_.path() / "large").string()),
              HasSubstr("SIGXFSZ; the limit on the size of a file is 1 KiB (ulimit -f); raise it"));
  EXPECT_THAT(output_of("-St 1", "while :; do :; done"), HasSubstr("is 1 (ulimit -t); raise it"));
}

TEST_P(SupervisionOfRun, EveryKindOfFailureIsRestarted) {
  const std::vector<std::pair<std::string, std::string>> cases{
      {R"([ $RANK = 1 ] || "$0" shm none)", "before joining the job"},
      {"[ $RANK = 0 ] || exit 127", "exited with status 127"},
      {R"("$0" shm print >/dev/full)", "could not write to standard output"},
      {R"("$0" shm unseen 1)", "cohort: all_reduce #1 differs between ranks"},
  };
  for (const auto& [first_try, cause] : cases) {
    const Ended ended = run_command(
        script("-n 2 --max-restarts 1",
               R"([ $TORCHELASTIC_RESTART_COUNT = 1 ] && exec "$0" shm none; )" + first_try));
    EXPECT_EQ(ended.status, 0) << ended.output;
    EXPECT_THAT(ended.output, ContainsRegex(cause + ".*; restart 1 of 1"));
  }
}

INSTANTIATE_TEST_SUITE_P(, SupervisionOfRun, testing::Values("run"), backend_name);

}  // namespace
}  // namespace cohort::test
