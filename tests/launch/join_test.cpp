// Ranks that are started one by one, as a Kubernetes operator does, and that meet on loopback.
#include <fmt/format.h>
#include <poll.h>
#include <sys/socket.h>

#include <fstream>
#include <thread>

#include "control/messages.hpp"
#include "os/frames.hpp"
#include "os/socket.hpp"
#include "os/text.hpp"
#include "support/launching.hpp"

namespace cohort::test {
namespace {

using namespace detail;
using namespace std::chrono_literals;

class Job {
 public:
  explicit Job(int size, Words arguments = {"shm"}, int port = free_port())
      : size_(size), port_(port), arguments_(std::move(arguments)) {
    arguments_.insert(arguments_.begin(), program("launch_probe"));
  }

  [[nodiscard]] int port() const { return port_; }

  Process& start(int rank, Environment environment = {}) {
    environment.merge(Environment{{"RANK", std::to_string(rank)},
                                  {"WORLD_SIZE", std::to_string(size_)},
                                  {"MASTER_ADDR", "127.0.0.1"},
                                  {"MASTER_PORT", std::to_string(port_)}});
    return *ranks_.emplace_back(std::make_unique<Process>(arguments_, environment));
  }

  Job& start_all(const Environment& environment = {}) {
    for (int rank = size_ - 1; rank >= 0; --rank) start(rank, environment);
    return *this;
  }

  Ended wait() {
    Ended ended = wait_for_all(ranks_);
    ranks_.clear();
    return ended;
  }

  /// A connection to rank 0, once that listens.
  [[nodiscard]] Fd connect() const {
    std::string reason;
    for (const Deadline end = deadline_in(30s); Clock::now() < end;
         std::this_thread::sleep_for(2ms)) {
      if (Fd fd = try_connect({"127.0.0.1", port_}, end, reason)) return fd;
    }
    throw std::runtime_error("rank 0 does not listen: " + reason);
  }

