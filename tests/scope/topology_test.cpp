// Jobs on nodes of unequal size: the topology that ranks see, and the backend that `auto` composes.
#include <algorithm>
#include <deque>

#include "support/command.hpp"
#include "support/ranks.hpp"

namespace cohort::test {
namespace {

// `nodes` has each rank's node: by default three nodes with three, two and one rank, in no order.
std::vector<Ended> on_unequal_nodes(const std::vector<std::string>& command,
                                    const std::vector<int>& nodes = {0, 2, 0, 1, 2, 0}) {
  const int port = free_port();
  const int size = static_cast<int>(nodes.size());
  std::deque<Process> processes;
  for (int rank = 0; rank < size; ++rank) {
    const auto on_node = [&](auto end) { return std::count(nodes.begin(), end, nodes.at(rank)); };
    const Environment on_its_node{{"LOCAL_RANK", std::to_string(on_node(nodes.begin() + rank))},
                                  {"LOCAL_WORLD_SIZE", std::to_string(on_node(nodes.end()))},
                                  {"GROUP_RANK", std::to_string(nodes.at(rank))},
                                  {"TORCHELASTIC_RUN_ID", "topology"},
                                  {"TORCHELASTIC_USE_AGENT_STORE", "False"},
                                  {"COHORT_INTERFACE", "lo"},
                                  {"COHORT_PLUGIN_PATH", test_plugins()}};
    processes.emplace_back(command, rank_variables(rank, size, port, on_its_node));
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

TEST(Topology, ShmCombinesWithAPluginThatHasOnlyTheSevenMethods) {
  const Words check{program("cohort"), "check",      "shm+template", "--only",
                    "barrier",         "all_reduce", "all_gather",   "broadcast",
                    "all_to_all_v",    "send",       "groups"};
  EXPECT_THAT(
      on_unequal_nodes(check, {0, 1, 0, 1}).at(0).output,
      AllOf(ContainsRegex("send +unsupported"), HasSubstr("shm+template with 4 ranks: passed")));
}

// Two ranks of each node carry a slice. The nodes reduce inside in different ways, for their sizes.
TEST(Topology, TheBestBackendConformsWithSeveralSlices) {
  SKIP_UNLESS(has_backend("gloo"), "Gloo");
  EXPECT_THAT(
      on_unequal_nodes({program("cohort"), "check", "auto"}, {0, 1, 0, 0, 0, 1, 0}).at(0).output,
      HasSubstr("shm+gloo with 7 ranks: passed"));
}

}  // namespace
}  // namespace cohort::test
