// shm+gloo on make-believe nodes: ranks with different launcher node numbers are on different
// nodes.
#include <list>

#include "support/command.hpp"
#include "support/ranks.hpp"

namespace cohort::test {
namespace {

// Runs one process per rank, and returns rank 0's output.
std::string run_on_nodes(const std::vector<std::string>& command, const std::vector<int>& nodes) {
  Environment environment{{"WORLD_SIZE", std::to_string(nodes.size())},
                          {"MASTER_ADDR", "127.0.0.1"},
                          {"MASTER_PORT", std::to_string(free_port())}};
  std::list<Process> ranks;
  for (const int node : nodes) {
    environment["RANK"] = std::to_string(ranks.size());
    environment["GROUP_RANK"] = std::to_string(node);
    ranks.emplace_back(command, environment);
  }
  std::vector<std::string> outputs;
  for (Process& rank : ranks) {
    const Ended ended = rank.wait(std::chrono::seconds(150));
    EXPECT_EQ(ended.status, 0) << ended.output;
    EXPECT_EQ(ended.survivors, 0);
    outputs.push_back(ended.output);
  }
  return outputs.front();
}

TEST(Hierarchy, AutoComposesItAndItConformsOnUnequalInterleavedNodes) {
  if (!has_backend("gloo")) GTEST_SKIP() << "this build has no gloo";
  EXPECT_THAT(run_on_nodes({program("cohort"), "check", "auto"}, {0, 1, 0, 2, 1}),
              testing::HasSubstr("shm+gloo with 5 ranks"));
}

}  // namespace
}  // namespace cohort::test
