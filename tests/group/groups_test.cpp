// Groups: their order, their lifetime, and the lists that are refused.

#include <thread>

#include "os/threads.hpp"
#include "support/ranks.hpp"
#include "support/resources.hpp"

namespace cohort::test {
namespace {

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
    use_groups(10);
    const auto descriptors = open_descriptors();
    const int threads = detail::thread_count();
    const long mapped = mapping_count();
    use_groups(many);
    // The last group may still be closing.
    comes_true(
        [&] { return open_descriptors() <= descriptors && detail::thread_count() <= threads; });
    EXPECT_LE(open_descriptors(), descriptors);
    EXPECT_LE(detail::thread_count(), threads);
    EXPECT_LT(mapping_count(), mapped + (many / 2));  // Allocators map some memory of their own.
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
  EXPECT_THAT(failure_of("shm", 2, body), AllOf(HasSubstr("new_group"), HasSubstr("differ")));
}

}  // namespace
}  // namespace cohort::test
