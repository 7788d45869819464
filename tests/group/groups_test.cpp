// Groups and topology.
#include <linux/tcp.h>
#include <netinet/in.h>

#include <deque>
#include <thread>

#include "os/system.hpp"
#include "support/test_plugins.hpp"

namespace cohort::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

class Groups : public testing::TestWithParam<std::string> {};
INSTANTIATE_TEST_SUITE_P(, Groups, testing::ValuesIn(transports()), backend_name);

void expect_list_order_is_kept(int rank) {
  const auto group = new_group({3, 0, 2});
  ASSERT_EQ(group.has_value(), rank != 1);
  if (!group) return;
  EXPECT_EQ(group->get_world_size(), 3);
  EXPECT_EQ(group->to_world_rank(group->get_rank()), rank);
  EXPECT_EQ(group->to_world_rank(0), 3);
  EXPECT_EQ(group->from_world_rank(2), 2);
  EXPECT_EQ(group->from_world_rank(1), std::nullopt);
  EXPECT_EQ(group->is_main_process(), rank == 3);
  EXPECT_THAT(group->all_gather_value(rank), ElementsAre(3, 0, 2));
  EXPECT_EQ(group->broadcast_value(rank * 10, 0), 30);
  EXPECT_THAT(error_of([&] { (void)group->to_world_rank(3); }), HasSubstr("3"));

  const auto inner = group->new_group({2, 0});
  ASSERT_EQ(inner.has_value(), rank != 0);
  if (!inner) return;
  EXPECT_THAT(inner->all_gather_value(rank), ElementsAre(2, 3));
  EXPECT_EQ(inner->to_world_rank(1), 3);
}

void expect_split_orders_by_key_then_rank(int rank) {
  const auto group = world().split(rank == 1 ? -1 : 1'000'000, rank == 0 ? 5 : -5);
  ASSERT_EQ(group.has_value(), rank != 1);
  if (group) {
    EXPECT_THAT(group->all_gather_value(rank), ElementsAre(2, 3, 0));
  }
  EXPECT_FALSE(world().split(-1).has_value());
  EXPECT_EQ(world().split(rank)->all_reduce_value(rank), rank);
}

void expect_child_outlives_parent(int rank) {
  auto parent = world().split(rank / 2);
  const auto child = parent->split(0, -rank);
  parent.reset();
  EXPECT_EQ(child->all_reduce_value(rank), rank < 2 ? 1 : 5);

  // A call in flight keeps its group alive.
  std::vector<int> data(50000, rank);
  Work work = world().split(0)->all_reduce_async(data);
  work.wait();
  EXPECT_EQ(data.back(), 6);
}

void expect_threads_run_at_once(int rank) {
  const std::vector<Communicator> comms{world(), *world().split(rank % 2), *world().split(rank / 2),
                                        *new_group({3, 2, 1, 0})};
  const std::array sums{6, rank % 2 == 0 ? 2 : 4, rank < 2 ? 1 : 5, 6};
  std::vector<std::jthread> threads;
  threads.reserve(comms.size());
  for (std::size_t started = 0; started < comms.size(); ++started) {
    // Each rank starts them in another order.
    threads.emplace_back([&, i = (started + rank) % comms.size()] {
      for (int round = 0; round < 12; ++round) {
        std::vector<int> data(round % 3 == 0 ? 30001 : 3, rank + round);
        comms[i].all_reduce(data);
        EXPECT_EQ(data.back(), sums.at(i) + (round * comms[i].get_world_size()));
        if (round % 6 == 0) {
          EXPECT_EQ(comms[i].split(0)->all_reduce_value(rank), sums.at(i));
        }
      }
    });
  }
}

TEST_P(Groups, KeepTheirOrderNestAndRunFromSeveralThreads) {
  on_ranks(GetParam(), 4, [](int rank) {
    expect_list_order_is_kept(rank);
    expect_split_orders_by_key_then_rank(rank);
    expect_child_outlives_parent(rank);
    expect_threads_run_at_once(rank);
  });
}

std::ptrdiff_t open_descriptors() {
  return std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {});
}

