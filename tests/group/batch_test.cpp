// CallBatch on host backends, which run its calls side by side.
#include <array>

#include "support/ranks.hpp"

namespace cohort::test {
namespace {

class Batches : public testing::TestWithParam<std::string> {};

INSTANTIATE_TEST_SUITE_P(, Batches, testing::ValuesIn(transports()), backend_name);

TEST_P(Batches, RunEveryKindOfCallAgainAndAgain) {
  on_ranks(GetParam(), 3, [](int rank) {
    const int left = (rank + 2) % 3;
    const int right = (rank + 1) % 3;
    // No backend buffers a message of this size, so the sends alone would wait for each other.
    std::vector<int> sent(1'000'000);
    std::vector<int> received(sent.size());
    std::array<int, 1> sum{};
    std::array<int, 1> from_root{};
    std::array<int, 3> gathered{};
    std::array<int, 1> part{};
    CallBatch batch;
    batch.send(sent, right).all_reduce(sum).broadcast(from_root, 2);
    batch.all_gather(std::span(sent).first(1), gathered);
    batch.reduce_scatter(std::span(sent).first(3), part, Op::max).recv(received, left);
    for (int round = 0; round < 2; ++round) {
      std::ranges::fill(sent, rank + round);
      sum[0] = from_root[0] = rank + round;
      round == 0 ? batch.run() : batch.run_async().wait();
      EXPECT_EQ(received, std::vector(sent.size(), left + round));
      EXPECT_EQ(sum[0], 3 + (3 * round));
      EXPECT_EQ(from_root[0], 2 + round);
      EXPECT_THAT(gathered, ElementsAre(round, round + 1, round + 2));
      EXPECT_EQ(part[0], 2 + round);
    }
  });
}

TEST(Batch, OfTheMostCallsOutlivesItsObject) {
  on_ranks("shm", 2, [](int rank) {
    std::vector<int> data(COHORT_BATCH_LIMIT, rank + 1);
    Work work = [&] {
      CallBatch batch;
      for (int& value : data) batch.all_reduce({&value, 1});
      EXPECT_THAT(error_of([&] { batch.all_reduce(data); }), HasSubstr("2048 calls at most"));
      return batch.run_async();
    }();
    work.wait();
    EXPECT_EQ(data, std::vector(data.size(), 3));
  });
}

TEST(Batch, WithOneBadCallStartsNone) {
  on_ranks("shm", 2, [](int rank) {
    std::vector<int> a(4, rank + 1);
    std::vector<int> b(4);
    const auto refusal = [&](const auto& add_more) {
      CallBatch batch;
      add_more(batch.all_reduce(a));
      return error_of([&] { batch.run(); });
    };
    EXPECT_THAT(refusal([&](CallBatch& batch) { batch.send(b, 5); }),
                HasSubstr("the destination is rank 5"));
    EXPECT_THAT(refusal([&](CallBatch& batch) { batch.recv(b, rank); }), HasSubstr("names itself"));
    EXPECT_THAT(refusal([&](CallBatch& batch) { batch.send(std::span(a).last(1), 1 - rank); }),
                HasSubstr("calls 0 and 1 of the batch overlap"));
    EXPECT_THAT(
        refusal([&](CallBatch& batch) { batch.all_reduce({b.data(), 4, Device::cuda(0)}); }),
        HasSubstr("call 1 of the batch is on another device"));
    CallBatch().run();
    CallBatch().run_async().wait();
    all_reduce(a);
    EXPECT_EQ(a, std::vector(4, 3));
  });
}

TEST(Batch, ThatDiffersBetweenRanksIsAMismatch) {
  const auto body = [](int rank) {
    std::array<int, 1> a{};
    std::array<int, 1> b{};
    rank == 0 ? CallBatch().all_reduce(a).all_reduce(b).run() : all_reduce(a);
  };
  EXPECT_THAT(failure_of("shm", 2, body), HasSubstr("in a batch of 2 collectives"));
}

}  // namespace
}  // namespace cohort::test
