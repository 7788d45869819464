// What was saved in one set of pieces loads in any other.
#include <sys/resource.h>

#include <random>

#include "checkpoint/pieces.hpp"
#include "support/resources.hpp"

namespace cohort::test {
namespace {

// Splits a box again and again, so that the pieces need not form a grid.
void split_randomly(const Box& box, int depth, std::mt19937& random, std::vector<Box>& pieces) {
  if (depth == 0 || box.shape.empty() || random() % 5 == 0) return pieces.push_back(box);
  const std::size_t dim = random() % box.shape.size();
  Box lower = box;
  Box upper = box;
  lower.shape[dim] = random() % (box.shape[dim] + 1);
  upper.offsets[dim] += lower.shape[dim];
  upper.shape[dim] -= lower.shape[dim];
  split_randomly(lower, depth - 1, random, pieces);
  split_randomly(upper, depth - 1, random, pieces);
}

// The same seed gives the same tensors, and `cut_seed` decides their pieces and who has them.
std::vector<Counted> random_pieces(unsigned seed, unsigned cut_seed) {
  std::mt19937 shapes(seed);
  std::mt19937 cuts(cut_seed);
  std::vector<Counted> own;
  for (int tensor = 0; tensor < 60; ++tensor) {
    Lengths whole(shapes() % 5);
    for (std::size_t& length : whole) length = shapes() % 7;
    // These have long and short runs, which are read in different ways.
    if (tensor < 2) whole = tensor == 0 ? Lengths{5, 20000} : Lengths{900, 100};
    std::vector<Box> boxes;
    split_randomly(Box::of(whole), 3, cuts, boxes);
    for (const Box& box : boxes) {
      const auto holders = 1 + (cuts() % ((1U << get_world_size()) - 1));
      if (((holders >> get_rank()) & 1U) != 0)
        own.emplace_back("t." + std::to_string(tensor), whole, box, tensor);
    }
  }
  return own;
}

std::vector<Shard> shards_of(std::vector<Counted>& pieces) {
  std::vector<Shard> shards;
  shards.reserve(pieces.size());
  for (Counted& piece : pieces) shards.push_back(piece.shard());
  return shards;
}

void expect_to_load(const fs::path& folder, std::vector<Counted> pieces) {
  const std::vector<Counted> expected = pieces;
  for (Counted& piece : pieces) std::ranges::fill(piece.values, -1);
  load_sharded(folder, shards_of(pieces));
  for (std::size_t i = 0; i < pieces.size(); ++i)
    EXPECT_TRUE(pieces[i].values == expected[i].values) << pieces[i].name << pieces[i].box.name();
}

class ShardedOn : public testing::TestWithParam<std::string> {};

TEST_P(ShardedOn, AnyCutsLoadWithAnyOthers) {
  const TempDir folder;
  const auto path = [&](unsigned seed) { return folder.path() / std::to_string(seed); };
  on_ranks(GetParam(), 3, [&](int) {
    for (unsigned seed = 0; seed < 4; ++seed) {
      std::vector<Counted> pieces = random_pieces(seed, seed + 100);
      save_sharded_async(path(seed), shards_of(pieces)).wait();
    }
  });
  on_ranks(GetParam(), 2, [&](int) {
    for (unsigned seed = 0; seed < 4; ++seed) expect_to_load(path(seed), random_pieces(seed, seed));
  });
  expect_to_load(path(0), random_pieces(0, 7));
}

INSTANTIATE_TEST_SUITE_P(Each, ShardedOn, testing::ValuesIn(backends()), backend_name);

TEST(Sharded, KeepsEveryTypeAndAnyName) {
  const TempDir folder;
  std::vector<std::vector<std::uint8_t>> memory;
  std::vector<Shard> shards;
  for (int code = 0; code <= static_cast<int>(DataType::float64); ++code) {
    const auto type = static_cast<DataType>(code);
    memory.emplace_back(3 * size_of(type), code);
    shards.push_back(
        {"\"\\\n é/" + std::string(name_of(type)), {memory.back().data(), 3, type}, {3}});
  }
  save_sharded(folder.path(), shards);
  const auto expected = memory;
  for (auto& bytes : memory) std::ranges::fill(bytes, 99);
  load_sharded(folder.path(), shards);
  EXPECT_EQ(memory, expected);
  const auto stored = list_sharded(folder.path());
  EXPECT_EQ(stored.size(), shards.size());
  EXPECT_EQ(stored.at(shards.back().name).type, DataType::float64);
  EXPECT_EQ(stored.at(shards.back().name).shape, Lengths{3});
}

TEST(Sharded, ReplicasAreWrittenOnceAndByAllRanks) {
  const TempDir folder;
  on_ranks("shm", 2, [&](int) {
    std::vector<float> big(1 << 18, 1);
    save_sharded(folder.path(), {{"a", big, {big.size()}}, {"b", big, {big.size()}}});
  });
  ASSERT_EQ(entries_in(folder.path()), 2);
  for (const auto& file : fs::directory_iterator(folder.path()))
    EXPECT_NEAR(file.file_size(), 1 << 20, 1000);
}

TEST(Sharded, AGroupSavesWithoutTheOtherRanks) {
  const TempDir folder;
  on_ranks("shm", 3, [&](int rank) {
    const Communicator group = *world().split(rank % 2);
    const fs::path path = folder.path() / std::to_string(rank % 2);
    int value = rank % 2;
    save_sharded(path, {{"v", {&value, 1}, {}}}, group);
    value = -1;
    load_sharded(path, {{"v", {&value, 1}, {}}}, group);
    EXPECT_EQ(value, rank % 2);
    save_sharded(path, {}, group);
    EXPECT_THAT(list_sharded(path, group), IsEmpty());
  });
}

TEST(Sharded, ASaveInTheBackgroundHasItsOwnCopyAndNeedsNoWait) {
  const TempDir folder;
  on_ranks("shm", 2, [&](int) {
    Counted piece = Counted::rows(6, 2, 100);
    const PendingSave first = save_sharded_async(folder.path(), {piece.shard()});
    std::ranges::fill(piece.values, 0);
    EXPECT_EQ(all_reduce_value(1), 2);
    EXPECT_EQ(Counted::rows(6, 2).loaded_from(folder.path()), Counted::rows(6, 2, 100).values);
    EXPECT_TRUE(first.done());

    piece = Counted::rows(6, 2, 200);
    const PendingSave last = save_sharded_async(folder.path(), {piece.shard()}, SaveFrom::shards);
  });
  EXPECT_EQ(base_in(folder.path()), 200);
}

TEST(Sharded, AHugeTensorTakesLittleFurtherMemory) {
  const TempDir folder;
  on_ranks("shm", 2, [&](int rank) {
    constexpr std::size_t half = 3400;
    std::vector<float> piece(2 * half * half, 1);
    const auto peak_kib = [] {
      rusage usage{};
      ::getrusage(RUSAGE_SELF, &usage);
      return usage.ru_maxrss;
    };
    const long before = peak_kib();
    const Lengths whole{2 * half, 2 * half};
    save_sharded(folder.path(), {{"w", piece, {half, 2 * half}, whole, {rank * half, 0}}});
    load_sharded(folder.path(), {{"w", piece, {2 * half, half}, whole, {0, rank * half}}});
    EXPECT_LT(peak_kib() - before, 16 << 10);
  });
}

// Two ranks saved this folder through a CheckpointManager. It must load in every later release.
TEST(Sharded, TheSampleOfVersion1Loads) {
  const fs::path sample = source_dir() / "tests/checkpoint/data/version-1";
  on_ranks("shm", 3, [&](int rank) {
    CheckpointManager manager(sample);
    Counted rows = Counted::rows(5, 3, 1000);
    Counted columns("columns", {2, 4}, Box::of({2, 4}), 1000);
    double scalar = 0;
    const RunProgress progress = manager.load(
        *manager.best(), {rows.shard(), columns.shard(), {"scalar", {&scalar, 1}, {}}});
    EXPECT_EQ(rows.values, Counted::rows(5, 3).values);
    EXPECT_THAT(columns.values, ElementsAre(0, 1, 2, 3, 4, 5, 6, 7));
    EXPECT_EQ(scalar, 0.25);
    EXPECT_EQ(std::tuple(progress.step, progress.epoch, progress.batch), std::tuple(12, 3, 4));
    EXPECT_EQ(progress.score, -1.5);
    EXPECT_EQ(progress.random_state, rank < 2 ? "state " + std::to_string(rank) : "");
  });
}

TEST(Sharded, ReadsTheHubsFilesByTheirIndex) {
  const TempDir folder;
  const auto header = [](const std::string& name) {
    return "{\"" + name + R"(":{"dtype":"I32","shape":[2],"data_offsets":[0,8]}})";
  };
  write_safetensors(folder.path() / "model-1.safetensors", header("a"), {0, 1});
  write_safetensors(folder.path() / "blob", header("b"), {5, 6});
  fs::create_symlink("blob", folder.path() / "model-2.safetensors");
  write_bytes(folder.path() / "._model-1.safetensors", "from a Mac");
  const Counted b("b", {2}, {{1}, {1}});
  EXPECT_THAT(b.loaded_from(folder.path()), ElementsAre(6));
  EXPECT_THAT(b.loaded_from(folder.path() / "blob"), ElementsAre(6));

  write_safetensors(folder.path() / "consolidated.safetensors", header("b"), {7, 8});
  folder.put("model.safetensors.index.json",
             R"({"weight_map":{"a":"model-1.safetensors","b":"model-2.safetensors"}})");
  EXPECT_THAT(b.loaded_from(folder.path()), ElementsAre(6));
  fs::remove(folder.path() / "model-1.safetensors");
  EXPECT_THAT(error_of([&] { load_sharded(folder.path(), {}); }),
              AllOf(HasSubstr("model-1.safetensors"), HasSubstr("tensor \"a\"")));
}

}  // namespace
}  // namespace cohort::test
