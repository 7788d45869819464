// What the Coordinator's rounds cost, in basic blocks run and in words sent. Two threads are the
// ranks. Every round has both of them, so the counts are the same in every run.
#include "training/pending_tensors.hpp"

#include <barrier>
#include <deque>
#include <functional>
#include <numeric>
#include <random>
#include <set>
#include <thread>

#include "support/ranks.hpp"

namespace {
thread_local std::uint64_t steps = 0;
}

// The copies of PendingTensors and Negotiator that this test links call it in every basic block.
extern "C" void __sanitizer_cov_trace_pc() { ++steps; }

namespace cohort::test {
namespace {

using namespace std::chrono_literals;
using detail::PendingTensors;
using detail::RankState;
using detail::Report;

struct Meeting {
  std::barrier<> barrier{2};
  std::array<std::vector<std::uint64_t>, 2> words;
  std::vector<Report> reports{2};
};

class ThreadPeers {
 public:
  ThreadPeers(Meeting& meeting, int rank) : meeting_(meeting), rank_(rank) {}

  void bit_and(std::vector<std::uint64_t>& words) {
    sent += words.size();
    meeting_.words.at(rank_) = words;
    meeting_.barrier.arrive_and_wait();
    for (std::size_t i = 0; i < words.size(); ++i) words[i] &= meeting_.words.at(1 - rank_).at(i);
    meeting_.barrier.arrive_and_wait();
  }

  std::vector<Report> gather(const Report& report) {
    sent += report.cached.size() + report.uncached.size();
    meeting_.reports[rank_] = report;
    meeting_.barrier.arrive_and_wait();
    std::vector<Report> all = meeting_.reports;
    meeting_.barrier.arrive_and_wait();
    return all;
  }

  std::uint64_t sent = 0;

 private:
  Meeting& meeting_;
  int rank_;
};

enum class Pace : std::uint8_t { at_once, in_turn, shuffled_in_turn, reversed_in_turn, joined };

struct Pattern {
  std::string name;
  std::array<Pace, 2> paces;
  bool own_scales = false;  ///< No two names can be fused.
  bool stalls = false;      ///< A name passes the stall warning in every round.
};

void PrintTo(const Pattern& pattern, std::ostream* out) { *out << pattern.name; }

struct Cost {
  double steps = 0;
  double sent = 0;
};

// One rank's part in two steps: one with new names, and one with those that the cache has kept.
Cost run_rank(const Pattern& pattern, int count, int rank, Meeting& meeting) {
  // The cache and the bits are small, so that a few thousand names outgrow them.
  PendingTensors tensors(detail::Negotiator({0, 1}, 1 << 20, 64), pattern.stalls ? 10s : 1000h, 2);
  ThreadPeers threads(meeting, rank);
  const PendingTensors::Peers peers{std::bind_front(&ThreadPeers::bit_and, &threads),
                                    std::bind_front(&ThreadPeers::gather, &threads)};
  const Pace pace = pattern.paces.at(rank);
  std::vector<int> order(count);
  std::iota(order.begin(), order.end(), 0);
  if (pace == Pace::reversed_in_turn) std::ranges::reverse(order);
  if (pace == Pace::shuffled_in_turn) std::ranges::shuffle(order, std::mt19937(rank));

  std::deque<PendingTensors::Item> items;
  detail::Deadline now;
  for (int step = 0; step < 2; ++step) {
    std::set<std::string> finished;
    for (int next = 0, round = 0; std::cmp_less(finished.size(), count); ++round, now += 1s) {
      if (round > count) throw std::logic_error("some names never became ready");
      const int end = pace == Pace::joined ? 0 : pace == Pace::at_once ? count : next + 1;
      for (; next < std::min(end, count); ++next) {
        const int id = order[next];
        const detail::TensorSignature signature{.count = 1,
                                                .prescale = pattern.own_scales ? id + 1.0 : 1};
        tensors.add(items.emplace_back(
            detail::Submission{{std::to_string(id), signature}, {}, {}, nullptr, {}},
            pattern.stalls && pace == Pace::at_once ? now + (next * 1s) : now, 1000h));
      }
      const RankState state = pace == Pace::joined ? RankState::joined : RankState::active;
      for (const auto& batch : tensors.negotiate(peers, state, 0, now).batches) {
        for (const std::uint32_t slot : batch) {
          const std::string& name = tensors.negotiator().at(slot).name;
          EXPECT_TRUE(finished.insert(name).second) << name;
          if (pace == Pace::joined) continue;
          EXPECT_EQ(tensors.at(slot).name, name);
        }
      }
    }
    EXPECT_EQ(tensors.most_urgent(), nullptr);
  }
  return {static_cast<double>(steps), static_cast<double>(threads.sent)};
}

Cost cost_of(const Pattern& pattern, int count) {
  Meeting meeting;
  std::array<Cost, 2> costs;
  {
    const std::jthread first([&] { costs[0] = run_rank(pattern, count, 0, meeting); });
    const std::jthread second([&] { costs[1] = run_rank(pattern, count, 1, meeting); });
  }
  return {costs[0].steps + costs[1].steps, costs[0].sent + costs[1].sent};
}

class RoundCost : public testing::TestWithParam<Pattern> {};

TEST_P(RoundCost, TenTimesTheNamesCostAboutTenTimesTheWork) {
  const Cost few = cost_of(GetParam(), 200);
  const Cost many = cost_of(GetParam(), 2000);
  ASSERT_GT(few.steps, 200) << "the counter must see the rounds";
  // Sorting and searching add a logarithm.
  EXPECT_LT(many.steps / few.steps, 14);
  EXPECT_LT(many.sent / few.sent, 14);
}

INSTANTIATE_TEST_SUITE_P(
    Each, RoundCost,
    testing::Values(Pattern{"BothAtOnce", {Pace::at_once, Pace::at_once}},
                    Pattern{"BothInTurn", {Pace::in_turn, Pace::in_turn}},
                    Pattern{"OneInTurn", {Pace::at_once, Pace::in_turn}},
                    Pattern{"OneShuffled", {Pace::shuffled_in_turn, Pace::at_once}},
                    Pattern{"Opposite", {Pace::in_turn, Pace::reversed_in_turn}},
                    Pattern{"BothShuffled", {Pace::shuffled_in_turn, Pace::shuffled_in_turn}},
                    Pattern{"OneJoined", {Pace::joined, Pace::at_once}},
                    Pattern{"NoneFusable", {Pace::at_once, Pace::at_once}, true},
                    Pattern{"Stalling", {Pace::at_once, Pace::reversed_in_turn}, false, true}),
    testing::PrintToStringParamName());

}  // namespace
}  // namespace cohort::test