TEST_P(Groups, ThatAreDroppedLeakNoDescriptorThreadOrMapping) {
  on_ranks(GetParam(), 2, [](int rank) {
    constexpr int many = 1000;
    const auto use_groups = [rank](int count) {
      for (int i = 0; i < count; ++i) {
        const auto group = new_group({1, 0});
        std::array data{rank + i};
        group->all_reduce_async(data).wait();
        ASSERT_EQ(data[0], 1 + (2 * i));
      }
      barrier();
    };
    const auto mappings = [] { return occurrences(read_file("/proc/self/maps"), "\n"); };
    use_groups(10);
    const auto descriptors = open_descriptors();
    const int threads = detail::thread_count();
    const int mapped = mappings();
    use_groups(many);
    // The last group may still be closing.
    const auto deadline = detail::deadline_in(std::chrono::seconds(10));
    while ((open_descriptors() > descriptors || detail::thread_count() > threads) &&
           detail::Clock::now() < deadline) {
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
    EXPECT_LE(open_descriptors(), descriptors);
    EXPECT_LE(detail::thread_count(), threads);
    EXPECT_LT(mappings(), mapped + (many / 2));  // Allocators map some memory of their own.
  });
}

TEST(GroupLists, AreRefusedWithARepeatedOrUnknownRank) {
  on_ranks("shm", 3, [](int rank) {
    EXPECT_THAT(error_of([] { (void)new_group({1, 2, 1}); }), HasSubstr("rank 1"));
    EXPECT_THAT(error_of([] { (void)new_group({0, 3}); }), HasSubstr("3"));
    EXPECT_THAT(error_of([] { (void)new_group({-1}); }), HasSubstr("-1"));
    EXPECT_EQ(all_reduce_value(rank), 3);
  });
}

TEST(GroupLists, ThatDifferBetweenRanksAreAMismatch) {
  const auto body = [](int rank) { (void)new_group({rank, 1 - rank}); };
  EXPECT_THAT(error_of<SpawnError>([&] { spawn("shm", body, {.nproc_per_node = 2}); }),
              testing::AllOf(HasSubstr("new_group"), HasSubstr("differ")));
}

// `nodes` has each rank's node: by default three nodes with three, two and one rank, in no order.
std::vector<Ended> on_unequal_nodes(const std::vector<std::string>& command,
                                    const std::vector<int>& nodes = {0, 2, 0, 1, 2, 0}) {
  const std::string port = std::to_string(free_port());
  std::deque<Process> processes;
  for (int rank = 0; rank < std::ssize(nodes); ++rank) {
    const auto on_node = [&](auto end) { return std::count(nodes.begin(), end, nodes.at(rank)); };
    processes.emplace_back(
        command, Environment{{"RANK", std::to_string(rank)},
                             {"WORLD_SIZE", std::to_string(nodes.size())},
                             {"LOCAL_RANK", std::to_string(on_node(nodes.begin() + rank))},
                             {"LOCAL_WORLD_SIZE", std::to_string(on_node(nodes.end()))},
                             {"GROUP_RANK", std::to_string(nodes.at(rank))},
                             {"TORCHELASTIC_RUN_ID", "topology"},
                             {"TORCHELASTIC_USE_AGENT_STORE", "False"},
                             {"MASTER_ADDR", "127.0.0.1"},
                             {"MASTER_PORT", port},
                             {"COHORT_INTERFACE", "lo"},
                             {"COHORT_PLUGIN_PATH", test_plugins()}});
  }
  std::vector<Ended> ended;
  for (Process& process : processes) {
    ended.push_back(process.wait());
    EXPECT_EQ(ended.back().status, 0) << ended.back().output;
  }
  return ended;
}

TEST(Topology, IsRightForUnequalNodesInAnyPlacement) {
  const std::array expected{
      "node 0/3 local 0/3 with 025; groups 025 013; reversed: node 0/3 local 2/3 with 035\n",
      "node 1/3 local 0/2 with 14; groups 14 013; reversed: node 1/3 local 1/2 with 14\n",
      "node 0/3 local 1/3 with 025; groups 025 24; reversed: node 0/3 local 1/3 with 035\n",
      "node 2/3 local 0/1 with 3; groups 3 013; reversed: node 2/3 local 0/1 with 2\n",
      "node 1/3 local 1/2 with 14; groups 14 24; reversed: node 1/3 local 0/2 with 14\n",
      "node 0/3 local 2/3 with 025; groups 025 5; reversed: node 0/3 local 0/3 with 035\n"};
  for (const char* backend : {"template", has_backend("gloo") ? "auto" : "template_c"}) {
    const std::vector<Ended> ended = on_unequal_nodes({program("print_topology"), backend});
    for (std::size_t rank = 0; rank < ended.size(); ++rank) {
      EXPECT_EQ(ended[rank].output, expected.at(rank)) << backend;
    }
  }
}

TEST(Topology, TheBestBackendForUnequalNodesConforms) {
  SKIP_UNLESS(has_backend("gloo"), "Gloo");
  EXPECT_THAT(on_unequal_nodes({program("cohort"), "check", "auto"}).at(0).output,
              HasSubstr("shm+gloo with 6 ranks: passed"));
}

// Two ranks of each node carry a slice. The nodes reduce inside in different ways, for their sizes.
TEST(Topology, TheBestBackendConformsWithSeveralLanes) {
  SKIP_UNLESS(has_backend("gloo"), "Gloo");
  EXPECT_THAT(
      on_unequal_nodes({program("cohort"), "check", "auto"}, {0, 1, 0, 0, 0, 1, 0}).at(0).output,
      HasSubstr("shm+gloo with 7 ranks: passed"));
}

std::uint64_t bytes_received_over_tcp() {
  std::uint64_t bytes = 0;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
    tcp_info info{};
    socklen_t size = sizeof info;
    const int fd = std::stoi(entry.path().filename());
    if (::getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &size) == 0) {
      bytes += info.tcpi_bytes_received;
    }
  }
  return bytes;
}

// An address takes 136 bytes, so all 15 of each peer's would take 2040.
TEST(StartUp, ARankOnGlooFetchesOneAddressOfEachPeer) {
  SKIP_UNLESS(has_backend("gloo"), "Gloo");
  on_ranks("gloo", 16, [](int rank) {
    if (rank == 0) return;
    EXPECT_THAT(bytes_received_over_tcp() / 15, testing::AllOf(testing::Gt(136), testing::Lt(700)));
  });
}

}  // namespace
}  // namespace cohort::test