 private:
  int size_;
  int port_;
  Words arguments_;
  std::vector<std::unique_ptr<Process>> ranks_;
};

// What a launcher that says how many ranks are here adds; such a job stays on this machine.
Environment all_here(int size) { return {{"LOCAL_WORLD_SIZE", std::to_string(size)}}; }

std::string host_backends() { return has_backend("gloo") ? "shm,gloo" : "shm"; }

bool is_closed_by_peer(const Fd& fd) {
  char byte = 0;
  return wait_for(fd.get(), POLLIN, deadline_in(30s)) && ::recv(fd.get(), &byte, 1, 0) <= 0;
}

TEST(Join, PlainVariablesMakeAJobAndTheLocalRanksFollow) {
  expect_job(Job(3, {host_backends()}).start_all().wait(), host_backends(), {0, 0, 0});
  expect_job(Job(2, {"auto"}).start_all().wait(), "shm", {0, 0});
}

TEST(Join, ABatchScriptRunsAtOnceAsOneRankAndWarns) {
  const Ended ended =
      run_command({program("launch_probe"), "shm"},
                  {{"SLURM_JOB_ID", "5"}, {"SLURM_NTASKS", "4"}, {"SLURM_PROCID", "0"}});
  expect_job(ended, "shm", {0});
  EXPECT_EQ(occurrences(ended.output, "put srun before"), 1) << ended.output;
}

TEST(Join, LocalRanksThatRepeatOnANodeAreCorrected) {
  expect_job(Job(3).start_all({{"LOCAL_RANK", "0"}}).wait(), "shm", {0, 0, 0});
}

TEST(Join, ScopesInARowReuseOnePort) {
  expect_job(Job(3, {join(Words(20, "shm"), ",")}).start_all().wait(), "shm", {0, 0, 0}, 20);
}

TEST(Join, TwoJobsAtOnceStayApart) {
  Job first(2);
  Job second(3);
  first.start_all();
  expect_job(second.start_all().wait(), "shm", {0, 0, 0});
  expect_job(first.wait(), "shm", {0, 0});
}

TEST(Join, ATakenPortIsAPromptErrorAndNobodyJoinsTheWrongJob) {
  const TempDir folder;
  Job first(2, {"shm", "hold=" + (folder.path() / "go").string()});
  first.start(0);
  ASSERT_TRUE(first.start(1).wait_for_output("holding"));
  const Ended second = Job(2, {"shm"}, first.port()).start_all().wait();
  expect_refusal(second, {fmt::format("{}: Address already in use", first.port()),
                          "COHORT_MASTER_PORT", "rank 1 was refused"});
  std::ofstream(folder.path() / "go").put('\n');
  expect_job(first.wait(), "shm", {0, 0});
}

TEST(Join, ATokenKeepsAnotherJobsRankOutOfAnEmptyPlace) {
  Job job(2);
  job.start(0, {{"COHORT_TOKEN", "ours"}});
  for (const char* token : {"theirs", ""}) {
    Job other(2, {"shm"}, job.port());
    other.start(1, {{"COHORT_TOKEN", token}});
    const Ended refused = other.wait();
    expect_refusal(refused, {"COHORT_TOKEN"});
    EXPECT_THAT(refused.output, Not(HasSubstr("ours")));
  }
  job.start(1, {{"COHORT_TOKEN", "ours"}});
  expect_job(job.wait(), "shm", {0, 0});
}

TEST(Join, TwoProcessesWithOneRankAreAnErrorOnAll) {
  Job job(3);
  for (const int rank : {0, 1, 1}) job.start(rank);
  const Ended ended = job.wait();
  expect_refusal(ended, {});
  EXPECT_EQ(occurrences(ended.output, "probe failed: cohort: two processes claim to be rank 1"), 3)
      << ended.output;
}

TEST(Join, RanksThatDisagreeOnTheSizeAreNamed) {
  Job job(2);
  job.start(0);
  job.start(1, {{"WORLD_SIZE", "3"}});
  const Ended ended = job.wait();
  expect_refusal(ended, {"rank 0 has 2 and rank 1 has 3"});
  EXPECT_EQ(occurrences(ended.output, "probe failed"), 2) << ended.output;
}

TEST(Join, ATimeoutListsTheMissingRanks) {
  Job job(4);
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
  expect_job(Job(2, {host_backends()}).start_all({{"MASTER_ADDR", "::1"}}).wait(), host_backends(),
             {0, 0});
  const Words by_url{"shm", fmt::format("init_method=tcp://[::1]:{}", free_port())};
  expect_job(Job(2, by_url).start_all({{"MASTER_ADDR", ""}}).wait(), "shm", {0, 0});
}

TEST(Join, StrangersAtThePortAreDroppedAndTheJobGoesOn) {
  Job job(2);
  job.start(0);
  const Fd silent = job.connect();
  for (const std::string& bytes : {std::string("GET / HTTP/1.1\r\nHost: localhost\r\n\r\n"),
                                   std::string("\xff\xff\xff\x7f"), make_frame("\x63 no message"),
                                   make_frame(encode_message(Set{"key", "before any hello"}))}) {
    const Fd stranger = job.connect();
    ASSERT_TRUE(send_all(stranger.get(), bytes, deadline_in(30s)));
    EXPECT_TRUE(is_closed_by_peer(stranger)) << quote(bytes);
  }
  // Only so many may wait without a hello, which bounds the memory that they hold.
  std::vector<Fd> crowd(300);
  for (Fd& fd : crowd) fd = job.connect();
  EXPECT_TRUE(is_closed_by_peer(silent));
  job.start(1);
  expect_job(job.wait(), "shm", {0, 0});
}

TEST(Join, AnotherProtocolVersionIsRefusedByName) {
  Job job(2);
  job.start(0);
  const Fd other = job.connect();
  const Hello hello{.version = protocol_version + 1};
  ASSERT_TRUE(send_frame(other.get(), encode_message(hello), deadline_in(30s)));
  const auto answer = receive_frame(other.get(), frame_limit, deadline_in(30s));
  EXPECT_THAT(std::get<Refusal>(decode_message(answer.value()).value()).reason,
              HasSubstr(fmt::format("speaks version {}", hello.version)));
  job.start(1);
  expect_job(job.wait(), "shm", {0, 0});
}

TEST(Join, AOneNodeJobListensOnLoopbackOnly) {
  SKIP_UNLESS(has_backend("gloo"), "the gloo backend");
  Environment named = all_here(2);
  named["MASTER_ADDR"] = hostname();
  const Words probe{"gloo", "sockets=1"};
  for (const Ended& ended :
       {Job(2, probe).start_all().wait(), Job(2, probe).start_all(named).wait(),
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
  expect_refusal(Job(2, {"gloo"}).start_all({{"GLOO_SOCKET_IFNAME", "nowhere0"}}).wait(),
                 {"GLOO_SOCKET_IFNAME is \"nowhere0\"", "lo (127.0.0.1)"});
}

TEST(File, ALeftoverDoesNoHarmAndNoneIsLeft) {
  const TempDir folder;
  const auto file = folder.path() / "meeting place";
  const Words probe{"shm,shm,shm", "init_method=file://" + file.string()};

  // One leftover leads to a job that is alive and has room for this very rank.
  Job neighbour(2);
  neighbour.start(0);
  ASSERT_TRUE(neighbour.connect());
  for (const std::string& leftover :
       {std::string(), std::string("\0\1 not ours", 11),
        fmt::format("cohort-address-1 old {} 127.0.0.1 end\n", free_port()),
        fmt::format("cohort-address-1 old {} 127.0.0.1 end\n", neighbour.port())}) {
    std::ofstream(file) << leftover;
    Job job(2, probe);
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
    Job job(2, {"shm", "init_method=file://" + file.string()});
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
    Job job(2, {"shm", "init_method=file://" + path.string()});
    job.start(0, all_here(2));
    expect_refusal(job.wait(), {path});
  }
  EXPECT_EQ(std::filesystem::file_size(checkpoint), 2U << 20);
  Job job(2, {"shm", "init_method=file://" + checkpoint.string() + "2", "startup_timeout=100ms"});
  job.start(1, all_here(2));
  expect_refusal(job.wait(), {"rank 0 has not left its address", "weights2"});
}

TEST(Spawn, InsideAJobJoinsItIfTheCountsMatchAndRefusesOtherwise) {
  expect_job(run_command(shell("cohort run -n 2 -- launch_probe shm nproc_per_node=2")), "shm",
             {0, 0});
  expect_refusal(run_command(shell("cohort run -n 2 -- launch_probe shm nproc_per_node=3")),
                 {"nproc_per_node is 3"});
  expect_job(run_command(shell("cohort run -n 1 -- launch_probe shm nproc_per_node=3")), "shm",
             {0, 0, 0});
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
