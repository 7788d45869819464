// The host backend beside a stream-ordered one, which carries host buffers, signatures and
// envelopes. On the stand-in.
#include <linux/tcp.h>
#include <netinet/in.h>
#include <sys/socket.h>

#include <thread>

#include "device/joined_ranks.hpp"

namespace cohort::test {
namespace {

using namespace std::chrono_literals;

class HostBackend : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override { SKIP_UNLESS(GetParam() != "gloo" || has_backend("gloo"), "Gloo"); }
  static Options options() { return {.settings = {{"host_backend", GetParam()}}}; }
};

INSTANTIATE_TEST_SUITE_P(, HostBackend, testing::Values("auto", "gloo", "store"), backend_name);

TEST_P(HostBackend, CarriesHostBuffersWhileTheGpuIsBusy) {
  const auto body = [](int rank) {
    const CallOptions on_stream{.stream = new_stream()};
    const OnDevice<int> data(10, 1);
    Gate gate(static_cast<cudaStream_t>(on_stream.stream));
    all_reduce(data, Op::sum, on_stream);
    const int calls = standin::counters().nccl_calls;

    std::vector<int> large(1'100'000, rank);
    std::vector<int> received(large.size());
    send_recv(large, (rank + 1) % 3, received, (rank + 2) % 3);
    EXPECT_TRUE(all_are(received, (rank + 2) % 3));
    all_reduce(large);
    EXPECT_TRUE(all_are(large, 3));
    EXPECT_THAT(all_gather_value(std::string(rank, 'x')), ElementsAre("", "x", "xx"));
    const Communicator pair_or_one = *world().split(rank / 2);
    EXPECT_EQ(pair_or_one.all_reduce_value(rank + 1), 3);
    EXPECT_EQ(standin::counters().nccl_calls, calls);
    EXPECT_EQ(standin::counters().copies, 0);
    EXPECT_TRUE(all_are(data.peek(), 1));
    gate.open();
    barrier();
    EXPECT_TRUE(all_are(data.peek(), 3));
  };
  on_ranks("nccl", 3, body, options());
}

TEST_P(HostBackend, FindsAMismatchBehindManyCalls) {
  const auto body = [](int rank) {
    const OnDevice<int> data(10, 0);
    for (int i = 0; i < 300; ++i) all_reduce(data, i == 250 && rank == 1 ? Op::max : Op::sum);
    barrier();
  };
  EXPECT_THAT(failure_of("nccl", 3, body, options()),
              AllOf(HasSubstr("#251 differs between ranks"),
                    HasSubstr("rank 1 passed 10 int32 on a GPU (max)")));
}

TEST_P(HostBackend, FindsAMessageThatDiffers) {
  const auto body = [](int rank) {
    rank == 0 ? send(OnDevice<int>(4, 0), 1) : recv(OnDevice<float>(4), 0);
    barrier();
  };
  EXPECT_THAT(failure_of("nccl", 2, body, options()),
              AllOf(HasSubstr("4 int32 to send"), HasSubstr("4 float32 to recv")));
}

// As when a loss is reduced while a bucket has started on only some ranks.
TEST(HostCalls, MayComeBeforeADeviceCallOnOneRankAndAfterItOnAnother) {
  on_ranks("nccl", 2, [](int rank) {
    const Communicator buckets = *new_group({0, 1});
    const OnDevice<int> data(10, 1);
    buckets.all_reduce_async(data).wait();
    EXPECT_EQ(all_reduce_value(1), 2);
    for (int round = 0; round < 2; ++round) {
      Work bucket;
      if (rank == round) bucket = buckets.all_reduce_async(data);
      // By now that kernel has taken the GPU.
      std::this_thread::sleep_for(20ms);
      EXPECT_EQ(all_reduce_value(rank + 1, Op::sum, {.timeout = 5s}), 3);
      if (rank != round) bucket = buckets.all_reduce_async(data);
    }
    barrier();
    EXPECT_TRUE(all_are(data.peek(), 8));
  });
}

TEST(HostCalls, AReceiveOnTheDeviceDoesNotWaitForItsSender) {
  on_ranks("nccl", 2, [](int rank) {
    const OnDevice<int> data(10, rank);
    const auto transfer = [&] { rank == 0 ? recv(data, 1) : send(data, 0); };
    transfer();  // NCCL connects.
    data.fill_by_kernel(rank + 5, nullptr);
    if (rank == 0) transfer();
    EXPECT_EQ(all_reduce_value(1, Op::sum, {.timeout = 5s}), 2);
    if (rank == 1) transfer();
    EXPECT_TRUE(all_are(data.read_by_kernel(nullptr), 6));
  });
}

// On one node, a rank's only TCP connection is that to the control plane.
std::uint32_t tcp_segments_sent() {
  std::uint32_t segments = 0;
  for (int fd = 0; fd < 256; ++fd) {
    tcp_info info{};
    socklen_t size = sizeof info;
    if (::getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &size) == 0)
      segments += info.tcpi_data_segs_out;
  }
  return segments;
}

