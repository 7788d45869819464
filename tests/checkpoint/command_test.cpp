// `cohort checkpoint`.
#include "checkpoint/pieces.hpp"

namespace cohort::test {
namespace {

Ended run_checkpoint(Words arguments) {
  arguments.insert(arguments.begin(), {program("cohort"), "checkpoint"});
  return run_command(arguments);
}

TEST(CheckpointCommand, ListsAndMerges) {
  const TempDir parent;
  const fs::path folder = parent.path() / "sharded";
  const Lengths whole{3, 500'000};
  on_ranks("shm", 2, [&](int rank) {
    Counted columns("model.w", whole, {{0, rank * whole[1] / 2}, {3, whole[1] / 2}});
    double rate = 0.5;
    save_sharded(folder, {columns.shard(), {"model\nrate", {&rate, 1}, {}}});
  });
  EXPECT_THAT(run_checkpoint({folder}).output,
              AllOf(ContainsRegex(R"(model\.w +int32 +\[3, 500000\] +2 pieces)"),
                    HasSubstr(R"("model\x0arate"  float64)"),
                    HasSubstr("tensors: 2, bytes: 6000008, files: 2")));

  const fs::path merged = parent.path() / "new/model.safetensors";
  EXPECT_EQ(run_checkpoint({folder, "--merge", merged, "--prefix", "model"}).status, 0);
  const Counted all("w", whole, Box::of(whole));
  EXPECT_TRUE(all.loaded_from(merged) == all.values);
  EXPECT_EQ(list_sharded(merged).size(), 1U);
}

TEST(CheckpointCommand, CopiesTypesThatCohortDoesNotHave) {
  const TempDir folder;
  const std::string json = R"({"a":{"data_offsets":[0,4],"dtype":"F4","shape":[8]},)"
                           R"("b":{"data_offsets":[4,8],"dtype":"NEW","shape":[3]}})";
  write_safetensors(folder.path() / "in", json, {0x64636261, 0x68676665});
  EXPECT_EQ(run_checkpoint({folder.path() / "in", "--merge", folder.path() / "out"}).status, 0);
  EXPECT_THAT(read_file(folder.path() / "out"), testing::EndsWith("abcdefgh"));
}

TEST(CheckpointCommand, FailsWithTheCause) {
  const TempDir folder;
  save_rows(folder.path(), 2);
  const auto error_with = [](const Words& arguments) {
    const Ended ended = run_checkpoint(arguments);
    EXPECT_EQ(ended.status, 1);
    return ended.output;
  };
  const fs::path first = folder.path() / "cohort-00001-of-00002.safetensors";
  EXPECT_THAT(error_with({folder.path(), "--merge", folder.path() / "all.safetensors"}),
              HasSubstr("put it in another folder"));
  EXPECT_THAT(error_with({folder.path(), "--prefix", "x"}), HasSubstr("starts with \"x.\""));
  EXPECT_THAT(error_with({first}), HasSubstr("name their folder"));
  fs::remove(first);
  EXPECT_THAT(error_with({folder.path()}), HasSubstr("00001-of-00002.safetensors\" is missing"));
}

}  // namespace
}  // namespace cohort::test
