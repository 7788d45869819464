// Elastic jobs on several nodes, which are network namespaces.
#include <csignal>

#include "elastic/held_job.hpp"

namespace cohort::test {
namespace {

class ElasticNodes : public HeldJob {
 protected:
  void SetUp() override {
    SKIP_UNLESS(can_make_namespaces(), "root and iproute2, to make network namespaces");
    SKIP_UNLESS(has_backend("gloo"), "Gloo");
    network_.emplace(
        Words{source_dir() / "scripts/with-nodes", "3", "sh", "-c", "echo ready; exec sleep 170"});
    ASSERT_TRUE(network_->wait_for_output("ready"));
  }

  [[nodiscard]] Words on_node(int node, const Words& command) const {
    Words words{"nsenter", "--target", std::to_string(network_.value().pid()),
                "--mount", "--net",    "ip",
                "netns",   "exec",     fmt::format("node{}", node)};
    words.insert(words.end(), command.begin(), command.end());
    return words;
  }

  void run_on(int node, const Words& command) const {
    const Ended ended = run_command(on_node(node, command));
    EXPECT_EQ(ended.status, 0) << ended.output;
  }

  Process& start_node(int node, const std::string& range, const Words& flags = {},
                      const Environment& environment = {}, int workers = 2) {
    Words command{program("cohort"),
                  "run",
                  "-n",
                  std::to_string(workers),
                  "--nnodes=" + range,
                  "--rdzv-backend=c10d",
                  "--rdzv-endpoint=10.77.0.1:29400",
                  "--rdzv-id=job",
                  "--rdzv-conf=last_call_timeout=1"};
    command.insert(command.end(), flags.begin(), flags.end());
    return start(on_node(node, command), "auto", environment);
  }

  static void kill_node(Process& launcher) {
    ::kill(launcher.pid(), SIGKILL);
    launcher.wait();
  }

 private:
  std::optional<Process> network_;
};

TEST_F(ElasticNodes, ALaterNodeJoinsAndSigtermMakesTheFirstLeaveWithNoStepRepeated) {
  Process& first = start_node(0, "1:2");
  EXPECT_EQ(await_generation(2)[0].backend, "shm");
  Process& second = start_node(1, "1:2");
  EXPECT_EQ(await_generation(4)[0].backend, "shm+gloo");
  // There is no room for a third node until one has gone.
  Process& third = start_node(2, "1:2");
  ASSERT_TRUE(third.wait_for_output("is waiting to run", 2));
  ::kill(first.pid(), SIGTERM);
  EXPECT_EQ(occurrences(finish(first), "has left its job"), 2);
  await_generation(4);
  release();
  EXPECT_EQ(occurrences(finish(second), "right state, and has repeated 0 steps"), 2);
  expect_success(third, 4);
  for (const Entry& entry : entries_in(output())) EXPECT_LE(entry.size, 4);
}

TEST_F(ElasticNodes, TheEndpointsNodeDiesAndJoinsAgainInsteadOfStartingASecondJob) {
  Process& first = start_node(0, "1:2");
  await_generation(2);
  Process& second = start_node(1, "1:2", {"--replace-ranks=1"});
  await_generation(4);
  kill_node(first);
  // The replacement finds the job though nobody listens at the endpoint.
  ::kill(await_generation(2)[0].pid, SIGKILL);
  await_generation(2);
  Process& again = start_node(0, "1:2");
  await_generation(4);
  release();
  for (Process* node : {&second, &again}) expect_success(*node, 4);
}

TEST_F(ElasticNodes, ANodeThatIsCutOffIsDroppedAndDoesNotGoOn) {
  std::vector<Process*> nodes;
  for (const int node : {0, 1, 2})
    nodes.push_back(&start_node(node, "3:4", {"--min-ranks=1"}, {{"COHORT_NODE_TIMEOUT", "2"}}));
  await_generation(6);
  run_on(0, {"ip", "link", "set", "dev", "wire", "down"});
  await_generation(4);
  const std::string minority = finish(*nodes[0], 1);
  EXPECT_THAT(minority, HasSubstr("of 6 ranks that remain here are no majority"));
  EXPECT_THAT(minority, Not(HasSubstr("in generation 1")));
  release();
  for (const int node : {1, 2}) expect_success(*nodes[node], 4);
}

TEST_F(ElasticNodes, ANodeThatRestartsWhileCutOffWaitsAndJoinsAgain) {
  std::vector<Process*> nodes;
  for (const int node : {0, 1, 2}) {
    nodes.push_back(&start_node(node, "1:3", {"--max-restarts=1"},
                                {{"COHORT_NODE_TIMEOUT", "2"}, {"COHORT_STALL_WARNING", "2"}}));
  }
  await_generation(6);
  run_on(0, {"ip", "link", "set", "dev", "wire", "down"});
  await_generation(4);
  ASSERT_TRUE(nodes[0]->wait_for_output("with 2 of the 6 ranks that the job had")) << output();
  run_on(0, {"ip", "link", "set", "dev", "wire", "up"});
  await_generation(6);
  release();
  for (Process* node : nodes) expect_success(*node, 6);
}

TEST_F(ElasticNodes, TheLeastNodesAreEnoughHoweverSmallTheyAre) {
  Process& large = start_node(0, "2:3", {"--rdzv-conf=last_call_timeout=60"}, {}, 3);
  Process& small = start_node(1, "2:3", {}, {}, 1);
  Process& lost = start_node(2, "2:3", {}, {}, 1);
  await_generation(5);
  kill_node(lost);
  await_generation(4);
  release();
  for (Process* node : {&large, &small}) expect_success(*node, 4);
}

TEST_F(ElasticNodes, OfTwoHalvesWithPlainVariablesOnlyOneGoesOn) {
  std::vector<Process*> ranks;
  for (const int rank : {0, 1, 2, 3}) {
    ranks.push_back(&start(on_node(rank / 2, {}), "gloo",
                           rank_variables(rank, 4, 29500,
                                          {{"MASTER_ADDR", "10.77.0.1"},
                                           {"GROUP_RANK", std::to_string(rank / 2)},
                                           {"COHORT_MIN_RANKS", "1"},
                                           {"COHORT_NODE_TIMEOUT", "2"}})));
  }
  await_generation(4);
  run_on(1, {"ip", "link", "set", "dev", "wire", "down"});
  await_generation(2);
  for (const int rank : {2, 3}) EXPECT_THAT(finish(*ranks[rank], 1), HasSubstr("no majority"));
  release();
  for (const int rank : {0, 1}) expect_success(*ranks[rank], 2);
}

}  // namespace
}  // namespace cohort::test
