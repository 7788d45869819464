// A damaged checkpoint or a bad shard gives every rank an error that says where the fault is.
#include <sys/stat.h>

#include <random>

#include "checkpoint/pieces.hpp"

namespace cohort::test {
namespace {

constexpr const char* second_file = "cohort-00002-of-00003.safetensors";

// Both ranks must get the same error, keep their memory, and be able to go on.
void expect_refusal(const fs::path& folder, const testing::Matcher<std::string>& cause,
                    const std::function<void(Shard&)>& change_on_rank_1 = {}) {
  on_ranks("shm", 2, [&](int rank) {
    Counted piece = Counted::rows(6, 2, 500);
    Shard shard = piece.shard();
    if (rank == 1 && change_on_rank_1) change_on_rank_1(shard);
    const std::string error = error_of([&] { load_sharded(folder, {shard}); });
    EXPECT_THAT(error, AllOf(HasSubstr(folder.native()), cause));
    EXPECT_EQ(piece.values, Counted::rows(6, 2, 500).values);
    EXPECT_THAT(all_gather_value(error), Each(error));
  });
}

TEST(DamagedCheckpoint, NamesTheFileAndTheTensor) {
  const TempDir folder;
  const fs::path file = folder.path() / second_file;
  const auto names = [](const char* cause) {
    return AllOf(HasSubstr(second_file), HasSubstr("tensor \"w\""), HasSubstr(cause));
  };
  save_rows(folder.path(), 3);
  const std::string bytes = read_file(file);
  for (const std::size_t length : {bytes.size() - 1, std::size_t{40}, std::size_t{0}}) {
    write_bytes(file, bytes.substr(0, length));
    expect_refusal(folder.path(), names("is cut short"));
  }
  write_bytes(file, bytes + "x");
  expect_refusal(folder.path(), names("1 stray bytes"));
  write_bytes(file, "version https://git-lfs.github.com/spec/v1\n");
  expect_refusal(folder.path(), names("git lfs pull"));
  fs::remove(file);
  expect_refusal(folder.path(), AllOf(names("is missing"), HasSubstr("[2:4, 0:2] of [6, 2]")));
  ::mkfifo(file.c_str(), 0600);
  expect_refusal(folder.path(), names("not a regular file"));
  fs::remove(file);

  write_bytes(file, bytes);
  write_bytes(folder.path() / "copy.safetensors", bytes);
  expect_refusal(folder.path(), AllOf(names("overlap"), HasSubstr("copy.safetensors")));
  fs::remove(folder.path() / "copy.safetensors");
  save_rows(folder.path(), 3);
  write_bytes(file, bytes);
  expect_refusal(folder.path(), names("another save"));
}

TEST(DamagedCheckpoint, OfALaterVersionSaysSo) {
  const TempDir folder;
  write_safetensors(folder.path() / "a.safetensors",
                    R"({"__metadata__":{"cohort":"{\"version\":2}"}})", {});
  expect_refusal(folder.path(), HasSubstr("version 2 of cohort's format"));
}

TEST(DamagedCheckpoint, OfPyTorchWithoutItsFirstPieceIsNoticed) {
  const TempDir folder;
  write_safetensors(folder.path() / "shard-2.safetensors",
                    R"({"__metadata__":{"DCP_SHARDING_INFO":"{\"w\":{\"saved_offsets\":[5,0]}}"},)"
                    R"("w":{"dtype":"I32","shape":[1,2],"data_offsets":[0,8]}})",
                    {1, 2});
  expect_refusal(folder.path(),
                 AllOf(HasSubstr("shard-2"), HasSubstr("lacks the piece [0:5, 0:2]")));
}

TEST(UnfitShard, IsRefusedByALoad) {
  const TempDir folder;
  expect_refusal(folder.path() / "none", HasSubstr("No such file"));
  folder.put("step-00000007/notes", "x");
  expect_refusal(folder.path(),
                 AllOf(HasSubstr("holds no file"), HasSubstr("such as \"step-00000007")));
  save_rows(folder.path(), 3);
  expect_refusal(folder.path(), AllOf(HasSubstr("cohort-00001"), HasSubstr("[6, 2] of float32 is")),
                 [](Shard& shard) { shard.data = {shard.data.data(), 6, DataType::float32}; });
  expect_refusal(folder.path(), AllOf(HasSubstr("cohort-00001"), HasSubstr("but [7, 2] of int32")),
                 [](Shard& shard) { shard.whole[0] = 7; });
  expect_refusal(folder.path(), HasSubstr("did you mean \"w\"?"),
                 [](Shard& shard) { shard.name = "W"; });
  expect_refusal(folder.path(), HasSubstr("did you mean \"w\""),
                 [](Shard& shard) { shard.name = "model.w"; });
  expect_refusal(folder.path(), HasSubstr("on rank 1, tensor \"w\" has a piece of shape [3, 2]"),
                 [](Shard& shard) { shard.offsets[0] = -1; });
}

