// Work::on_completion.
#include <future>
#include <thread>

#include "support/ranks.hpp"

namespace cohort::test {
namespace {

using namespace std::chrono_literals;

class Callbacks : public testing::TestWithParam<std::string> {};
INSTANTIATE_TEST_SUITE_P(, Callbacks, testing::ValuesIn(transports()), backend_name);

// Waits as a user of futures does, outside cohort.
std::exception_ptr await_callback(Work& work) {
  const auto promise = std::make_shared<std::promise<std::exception_ptr>>();
  work.on_completion([promise](const std::exception_ptr& error) { promise->set_value(error); });
  return promise->get_future().get();
}

TEST_P(Callbacks, ComeWithTheResultThoughNobodyWaits) {
  on_ranks(GetParam(), 2, [](int rank) {
    for (int round = 0; round < 20; ++round) {
      std::vector<int> data(round % 2 == 0 ? 1 : 100'000, rank + round);
      std::vector<int> got(data.size());
      Work sum = all_reduce_async(data);
      EXPECT_EQ(await_callback(sum), nullptr);
      EXPECT_THAT(data, Each(1 + (2 * round)));
      Work swap = send_recv_async(data, 1 - rank, got, 1 - rank);
      EXPECT_EQ(await_callback(swap), nullptr);
      EXPECT_EQ(got, data);
      Work tagged = rank == 0 ? world().send_tagged_async(data, 1, round)
                              : world().recv_tagged_async(got, any_source, round);
      EXPECT_EQ(await_callback(tagged), nullptr);
    }
  });
}

TEST(Callback, RunsOnceInOrderBeforeAWaitReturnsAndMayStartACall) {
  on_ranks("shm", 2, [](int rank) {
    std::array first{rank};
    std::array second{10};
    std::array go{0};
    if (rank == 1) recv(go, 0);
    std::string calls;
    Work next;
    Work work = all_reduce_async(first);
    work.on_completion([&](const auto& /*error*/) { calls += 'a'; });
    work.on_completion([&](const auto& /*error*/) {
      calls += 'b';
      next = all_reduce_async(second);
      EXPECT_THAT(error_of([] { barrier(); }), HasSubstr("may not wait"));
      EXPECT_THAT(error_of([&] { next.wait(); }), HasSubstr("may not wait"));
    });
    if (rank == 0) send(go, 1);
    work.wait();
    work.on_completion([&](const auto& /*error*/) { calls += 'c'; });
    EXPECT_EQ(calls, "abc");
    next.wait();
    EXPECT_EQ(second[0], 20);
  });
}

TEST(Callback, GetsTheErrorThatWaitThrows) {
  on_ranks("shm", 2, [](int rank) {
    std::vector<int> data(1 + rank);
    Work work = all_reduce_async(data);
    const std::exception_ptr error = await_callback(work);
    ASSERT_NE(error, nullptr);
    EXPECT_EQ(error_of<MismatchError>([&] { std::rethrow_exception(error); }),
              error_of<MismatchError>([&] { work.wait(); }));
  });
}

TEST(Callback, ThatThrowsOrDropsItsWorkFailsTheJob) {
  for (const bool drops : {false, true}) {
    const auto body = [&](int rank) {
      std::array go{0};
      if (rank == 0) recv(go, 1);
      static Work work;
      work = barrier_async();
      if (rank == 1) {
        work.on_completion([drops](const auto& /*error*/) {
          if (!drops) throw std::runtime_error("on purpose");
          work = {};
        });
        send(go, 0);
      }
      barrier();
    };
    EXPECT_THAT(failure_of("shm", 2, body),
                HasSubstr(drops ? "rank 1 destroyed a pending Work"
                                : "rank 1 threw an exception in a callback of on_completion: on"));
  }
}

TEST(Callback, AwaitedOutsideCohortIsPartOfADeadlock) {
  const auto body = [](int rank) {
    std::array value{0};
    if (rank == 1) return recv(value, 0);
    Work work = barrier_async();
    await_callback(work);
    work.wait();
  };
  EXPECT_THAT(failure_of("shm", 2, body), HasSubstr("deadlock: every rank"));
}

}  // namespace
}  // namespace cohort::test
