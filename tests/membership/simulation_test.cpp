// The membership of an elastic job under simulated faults. SIMULATIONS sets how many random
// histories are explored.
#include "simulation.hpp"

#include <gmock/gmock.h>

#include "support/command.hpp"

namespace cohort::test {
namespace {

using namespace std::chrono_literals;
using detail::membership::Ending;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

constexpr auto silence = Simulation::silence;
// Far less than it takes to find a rank silent.
constexpr auto moment = 200ms;

Simulation founded(const std::vector<int>& nodes, std::uint64_t seed = 0, int min_ranks = 1) {
  Simulation job(seed, nodes, min_ranks);
  job.run_for(moment);
  EXPECT_NE(job.settled(), nullptr);
  return job;
}

std::string fate_of(const Simulation& job, int index) {
  return job.processes[index].member->ending().value_or(Ending()).failure.message;
}

// After the faults have ended, the processes that remain must come to work together.
void expect_recovery(Simulation& job) {
  job.before_delivery = nullptr;
  job.heal();
  for (int round = 0; round < 40 && (job.settled() == nullptr && !job.survivors().empty()); ++round)
    job.run_for(silence / 4);
  EXPECT_THAT(job.violations, IsEmpty()) << job.describe();
  EXPECT_TRUE(job.settled() != nullptr || job.survivors().empty()) << job.describe();
}

TEST(Membership, DeathsNeedNoMajorityAndNoWait) {
  Simulation job = founded({0, 1, 2, 3, 4});
  for (const int victim : {0, 1, 2, 4}) job.kill(victim);
  job.run_for(moment);
  ASSERT_NE(job.settled(), nullptr);
  EXPECT_THAT(job.survivors(), ElementsAre(3));
}

TEST(Membership, OnlyTheMajorityOfAPartitionGoesOn) {
  Simulation job = founded({0, 0, 1, 1, 2});
  job.isolate({0});
  for (const int index : {0, 2}) job.suspect(index);
  job.run_for(2 * silence);
  EXPECT_THAT(job.survivors(), ElementsAre(2, 3, 4));
  EXPECT_NE(job.settled(), nullptr);
  EXPECT_THAT(fate_of(job, 0), HasSubstr("the 2 of 5 ranks that remain here are no majority"));
}

TEST(Membership, OfTwoEqualHalvesThatOfRankZeroGoesOn) {
  Simulation job = founded({0, 0, 1, 1});
  job.isolate({0});
  for (const int index : {1, 3}) job.suspect(index);
  job.run_for(2 * silence);
  EXPECT_THAT(job.survivors(), ElementsAre(0, 1));
}

TEST(Membership, ARowOfSilentRanksCostsOneWait) {
  Simulation job = founded({0, 0, 0, 0, 1, 1, 1, 1, 1});
  job.isolate({0});
  job.suspect(8);
  job.run_for(silence * 3 / 2);
  EXPECT_EQ(job.processes[8].member->generation()->size(), 5);
}

TEST(Membership, AStoppedRankThatWakesAfterTheOthersHaveEndedDoesNotGoOnAlone) {
  for (const std::vector<int>& nodes : {std::vector{0, 0, 0}, {0, 1, 2}}) {
    Simulation job = founded(nodes);
    job.stop(2);
    job.suspect(0);
    job.run_for(2 * silence);
    // The news of its being dropped is lost with them.
    for (const int index : {0, 1}) job.kill(index);
    job.lose_messages();
    job.resume(2);
    job.run_for(2 * silence);
    EXPECT_THAT(fate_of(job, 2), HasSubstr("may have gone on without it"));
  }
}

TEST(Membership, AJobThatWasStoppedAsAWholeLosesNothing) {
  Simulation job = founded({0, 0, 1});
  job.kill(1);
  for (const int index : {0, 2}) job.stop(index);
  job.run_for(5 * silence);
  job.heal();
  job.run_for(moment);
  EXPECT_THAT(job.survivors(), ElementsAre(0, 2));
  job.kill(0);
  job.run_for(moment);
  EXPECT_NE(job.settled(), nullptr);
}

TEST(Membership, ADroppedRankCannotEndTheJob) {
  Simulation job = founded({0, 1, 2});
  job.isolate({2});
  job.suspect(0);
  job.run_for(2 * silence);
  job.processes[2].member->end_job({true, {.message = "a late exception"}}, true);
  job.send_outbox(2);
  expect_recovery(job);
  job.run_for(moment);
  EXPECT_THAT(job.survivors(), ElementsAre(0, 1));
}

TEST(Membership, AnAgreementThatOneRankHasCompletedReachesTheNextGeneration) {
  Simulation job = founded({0, 0, 0});
  EXPECT_TRUE(job.processes[2].member->complete_agreement(0, 1));
  job.kill(0);
  job.run_for(moment);
  EXPECT_FALSE(job.processes[1].member->complete_agreement(0, 1));
  EXPECT_EQ(job.processes[1].member->generation()->agreements, 1U);
  const int late = job.add_newcomer(0);
  job.run_for(moment);
  EXPECT_THAT(fate_of(job, late), HasSubstr("too late"));
}

struct Fault {
  const char* name;
  void (*strike)(Simulation& job, int victim);
  bool may_end_job = false;
};

// Strikes each rank with the fault at each message of a regrouping that `begin` causes.
void strike_at_every_message(const Fault& fault, const std::function<void(Simulation&)>& begin) {
  const std::vector nodes{0, 0, 1, 2, 3};
  Simulation undisturbed = founded(nodes);
  const int first = undisturbed.delivered;
  begin(undisturbed);
  while (undisturbed.settled() == nullptr || undisturbed.settled()->number == 0)
    undisturbed.run_for(1ms);
  ASSERT_GT(undisturbed.delivered, first + 10);

  for (int message = first; message < undisturbed.delivered; ++message) {
    for (int victim = 0; victim < std::ssize(undisturbed.processes); ++victim) {
      SCOPED_TRACE(testing::Message() << fault.name << ' ' << victim << " at " << message);
      Simulation job = founded(nodes);
      begin(job);
      job.before_delivery = [&](int delivered) {
        if (delivered == message) fault.strike(job, victim);
      };
      job.run_for(2 * silence);
      expect_recovery(job);
      // A partition may leave no quorum if it comes just as a rank leaves. No other fault costs
      // more than the ranks that it has struck.
      if (!fault.may_end_job) {
        EXPECT_GE(job.survivors().size() + 1, undisturbed.survivors().size()) << job.describe();
      }
      if (testing::Test::HasFailure()) return;
    }
  }
}

class AtEveryMessage : public testing::TestWithParam<Fault> {};

TEST_P(AtEveryMessage, OfARegroupingAfterRankZeroHasDied) {
  strike_at_every_message(GetParam(), [](Simulation& job) { job.kill(0); });
}

TEST_P(AtEveryMessage, OfARegroupingInWhichOneJoinsAndOneLeaves) {
  strike_at_every_message(GetParam(), [](Simulation& job) {
    job.add_newcomer(4);
    job.ask_to_leave(2);
  });
}

INSTANTIATE_TEST_SUITE_P(
    Membership, AtEveryMessage,
    testing::Values(Fault{"Death", [](Simulation& job, int victim) { job.kill(victim); }},
                    Fault{"Stop", [](Simulation& job, int victim) { job.stop(victim); }},
                    Fault{"Partition",
                          [](Simulation& job, int victim) {
                            job.isolate({job.processes[victim].node});
                          },
                          true}),
    [](const auto& each) { return each.param.name; });

void strike_at_random(Simulation& job, bool only_deaths) {
  const auto any = [&] { return static_cast<int>(job.random() % job.processes.size()); };
  const auto any_node = [&] { return job.processes[any()].node; };
  switch (job.random() % (only_deaths ? 4 : 11)) {
    case 0:
    case 1:
      return job.kill(any());
    case 2:
      if (job.processes.size() < 10) job.add_newcomer(static_cast<int>(job.random() % 4));
      return;
    case 3:
    case 4:
      return job.suspect(any());
    case 5:
      return job.ask_to_leave(any());
    case 6:
      return job.stop(any());
    case 7:
      return job.isolate({any_node(), any_node()});
    case 8:
      return job.cut(any_node(), any_node());
    case 9:
      return job.lose_messages();
    default:
      return job.heal();
  }
}

// Returns how many generations the history has had.
std::uint64_t explore(std::uint64_t seed, bool only_deaths) {
  std::mt19937_64 shape(seed);
  std::vector<int> nodes(2 + (shape() % 5));
  const std::uint64_t node_count = 1 + (shape() % 4);
  for (std::size_t rank = 1; rank < nodes.size(); ++rank)
    nodes[rank] = static_cast<int>(shape() % node_count);
  Simulation job = founded(nodes, seed);
  if (!only_deaths && shape() % 3 == 0) job.longest_delay = silence * (1 + (shape() % 6)) / 4;
  for (int fault = 0; fault < 12; ++fault) {
    // Faults come both between regroupings and between two messages of one.
    const int at = job.delivered + static_cast<int>(shape() % 30);
    job.before_delivery = [&](int delivered) {
      if (delivered == at) strike_at_random(job, only_deaths);
    };
    strike_at_random(job, only_deaths);
    job.run_for(shape() % 3 == 0 && !only_deaths ? silence * 3 / 2 : 50ms);
  }
  job.longest_delay = 2ms;
  job.run_for(only_deaths ? 0ms : 2 * silence);
  expect_recovery(job);
  for (int index = 0; index < std::ssize(nodes) && only_deaths; ++index) {
    EXPECT_TRUE(job.processes[index].is_dead || !job.processes[index].is_gone())
        << fate_of(job, index);
  }
  return job.generation_count();
}

void explore_many(bool only_deaths) {
  const std::uint64_t count = number_in_variable("SIMULATIONS", 400);
  std::uint64_t generations = 0;
  for (std::uint64_t seed = 0; seed < count && !testing::Test::HasFailure(); ++seed) {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    generations += explore(seed, only_deaths);
  }
  EXPECT_GT(generations, 2 * count) << "the histories hardly regroup";
}

TEST(Membership, RandomDeathsCostNoOtherRank) { explore_many(true); }

TEST(Membership, RandomFaultsNeverSplitAJobNorLeaveItStuck) { explore_many(false); }

}  // namespace
}  // namespace cohort::test