TEST(UnfitShard, IsRefusedByASaveWhichKeepsTheOldCheckpoint) {
  const std::vector<std::pair<std::function<void(Shard&)>, std::string>> cases{
      {[](Shard& shard) { shard.offsets[0] = 2; }, "rank 0 has [0:3, 0:2] and rank 1 has [2:5"},
      {[](Shard& shard) { shard.name = "v"; }, "the piece [0:3, 0:2] of tensor \"v\" is missing"},
      {[](Shard& shard) { shard.whole[0] = 7; }, "but [7, 2] of int32 on rank 1"},
      {[](Shard& shard) { shard.shape[1] = 1; }, "has 6 elements, but its shape [3, 1] takes 3"},
      {[](Shard& shard) { shard.offsets = {}; }, "does not fit into [6, 2]"},
      {[](Shard& shard) { shard.whole = {}; }, "needs a whole shape"},
      {[](Shard& shard) { shard.whole = {1UL << 40U, 1UL << 40U}; }, "more than 64 dimensions or"},
      {[](Shard& shard) { shard.name = "__metadata__"; }, "needs another name"},
      {[](Shard& shard) { shard.data = {nullptr, 6, DataType::int32}; }, "null pointer"}};
  const TempDir folder;
  save_rows(folder.path(), 3, 100);
  on_ranks("shm", 2, [&](int rank) {
    Counted piece = Counted::rows(6, 2);
    const auto error_of_saving = [&](const fs::path& path, const Shard& shard) {
      return error_of([&] { save_sharded(path, {shard}); });
    };
    for (const auto& [change, cause] : cases) {
      Shard shard = piece.shard();
      if (rank == 1) change(shard);
      EXPECT_THAT(error_of_saving(folder.path(), shard), HasSubstr(cause));
    }
    EXPECT_THAT(error_of_saving(folder.path(), {"w", piece.values, {3, 2}, {3, 2}, {0, 0}}),
                HasSubstr("with different values"));
    EXPECT_THAT(
        error_of_saving(folder.path(), {"\xff", piece.values, {3, 2}, {6, 2}, piece.box.offsets}),
        HasSubstr("is not UTF-8"));
    EXPECT_THAT(error_of_saving(folder.path() / std::to_string(rank), piece.shard()),
                HasSubstr("all ranks need the same"));
    EXPECT_THAT(error_of_saving("", piece.shard()), HasSubstr("the path is empty"));
  });
  EXPECT_EQ(base_in(folder.path()), 100);
  EXPECT_EQ(names_in(folder.path()).size(), 3U);
}

TEST(UnfitShard, ThatIsReplicatedButDiffersGivesAWarning) {
  const TempDir folder;
  on_ranks("shm", 2, [&](int rank) {
    int value = 10 + rank;
    testing::internal::CaptureStderr();
    save_sharded(folder.path(), {{"seed", {&value, 1}, {}}});
    EXPECT_EQ(occurrences(testing::internal::GetCapturedStderr(), "only that of rank 0"), 1 - rank);
    load_sharded(folder.path(), {{"seed", {&value, 1}, {}}});
    EXPECT_EQ(value, 10);
  });
}

TEST(Sharded, ASaveAndALoadDoNotMatch) {
  const TempDir folder;
  const auto body = [&](int rank) {
    rank == 0 ? save_sharded(folder.path(), {}) : load_sharded(folder.path(), {});
  };
  EXPECT_THAT(failure_of("shm", 2, body), AllOf(HasSubstr("to save a"), HasSubstr("to load a")));
}

// tests/fuzz has the longer search.
TEST(DamagedCheckpoint, WithAnyByteOfAHeaderChangedIsRefusedOrUnharmed) {
  const TempDir folder;
  save_rows(folder.path(), 3);
  const std::string bytes = read_file(folder.path() / second_file);
  const std::string alphabet("0159-e.\"\\,:[]{} \xff\0", 18);
  std::mt19937 random(1);
  int refused = 0;
  for (std::size_t at = 0; at < bytes.size() - 16; ++at) {
    for (int attempt = 0; attempt < 3; ++attempt) {
      std::string changed = bytes;
      changed[at] = alphabet[random() % alphabet.size()];
      std::fstream(folder.path() / second_file, std::ios::in | std::ios::out) << changed;
      try {
        EXPECT_EQ(base_in(folder.path()), 0) << changed;
      } catch (const Error& error) {
        ++refused;
        EXPECT_THAT(error.what(), HasSubstr(".safetensors\"")) << changed;
      }
    }
  }
  EXPECT_GT(refused, 500);
}

}  // namespace
}  // namespace cohort::test
