// The Coordinator, which runs named calls that ranks submit in any order.
#include <algorithm>
#include <csignal>
#include <numeric>
#include <random>
#include <thread>

#include "support/capture.hpp"
#include "support/ranks.hpp"

namespace cohort::test {
namespace {

using namespace std::chrono_literals;
using Floats = std::vector<float>;

constexpr int ranks = 3;

void named_tensors_in_any_order(int rank) {
  Coordinator coordinator(world());
  std::vector<int> order(200);
  std::iota(order.begin(), order.end(), 0);
  std::vector<Floats> tensors(order.size());
  std::mt19937 random(rank);
  int wrong = 0;
  for (int step = 0; step < 100; ++step) {
    std::ranges::shuffle(order, random);
    std::vector<Work> works;
    for (const int id : order) {
      // Halfway through, every cached name changes its length.
      tensors[id].resize((id % 7) + (step / 50));
      std::iota(tensors[id].begin(), tensors[id].end(), (id * 100) + step + rank);
      works.push_back(coordinator.all_reduce("t" + std::to_string(id), tensors[id],
                                             id % 5 == 0 ? Op::max : Op::sum));
      if (random() % 2000 == 0) std::this_thread::sleep_for(2ms);
    }
    for (Work& work : works) work.wait();
    for (const int id : order) {
      int base = (id * 100) + step;
      for (const float value : tensors[id]) {
        if (value != static_cast<float>(id % 5 == 0 ? base + 2 : (3 * base) + 3)) ++wrong;
        ++base;
      }
    }
  }
  EXPECT_EQ(wrong, 0);
}

void every_operation(int rank) {
  Coordinator coordinator;
  std::vector<std::int16_t> shared(3, static_cast<std::int16_t>(rank));
  const std::vector<int> pair{rank, -rank};
  std::vector<int> pairs(6);
  const std::vector<double> uneven(rank, rank + 0.5);
  std::vector<double> joined{9};
  Floats large(400'001, rank + 1.0F);
  std::vector<std::function<Work()>> calls{
      [&] { return coordinator.broadcast("naïve \"name\"", shared, 2); },
      [&] { return coordinator.all_gather("", pair, pairs); },
      [&] { return coordinator.all_gather_v("uneven", uneven, joined); },
      [&] { return coordinator.all_reduce("large", large, {Op::avg, 2, 0.25}); }};
  std::ranges::rotate(calls, calls.begin() + rank);
  std::vector<Work> works(calls.size());
  std::ranges::transform(calls, works.begin(), [](const auto& call) { return call(); });
  EXPECT_EQ(all_reduce_value(1), ranks);  // The world is free meanwhile.
  for (Work& work : works) work.wait();
  EXPECT_THAT(shared, Each(2));
  EXPECT_THAT(pairs, ElementsAre(0, 0, 1, -1, 2, -2));
  EXPECT_THAT(joined, ElementsAre(1.5, 2.5, 2.5));
  EXPECT_EQ(large, Floats(large.size(), 1));
}

void from_many_threads(int rank) {
  Coordinator coordinator;
  std::vector<std::jthread> threads;
  threads.reserve(4);
  for (int id = 0; id < 4; ++id) {
    threads.emplace_back([&, id] {
      for (int step = 0; step < 20; ++step) {
        std::array value{(id * 1000) + step + rank};
        coordinator.all_reduce("thread " + std::to_string(id), value).wait();
        EXPECT_EQ(value[0], (3 * ((id * 1000) + step)) + 3);
      }
    });
  }
}

// Rank 0 submits "b" only once "a" is done, while the others submit "a" late and never wait.
void progress_without_a_waiter(int rank) {
  std::array a{rank};
  std::array b{rank * 10};
  Work outlives;
  Coordinator coordinator;
  if (rank == 0) coordinator.all_reduce("a", a).wait();
  outlives = coordinator.all_reduce("b", b);
  if (rank != 0) {
    std::this_thread::sleep_for(20ms);
    const Work work = coordinator.all_reduce("a", a);
    while (!work.done()) std::this_thread::sleep_for(1ms);
  }
  coordinator = Coordinator();
  EXPECT_TRUE(outlives.done());
  EXPECT_EQ(a[0], 3);
  EXPECT_EQ(b[0], 30);
}

void uneven_data(int rank, AverageOver over) {
  Coordinator coordinator(world(), {.average_over = over});
  for (int epoch = 0; epoch < 2; ++epoch) {
    const int idle = epoch;
    for (int batch = 0; batch < (rank == idle ? 10 : 11); ++batch) {
      Floats mean(5, 6);
      std::array whole{-6};
      std::array highest{-1.0 - rank};
      std::array lowest{rank + 5};
      std::array flag{true};
      std::array sent{rank};
      const std::array one{rank};
      std::vector<int> present;
      std::array works{coordinator.all_reduce("mean", mean, Op::avg),
                       coordinator.all_reduce("whole", whole, Op::avg),
                       coordinator.all_reduce("highest", highest, Op::max),
                       coordinator.all_reduce("lowest", lowest, Op::min),
                       coordinator.all_reduce("flag", flag, Op::avg),
                       coordinator.broadcast("sent", sent, 2),
                       coordinator.all_gather_v("present", one, present)};
      for (Work& work : works) work.wait();
      const int expected = batch == 10 && over == AverageOver::all_ranks ? 4 : 6;
      const int first = batch == 10 && idle == 0 ? 1 : 0;
      EXPECT_THAT(mean, Each(expected));
      EXPECT_EQ(whole[0], -expected);
      EXPECT_EQ(highest[0], -1 - first);
      EXPECT_EQ(lowest[0], 5 + first);
      EXPECT_EQ(flag[0], expected == 6);
      EXPECT_EQ(sent[0], 2);
      EXPECT_EQ(present.size(), batch == 10 ? 2U : 3U);
    }
    const int answer = coordinator.join();
    EXPECT_NE(answer, idle);
    EXPECT_EQ(all_reduce_value(answer, Op::max), answer);
  }
}

class CoordinatorOn : public testing::TestWithParam<std::string> {};

TEST_P(CoordinatorOn, MatchesTwoHundredNamesInAnyOrder) {
  on_ranks(GetParam(), ranks, named_tensors_in_any_order);
}

TEST_P(CoordinatorOn, RunsEveryOperationFromAnyThreadAndJoins) {
  on_ranks(GetParam(), ranks, [](int rank) {
    every_operation(rank);
    from_many_threads(rank);
    progress_without_a_waiter(rank);
    uneven_data(rank, AverageOver::all_ranks);
    uneven_data(rank, AverageOver::active_ranks);
  });
}

TEST_P(CoordinatorOn, MismatchNamesTheTensorAndTheRanks) {
  const auto body = [](int rank) {
    Coordinator coordinator;
    Floats data(1000);
    coordinator.all_reduce("fc.weight", data).wait();
    data.resize(1000 - rank);
    coordinator.all_reduce("fc.weight", data).wait();
  };
  EXPECT_THAT(failure_of(GetParam(), 2, body),
              AllOf(HasSubstr("tensor \"fc.weight\" differs"),
                    HasSubstr("rank 0 passed all_reduce of 1000 float32 (sum)"),
                    HasSubstr("rank 1 passed all_reduce of 999 float32 (sum)")));
}

INSTANTIATE_TEST_SUITE_P(Each, CoordinatorOn, testing::ValuesIn(backends()), backend_name);

TEST(Coordinator, TenAndElevenBatchesNeedJoin) {
  const auto train = [](Coordinator& coordinator, int rank) {
    Floats data(8);
    for (int batch = 0; batch < 10 + rank; ++batch) coordinator.all_reduce("gradient", data).wait();
  };
  on_ranks("shm", 2, [&](int rank) {
    Coordinator coordinator;
    train(coordinator, rank);
    EXPECT_EQ(coordinator.join(), 1);
  });
  const auto without_join = [&](int rank) {
    Coordinator coordinator;
    train(coordinator, rank);
  };
  EXPECT_THAT(failure_of("shm", 2, without_join),
              AllOf(ContainsRegex("rank 0 (left|dropped)"), HasSubstr("tensor \"gradient\"")));

  const auto told = [&](int rank) {
    Coordinator coordinator;
    if (rank == 0) return train(coordinator, rank);
    force_print(error_of<PeerError>([&] { train(coordinator, rank); }));
  };
  const auto previous = std::signal(SIGTERM, SIG_IGN);
  EXPECT_THAT(stdout_of([&] { failure_of("shm", 2, told); }),
              HasSubstr("end each rank's loop with join()"));
  std::signal(SIGTERM, previous);
}

TEST(Coordinator, JoinReturnsTheLastRankEvenWithinOneRound) {
  on_ranks("shm", 3, [](int rank) {
    Coordinator coordinator;
    barrier();
    if (rank == 1) std::this_thread::sleep_for(700ms);
    EXPECT_EQ(coordinator.join(), 1);
  });
}

// The rank with one more batch cannot join before the other has, however the two are scheduled.
TEST(Coordinator, JoinReturnsTheLastRankThoughItFollowsClosely) {
  on_ranks("shm", 2, [](int rank) {
    Coordinator coordinator;
    std::mt19937 random(rank);
    int wrong = 0;
    for (int epoch = 0; epoch < 2000; ++epoch) {
      const int last = epoch / 3 % 2;
      std::array value{1};
      if (random() % 4 == 0) std::this_thread::sleep_for(random() % 300 * 1us);
      if (rank == last) coordinator.all_reduce("extra", value).wait();
      if (coordinator.join() != last) ++wrong;
    }
    EXPECT_EQ(wrong, 0);
  });
}

TEST(Coordinator, RanksThatJoinTogetherAgreeOnTheLast) {
  on_ranks("shm", 3, [](int /*rank*/) {
    Coordinator coordinator;
    std::vector<int> answers(200);
    for (int& answer : answers) answer = coordinator.join();
    EXPECT_THAT(all_gather_value(answers), Each(answers));
  });
}

TEST(Coordinator, CrossedNamesWarnAndThenTimeOut) {
  const std::string errors = stderr_of([] {
    const auto body = [](int rank) {
      Coordinator coordinator;
      Floats data(1);
      const CallOptions call{.timeout = rank == 0 ? 1s : 30s};
      const auto wait = [&] {
        coordinator.all_reduce(rank == 0 ? "a" : "b", data, {}, call).wait();
      };
      EXPECT_THAT(error_of<TimeoutError>(wait), AllOf(HasSubstr("\"a\""), HasSubstr("rank 1")));
    };
    on_ranks("shm", 2, body, {.settings = {{"stall_warning", "0.1"}}});
  });
  EXPECT_THAT(errors, ContainsRegex("tensor \"a\" .* has waited .* for rank 1"));
  EXPECT_THAT(errors, ContainsRegex("tensor \"b\" .* has waited .* for rank 0"));
}

void one_rank_is_late(int rank) {
  Coordinator coordinator;
  Floats data(1, 1);
  if (rank == 1) std::this_thread::sleep_for(1500ms);
  coordinator.all_reduce("conv1.bias", data).wait();
  EXPECT_EQ(data[0], 2);
}

TEST(Coordinator, StallOnAnIdleRankNamesTheTensorAndTheRank) {
  const Options options{.settings = {{"stall_warning", "0.2"}}};
  EXPECT_THAT(stderr_of([&] { on_ranks("shm", 2, one_rank_is_late, options); }),
              AllOf(HasSubstr("tensor \"conv1.bias\""), HasSubstr("rank 1")));
}

TEST(Coordinator, HonoursHorovodsStallVariables) {
  SKIP_UNLESS(has_backend("horovod"), "the horovod backend");
  const auto body = [](int rank) {
    ::setenv("HOROVOD_STALL_CHECK_TIME_SECONDS", "soon", 1);
    EXPECT_THAT(error_of([] { return Coordinator(); }),
                HasSubstr("HOROVOD_STALL_CHECK_TIME_SECONDS"));
    ::setenv("HOROVOD_STALL_CHECK_TIME_SECONDS", "0.2", 1);
    one_rank_is_late(rank);

    ::setenv("HOROVOD_STALL_CHECK_DISABLE", "1", 1);
    ::setenv("HOROVOD_STALL_SHUTDOWN_TIME_SECONDS", "0.6", 1);
    Coordinator coordinator;
    Floats data(1);
    coordinator.all_reduce(rank == 0 ? "left" : "right", data).wait();
  };
  std::string failure;
  const std::string errors = stderr_of([&] { failure = failure_of("horovod", 2, body); });
  EXPECT_THAT(errors, AllOf(HasSubstr("tensor \"conv1.bias\""), Not(HasSubstr("\"left\""))));
  EXPECT_THAT(failure, ContainsRegex("tensor \"(left|right)\" .* has waited"));
}

TEST(Coordinator, RefusesBadArgumentsAndGoesOn) {
  on_ranks("shm", 2, [](int rank) {
    Coordinator coordinator;
    Floats data(4, 1);
    std::vector<int> whole(4);
    const auto refusal = [](const auto& submit) { return error_of([&] { submit().wait(); }); };
    EXPECT_THAT(refusal([&] { return coordinator.all_reduce("x", data, Op::bit_or); }),
                HasSubstr("bit_or of float32"));
    EXPECT_THAT(refusal([&] { return coordinator.all_reduce("x", whole, {Op::sum, 2}); }),
                HasSubstr("scaling"));
    EXPECT_THAT(refusal([&] { return coordinator.broadcast("x", data, 2); }),
                HasSubstr("root is rank 2"));
    EXPECT_THAT(refusal([&] { return coordinator.all_gather("x", data, data); }),
                HasSubstr("needs 8"));
    EXPECT_THAT(refusal([&] { return coordinator.all_gather_v("x", data, data); }),
                HasSubstr("resized"));
    EXPECT_THAT(refusal([&] { return coordinator.all_gather_v("x", data, whole); }),
                HasSubstr("int32"));
    EXPECT_THAT(refusal([&] { return coordinator.all_reduce(std::string(5000, 'x'), data); }),
                HasSubstr("4096 bytes"));
    EXPECT_THAT(refusal([&] { return coordinator.all_reduce("x", {nullptr, 1, DataType::int8}); }),
                HasSubstr("null"));

    if (rank == 1) barrier();
    Work work = coordinator.all_reduce("x", data);
    if (rank == 0) {
      EXPECT_THAT(refusal([&] { return coordinator.all_reduce("x", data); }),
                  HasSubstr("in flight"));
      barrier();
    }
    work.wait();
    EXPECT_THAT(data, Each(2));
  });
}

TEST(Coordinator, AndGradientSyncMayOutliveTheirScope) {
  initialize("shm");
  Coordinator coordinator;
  GradientSync sync({{"w", 1}});
  finalize();
  EXPECT_THAT(error_of([&] { coordinator.all_reduce("x", sync.gradient(0)).wait(); }),
              HasSubstr("after finalize"));
  EXPECT_THAT(error_of([&] { coordinator.join(); }), HasSubstr("after finalize"));
  sync.ready(0);
  EXPECT_THAT(error_of([&] { sync.finish(); }), HasSubstr("after finalize"));
}

TEST(Coordinator, WorksOutsideAScope) {
  Floats data(3, 5);
  Coordinator alone;
  alone.all_reduce("x", data, Op::avg).wait();
  EXPECT_THAT(data, Each(5));
  EXPECT_EQ(alone.join(), 0);
}

TEST(Coordinator, UsesTheRanksOfItsGroup) {
  on_ranks("shm", 3, [](int rank) {
    const auto group = new_group({2, 0});
    if (!group) return;
    std::array value{rank};
    Coordinator(*group).broadcast("x", value, 0).wait();
    EXPECT_EQ(value[0], 2);
  });
}

}  // namespace
}  // namespace cohort::test
