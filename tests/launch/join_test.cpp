// Ranks that are started one by one, as a Kubernetes operator does, and that meet on loopback.
#include <fmt/format.h>

#include <fstream>
#include <thread>

#include "os/socket.hpp"
#include "os/text.hpp"
#include "support/launching.hpp"

namespace cohort::test {
namespace {

using namespace detail;
using namespace std::chrono_literals;

// What a launcher that says how many ranks are here adds; such a job stays on this machine.
Environment all_here(int size) { return {{"LOCAL_WORLD_SIZE", std::to_string(size)}}; }

std::string host_backends() { return has_backend("gloo") ? "shm,gloo" : "shm"; }

TEST(Join, PlainVariablesMakeAJobAndTheLocalRanksFollow) {
  expect_job(ProbeJob(3, {host_backends()}).start_all().wait(), host_backends(), {0, 0, 0});
  expect_job(ProbeJob(2, {"auto"}).start_all().wait(), "shm", {0, 0});
}

TEST(Join, ABatchScriptRunsAtOnceAsOneRankAndWarns) {
  const Ended ended =
      run_command({program("launch_probe"), "shm"},
                  {{"SLURM_JOB_ID", "5"}, {"SLURM_NTASKS", "4"}, {"SLURM_PROCID", "0"}});
  expect_job(ended, "shm", {0});
  EXPECT_EQ(occurrences(ended.output, "put srun before"), 1) << ended.output;
}

TEST(Join, LocalRanksThatRepeatOnANodeAreCorrected) {
  expect_job(ProbeJob(3).start_all({{"LOCAL_RANK", "0"}}).wait(), "shm", {0, 0, 0});
}

TEST(Join, ScopesInARowReuseOnePort) {
  expect_job(ProbeJob(3, {join(Words(20, "shm"), ",")}).start_all().wait(), "shm", {0, 0, 0}, 20);
}

TEST(Join, TwoJobsAtOnceStayApart) {
  ProbeJob first(2);
  ProbeJob second(3);
  first.start_all();
  expect_job(second.start_all().wait(), "shm", {0, 0, 0});
  expect_job(first.wait(), "shm", {0, 0});
}

TEST(Join, ATakenPortIsAPromptErrorAndNobodyJoinsTheWrongJob) {
  const TempDir folder;
  ProbeJob first(2, {"shm", "hold=" + (folder.path() / "go").string()});
  first.start(0);
  ASSERT_TRUE(first.start(1).wait_for_output("holding"));
  const Ended second = ProbeJob(2, {"shm"}, first.port()).start_all().wait();
  expect_refusal(second, {fmt::format("{}: Address already in use", first.port()),
                          "COHORT_MASTER_PORT", "rank 1 was refused"});
  std::ofstream(folder.path() / "go").put('\n');
  expect_job(first.wait(), "shm", {0, 0});
}

TEST(Join, ATimeoutListsTheMissingRanks) {
  ProbeJob job(4);
  job.start(0, {{"COHORT_STARTUP_TIMEOUT", "300ms"}});
  expect_refusal(job.wait(), {"rank 1, rank 2 and rank 3"});
  job.start(1, {{"COHORT_STARTUP_TIMEOUT", "100ms"}});
  expect_refusal(job.wait(), {"rank 0", fmt::format("127.0.0.1:{}", job.port()), "refused"});
}

TEST(Join, WorksOverIpv6) {
  bool has_ipv6 = true;
  try {
    listen_on({"::1", 0});
  } catch (const Error&) {
    has_ipv6 = false;
  }
  SKIP_UNLESS(has_ipv6, "IPv6 on loopback");
  expect_job(ProbeJob(2, {host_backends()}).start_all({{"MASTER_ADDR", "::1"}}).wait(),
             host_backends(), {0, 0});
  const Words by_url{"shm", fmt::format("init_method=tcp://[::1]:{}", free_port())};
  expect_job(ProbeJob(2, by_url).start_all({{"MASTER_ADDR", ""}}).wait(), "shm", {0, 0});
}

TEST(Join, AOneNodeJobListensOnLoopbackOnly) {
  SKIP_UNLESS(has_backend("gloo"), "the gloo backend");
  Environment named = all_here(2);
  named["MASTER_ADDR"] = hostname();
  const Words probe{"gloo", "sockets=1"};
  for (const Ended& ended :
       {ProbeJob(2, probe).start_all().wait(), ProbeJob(2, probe).start_all(named).wait(),
        run_command(shell("cohort run -n 2 -- launch_probe gloo sockets=1")),
        run_command(shell("launch_probe gloo sockets=1 nproc_per_node=2"))}) {
    expect_job(ended, "gloo", {0, 0});
    EXPECT_GE(occurrences(ended.output, "socket of rank"), 2) << ended.output;
    EXPECT_EQ(occurrences(ended.output, "socket of rank"), occurrences(ended.output, " 127.0.0.1;"))
        << ended.output;
  }
}

TEST(Join, AMisspeltInterfaceIsNamed) {
  SKIP_UNLESS(has_backend("gloo"), "the gloo backend");
  expect_refusal(ProbeJob(2, {"gloo"}).start_all({{"GLOO_SOCKET_IFNAME", "nowhere0"}}).wait(),
                 {"GLOO_SOCKET_IFNAME is \"nowhere0\"", "lo (127.0.0.1)"});
}

TEST(File, ALeftoverDoesNoHarmAndNoneIsLeft) {
  const TempDir folder;
  const auto file = folder.path() / "meeting place";
  const Words probe{"shm,shm,shm", "init_method=file://" + file.string()};

  // One leftover leads to a job that is alive and has room for this very rank.
  ProbeJob neighbour(2);
  neighbour.start(0);
  ASSERT_TRUE(neighbour.connect());
  for (const std::string& leftover :
       {std::string(), std::string("\0\1 not ours", 11),
        fmt::format("cohort-address-1 old {} 127.0.0.1 end\n", free_port()),
        fmt::format("cohort-address-1 old {} 127.0.0.1 end\n", neighbour.port())}) {
    std::ofstream(file) << leftover;
    ProbeJob job(2, probe);
    job.start(1, all_here(2));
    std::this_thread::sleep_for(100ms);
    job.start(0, all_here(2));
    expect_job(job.wait(), "shm", {0, 0}, 3);
    EXPECT_TRUE(std::filesystem::is_empty(folder.path()));
  }
  neighbour.start(1);
  expect_job(neighbour.wait(), "shm", {0, 0});
}

TEST(File, ALeftoverThatLeadsToSomeOtherServerDoesNoHarm) {
  const TempDir folder;
  const auto file = folder.path() / "meeting";
  const Fd other = listen_on({"127.0.0.1", 0});
  for (const std::string answer : {"HTTP/1.1 400 Bad Request\r\n\r\n", ""}) {
    std::ofstream(file) << fmt::format("cohort-address-1 old {} 127.0.0.1 end\n",
                                       local_endpoint(other.get()).port);
    while (accept_from(other.get(), Clock::now())) continue;
    ProbeJob job(2, {"shm", "init_method=file://" + file.string()});
    job.start(1, all_here(2));
    const Fd misled = accept_from(other.get(), deadline_in(30s));
    ASSERT_TRUE(misled && send_all(misled.get(), answer, deadline_in(30s)));
    job.start(0, all_here(2));
    expect_job(job.wait(), "shm", {0, 0});
  }
}

TEST(File, APathThatCannotServeIsNamedAndLeftAlone) {
  const TempDir folder;
  const auto checkpoint = folder.path() / "weights";
  std::ofstream(checkpoint) << std::string(2 << 20, 'w');
  for (const auto& path : {checkpoint, folder.path(), folder.path() / "absent/file"}) {
    ProbeJob job(2, {"shm", "init_method=file://" + path.string()});
    job.start(0, all_here(2));
    expect_refusal(job.wait(), {path});
  }
  EXPECT_EQ(std::filesystem::file_size(checkpoint), 2U << 20);
  ProbeJob job(2,
               {"shm", "init_method=file://" + checkpoint.string() + "2", "startup_timeout=100ms"});
  job.start(1, all_here(2));
  expect_refusal(job.wait(), {"rank 0 has not left its address", "weights2"});
}

TEST(Scale, ShmRuns128Ranks) {
  expect_job(run_command(shell("cohort run -n 128 -- launch_probe shm")), "shm",
             std::vector(128, 0));
}

TEST(Scale, GlooRuns32Ranks) {
  SKIP_UNLESS(has_backend("gloo"), "the gloo backend");
  expect_job(run_command(shell("cohort run -n 32 -- launch_probe gloo")), "gloo",
             std::vector(32, 0));
}

}  // namespace
}  // namespace cohort::test