TEST(HostCalls, TheControlPlaneSeesNoTrafficPerCall) {
  const auto segments_with = [](const std::string& host_backend) {
    const auto count = [](int rank) {
      const OnDevice<int> data(20, 0);
      const auto step = [&] {
        all_reduce_async(data).wait();
        EXPECT_EQ(all_reduce_value(1), 2);
        send_recv_async(data.slice(0, 10), 1 - rank, data.slice(10, 10), 1 - rank).wait();
      };
      step();
      const std::uint32_t before = tcp_segments_sent();
      const auto start = std::chrono::steady_clock::now();
      for (int i = 0; i < 100; ++i) step();
      // The watchdog may send one status in each of its ticks.
      const auto ticks = (std::chrono::steady_clock::now() - start) / 50ms;
      return std::pair<long, long>(tcp_segments_sent() - before, ticks + 2);
    };
    Options options{.nproc_per_node = 2, .timeout = 60s};
    if (!host_backend.empty()) options.settings["host_backend"] = host_backend;
    return spawn("nccl", count, options)[1];
  };
  const auto [segments, allowed] = segments_with("");
  EXPECT_LE(segments, allowed);
  EXPECT_GE(segments_with("store").first, 300);
}

TEST(HostCalls, GoOverGlooOnlyAcrossNodes) {
  SKIP_UNLESS(has_backend("gloo"), "Gloo");
  const auto has_mapped = [](const char* name) {
    return read_file("/proc/self/maps").find(name) != std::string::npos;
  };
  const int port = free_port();
  const auto body = [&](int rank) {
    become_rank(rank, port);
    ::setenv("GROUP_RANK", rank == 2 ? "1" : "0", 1);
    const Parallel parallel("nccl");
    ASSERT_EQ(get_nnodes(), 2);
    EXPECT_TRUE(has_mapped("libcohort_gloo"));
    EXPECT_FALSE(has_mapped("memfd:cohort"));
    const OnDevice<int> data(20, rank);
    all_reduce(data.slice(0, 10));
    send_recv(data.slice(0, 1), (rank + 1) % 3, data.slice(10, 1), (rank + 2) % 3);
    EXPECT_EQ(data.read_by_kernel(nullptr)[10], 3);
    const Communicator node = world().node_group();
    EXPECT_EQ(node.all_reduce_value(1), rank == 2 ? 1 : 2);
    EXPECT_EQ(has_mapped("memfd:cohort"), rank != 2);
    EXPECT_EQ(world().cross_node_group().all_reduce_value(1), rank == 1 ? 1 : 2);
  };
  EXPECT_THAT(run_forked(3, body, 0), Each(0));
}

TEST(HostCalls, TheStoreServesWhereOneRankLacksTheHostBackends) {
  const TempDir folder;
  for (const char* name : {"1/libcohort_shm.so", "1/libcohort_gloo.so"}) folder.put(name, "broken");
  const Ended ended = run_command({program("cohort"), "run", "-n", "2", "--", "sh", "-c",
                                   R"(COHORT_PLUGIN_PATH=$0/$RANK exec "$@")", folder.path(),
                                   program("cohort"), "check", "nccl", "--only", "broadcast"},
                                  {{"LD_LIBRARY_PATH", standin_folder()}});
  EXPECT_EQ(ended.status, 0) << ended.output;
  EXPECT_THAT(ended.output, HasSubstr("go through rank 0's store"));
}

TEST(HostCalls, ABackendThatCannotCarryThemIsRefused) {
  const auto failure_with = [](const std::string& name) {
    return failure_of("nccl", 2, [](int) {}, {.settings = {{"host_backend", name}}});
  };
  EXPECT_THAT(failure_with("nccl"), HasSubstr("must name a backend for host memory"));
  EXPECT_THAT(failure_with("shm+gloo"), HasSubstr("such as shm or gloo, and not a combination"));
  EXPECT_THAT(failure_with("smh"), HasSubstr("host_backend: no backend named \"smh\""));
}

TEST(HostCalls, AllocatingOnTheHostDiffersFromAllocatingOnTheDevice) {
  const auto allocate_differently = [](int rank) {
    if (rank == 0) {
      static_cast<void>(allocate_device<float>(1));
    } else {
      static_cast<void>(allocate<float>(1));
    }
  };
  EXPECT_THAT(failure_of("nccl", 2, allocate_differently),
              HasSubstr("rank 0 passed device memory, rank 1 passed host memory"));
}

}  // namespace
}  // namespace cohort::test
