// Which checkpoints a CheckpointManager keeps, and what a resumed run gets from it.
#include <cmath>

#include "checkpoint/pieces.hpp"

namespace cohort::test {
namespace {

class ManagerSaving : public testing::TestWithParam<bool> {};

TEST_P(ManagerSaving, KeepsTheLastAndTheBestAcrossRestarts) {
  const TempDir root;
  root.put("step-00000000/notes", "not a checkpoint");
  root.put("step-5/notes", "not the manager's name");
  const std::vector<std::optional<double>> scores{-3, -1, NAN, -1, -2, std::nullopt, -9};
  const CheckpointOptions options{.keep_last = 2, .keep_best = 1, .in_background = GetParam()};
  for (const std::size_t end : {3, 7}) {
    on_ranks("shm", 2, [&](int) {
      CheckpointManager manager(root.path(), options);
      const auto latest = manager.latest();
      EXPECT_EQ(latest.has_value(), end == 7);
      for (std::size_t step = latest ? manager.load(*latest).step + 1 : 1; step <= end; ++step) {
        manager.save({.step = step, .score = scores[step - 1]},
                     {Counted::rows(6, 2, static_cast<int>(step)).shard()});
      }
    });
  }
  EXPECT_THAT(names_in(root.path()), ElementsAre("step-00000000", "step-00000002", "step-00000006",
                                                 "step-00000007", "step-5"));
  CheckpointManager manager(root.path());
  EXPECT_EQ(base_in(*manager.best()), 2);
  EXPECT_EQ(base_in(*manager.latest()), 7);
  EXPECT_EQ(manager.load(root.path() / "step-00000006").score, std::nullopt);
}

INSTANTIATE_TEST_SUITE_P(InBackground, ManagerSaving, testing::Bool());

TEST(Manager, ResumesTheSamplerAndEachRanksRandomState) {
  const TempDir root;
  const auto state_of = [](int rank) { return std::string(3 + rank, '\0') + "\xff"; };
  on_ranks("shm", 3, [&](int rank) {
    CheckpointManager(root.path())
        .save({.step = 9, .epoch = UINT64_MAX, .batch = 4, .random_state = state_of(rank)}, {});
  });
  on_ranks("shm", 4, [&](int rank) {
    CheckpointManager manager(root.path());
    EXPECT_EQ(manager.best(), std::nullopt);
    const RunProgress progress = manager.load(*manager.latest());
    EXPECT_EQ(progress.epoch, UINT64_MAX);
    EXPECT_EQ(progress.batch, 4U);
    EXPECT_EQ(progress.random_state, rank < 3 ? state_of(rank) : "");
  });
}

TEST(Manager, RefusesWhatWouldLoseACheckpoint) {
  const TempDir root;
  EXPECT_THAT(error_of([&] { CheckpointManager(root.path(), {.keep_last = 0}); }),
              HasSubstr("nothing would be kept"));
  CheckpointManager manager(root.path(), {.keep_last = 0, .keep_best = 1});
  EXPECT_EQ(CheckpointManager(root.path() / "new").latest(), std::nullopt);
  EXPECT_THAT(error_of([&] { manager.save({.step = 1}, {}); }), HasSubstr("has no score"));
  const fs::path first = manager.save({.step = 5, .score = 1}, {});
  EXPECT_THAT(error_of([&] { manager.save({.step = 4, .score = 2}, {}); }),
              HasSubstr("step-00000005\" is a later step"));

  // One whose score cannot be read may be the best.
  fs::resize_file(first / "cohort-00001-of-00001.safetensors", 10);
  testing::internal::CaptureStderr();
  manager.save({.step = 6, .score = 0}, {});
  EXPECT_THAT(testing::internal::GetCapturedStderr(), HasSubstr("no old checkpoint was removed"));
  EXPECT_THAT(names_in(root.path()), ElementsAre("step-00000005", "step-00000006"));
  EXPECT_THAT(error_of([&] { static_cast<void>(manager.best()); }), HasSubstr("step-00000005"));
}

}  // namespace
}  // namespace cohort::test
