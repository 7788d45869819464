#include "cohort/torch/data.hpp"
#include "cohort/torch/tensors.hpp"
#include "support/capture.hpp"
#include "support/command.hpp"
#include "tensor_checks.hpp"

namespace cohort::test {
namespace {

using testing::HasSubstr;
using torch::Tensor;
using torch::data::DataLoaderOptions;

struct Numbers : torch::data::datasets::BatchDataset<Numbers, Tensor> {
  explicit Numbers(std::size_t how_many = 300) : count(how_many) {}
  Tensor get_batch(c10::ArrayRef<std::size_t> indices) override {
    return torch::tensor(std::vector<std::int64_t>(indices.begin(), indices.end()));
  }
  [[nodiscard]] std::optional<std::size_t> size() const override { return count; }
  std::size_t count;
};

void loader_splits_the_global_batch(int rank) {
  const auto loader = auto_dataloader(Numbers(), 128, {.tail = Tail::exact});
  std::vector<Tensor> epochs;
  for (int epoch = 0; epoch < 2; ++epoch) {
    std::vector<Tensor> batches;
    for (const Tensor& share : *loader) {
      batches.push_back(all_gather(share));
      EXPECT_DOUBLE_EQ(batch_weight(share.size(0)), 3.0 * share.size(0) / batches.back().size(0));
    }
    ASSERT_EQ(batches.size(), 3U);
    EXPECT_EQ(batches[1].size(0), 128);
    epochs.push_back(torch::cat(batches));
    EXPECT_TRUE(std::get<0>(epochs.back().sort()).equal(torch::arange(300)));
  }
  EXPECT_FALSE(epochs[0].equal(epochs[1]));

  const auto whole =
      auto_dataloader(Numbers(), torch::data::DataLoaderOptions(128).drop_last(true).workers(2));
  EXPECT_EQ(std::distance(whole->begin(), whole->end()), 2);

  ShardSampler saved(DistributedSampler(300), 4, 1);
  std::stringstream stream;
  torch::save(saved, stream);
  // Users' checkpoints hold these two entries.
  torch::serialize::InputArchive archive;
  archive.load_from(stream);
  for (const auto& [key, expected] : {std::pair("epoch", 4), std::pair("batch", 1)}) {
    c10::IValue value;
    archive.read(key, value);
    EXPECT_EQ(value.toInt(), expected);
  }
  ShardSampler resumed(DistributedSampler(300));
  torch::load(resumed, stream);
  resumed.reset();
  EXPECT_EQ(resumed.next(128),
            DistributedSampler(300, {.rank = rank, .world_size = 3}).batches(4, 128)[1].indices);

  while (resumed.next(128)) {
  }
  std::stringstream after_the_epoch;
  torch::save(resumed, after_the_epoch);
  torch::load(saved, after_the_epoch);
  const auto next_epoch = auto_dataloader(Numbers(), 128, saved);
  EXPECT_EQ((*next_epoch->begin())[0].item<std::int64_t>(), DistributedSampler(300).indices(5)[0]);
  EXPECT_THAT(error_of([&] {
                return auto_dataloader(Numbers(),
                                       torch::data::DataLoaderOptions(128).drop_last(true), saved);
              }),
              HasSubstr("Tail::drop"));
}

TEST(Loader, SplitsTheGlobalBatch) { with_torch(3, loader_splits_the_global_batch); }

using Indices = std::vector<std::size_t>;
using Place = std::pair<std::uint64_t, std::size_t>;

Indices indices_in(const Tensor& share) {
  return {share.data_ptr<std::int64_t>(), share.data_ptr<std::int64_t>() + share.numel()};
}

// Where a checkpoint of a loader or a sampler resumes.
template <class Saved>
Place saved_place(const Saved& saved) {
  std::stringstream stream;
  torch::save(saved, stream);
  ShardSampler resumed{DistributedSampler(1)};
  torch::load(resumed, stream);
  return {resumed.epoch(), resumed.batch()};
}

void saves_and_resumes(std::size_t workers) {
  const DistributedSampler order(40);
  ShardSampler sampler(order);
  const DataLoaderOptions options = DataLoaderOptions(4).workers(workers);
  const auto loader = auto_dataloader(Numbers(40), options, sampler);
  for (int epoch = 0; epoch < 2; ++epoch) {
    std::size_t batches = 0;
    for (const Tensor& share : *loader) {
      EXPECT_EQ(indices_in(share), order.batches(epoch, 4)[batches++].indices);
      EXPECT_EQ(Place(loader->epoch(), loader->batch()), Place(epoch, batches));
    }
  }
  EXPECT_EQ(saved_place(*loader), Place(2, 0));
  EXPECT_EQ(saved_place(sampler), Place(2, 0));

  ++ ++loader->begin();
  EXPECT_EQ(saved_place(sampler), Place(2, 3));
  std::stringstream checkpoint;
  torch::save(*loader, checkpoint);
  const auto first_share = [](const auto& of) { return indices_in(*of->begin()); };
  EXPECT_EQ(first_share(loader), order.batches(3, 4)[0].indices);
  torch::load(*loader, checkpoint);
  EXPECT_EQ(first_share(loader), order.batches(2, 4)[3].indices);
  loader->set_epoch(7, 9);
  EXPECT_EQ(saved_place(sampler), Place(7, 9));
  EXPECT_EQ(std::distance(loader->begin(), loader->end()), 1);

  // A second loader starts where the sampler was told to, and leaves the first one alone.
  EXPECT_EQ(first_share(auto_dataloader(Numbers(40), options, sampler)),
            order.batches(0, 4)[0].indices);
  EXPECT_EQ(loader->epoch(), 8U);
  torch::load(sampler, checkpoint);
  EXPECT_EQ(Place(loader->epoch(), loader->batch()), Place(2, 3));
  EXPECT_EQ(first_share(loader), order.batches(2, 4)[3].indices);
}

TEST(Loader, SavesAndResumesWhereTheTrainingLoopIs) {
  with_torch(2, [](int /*rank*/) {
    saves_and_resumes(0);
    saves_and_resumes(3);
    std::stringstream other;
    torch::save(torch::ones({1}), other);
    EXPECT_THAT(error_of([&] { torch::load(*auto_dataloader(Numbers(), 4), other); }),
                HasSubstr("does not hold"));
  });
}

TEST(Loader, IsStillLibtorchsPointer) {
  using Plain = std::unique_ptr<torch::data::StatelessDataLoader<Numbers, ShardSampler>>;
  with_torch(1, [](int /*rank*/) {
    const ShardSampler sampler{DistributedSampler(300)};
    const auto batches_of = [](const Plain& of) { return std::distance(of->begin(), of->end()); };
    const auto loader = auto_dataloader(Numbers(), DataLoaderOptions(100).workers(2), sampler);
    EXPECT_EQ(batches_of(loader), 3);
    EXPECT_EQ(loader->epoch(), 1U);
    const Plain moved = auto_dataloader(Numbers(), 150);
    EXPECT_EQ(batches_of(moved), 2);

    const Plain own = torch::data::make_data_loader(Numbers(), sampler, 100);
    EXPECT_EQ(batches_of(own) + batches_of(own), 6);
  });
}

TEST(Loader, ACopyOfItsSamplerIsOnItsOwn) {
  with_torch(1, [](int /*rank*/) {
    const DistributedSampler order(12);
    ShardSampler sampler(order);
    const auto loader = auto_dataloader(Numbers(12), 4, sampler);
    EXPECT_EQ(std::distance(loader->begin(), loader->end()), 3);
    ShardSampler copy = sampler;
    EXPECT_EQ(copy.next(4), order.batches(1, 4)[0].indices);
    ShardSampler in_mid_epoch = copy;
    copy.set_epoch(9);
    EXPECT_EQ(in_mid_epoch.next(4), order.batches(1, 4)[1].indices);
    EXPECT_EQ(saved_place(sampler), Place(1, 0));
    EXPECT_EQ(indices_in(*loader->begin()), order.batches(1, 4)[0].indices);
  });
}

TEST(Loader, GatherRefusesSharesThatOverlap) {
  with_torch(2, [](int rank) {
    const auto loader = auto_dataloader(Numbers(), 100);
    loader->set_epoch(rank);
    std::vector<Tensor> shares;
    for (const Tensor& share : *loader) shares.push_back(share);
    EXPECT_THAT(error_of([&] { return loader->gather(shares); }), HasSubstr("twice"));
  });
}

// One pass, with or without a collective in each step.
void read_all(const ShardLoader<Numbers>& loader, const std::optional<Communicator>& comm) {
  for (const Tensor& share : *loader) {
    if (comm) static_cast<void>(comm->all_reduce_value(share.numel()));
  }
}

std::string stderr_of_job(int ranks, const std::function<void(int)>& body) {
  return stderr_of([&] { with_torch(ranks, body); });
}

TEST(Loader, RanksInDifferentEpochsAreToldSo) {
  for (const bool communicates : {true, false}) {
    for (const std::size_t workers : {0, 2}) {
      const std::string text = stderr_of_job(3, [&](int rank) {
        // Gradients travel in a group of their own.
        const std::optional<Communicator> group = world().split(0);
        const auto loader = auto_dataloader(Numbers(12), DataLoaderOptions(3).workers(workers));
        if (rank == 0) static_cast<void>(*loader->begin());
        for (int epoch = 0; epoch < 2; ++epoch)
          read_all(loader, communicates ? group : std::nullopt);
      });
      EXPECT_EQ(occurrences(text, "warning"), 1) << text;
      EXPECT_THAT(text,
                  testing::ContainsRegex("rank 0 is in epoch 1, but rank [12] is in epoch 0"));
    }
  }
}

TEST(Loader, AGroupsRanksAreComparedAmongThemselves) {
  const std::string text = stderr_of_job(4, [](int rank) {
    const Communicator pair = world().split(rank / 2).value();
    const auto loader = auto_dataloader(Numbers(12), 4, {.rank = rank % 2, .world_size = 2});
    loader->set_epoch(rank < 2 ? 8 : 5, rank == 3 ? 1 : 0);
    for (auto batch = loader->begin(); batch != loader->end() && loader->batch() < 3; ++batch) {
      if (loader->batch() == (rank == 3 ? 2U : 1U)) pair.barrier();
    }
  });
  EXPECT_EQ(occurrences(text, "warning"), 1) << text;
  EXPECT_THAT(text, HasSubstr("rank 2 is in epoch 5, but rank 3 is in epoch 5 from batch 1"));
}

TEST(Loader, RanksThatAreInStepGetNoWarning) {
  for (const bool communicates : {true, false}) {
    const std::string text = stderr_of_job(2, [&](int rank) {
      const auto comm = communicates ? std::optional(world()) : std::nullopt;
      const auto train = auto_dataloader(Numbers(12), 4);
      const auto twin = auto_dataloader(Numbers(12), 4);
      const auto ordered = auto_dataloader(Numbers(12), 4, {.shuffle = false});
      twin->set_epoch(100);
      for (int epoch = 0; epoch < 4; ++epoch) {
        if (rank == 0) {
          static_cast<void>(*train->begin());
          read_all(auto_dataloader(Numbers(12), 4), std::nullopt);
          read_all(ordered, std::nullopt);
        }
        train->set_epoch(epoch);
        auto beside = twin->begin();
        for (const Tensor& share : *train) {
          EXPECT_EQ(beside->numel(), share.numel());
          if (comm) comm->barrier();
          ++beside;
        }
        read_all(ordered, comm);
        barrier();
      }
      if (rank == 0) read_all(train, std::nullopt);
    });
    EXPECT_THAT(text, testing::Not(HasSubstr("warning")));
  }
}

TEST(Loader, APaddedTailCanWeighAsInOneProcess) {
  with_torch(3, [](int /*rank*/) {
    // The last batch has 11 samples, or 1, which leaves two ranks with nothing but padding.
    for (const std::size_t count : {203, 193}) {
      const auto whole =
          DistributedSampler(count, {.tail = Tail::exact, .rank = 0, .world_size = 1})
              .batches(0, 32);
      const auto loader = auto_dataloader(Numbers(count), DataLoaderOptions(32).workers(2));
      for (const Tensor& share : *loader) {
        const Tensor losses = share.to(at::kDouble);
        const std::int64_t real = losses.size(0) - loader->padding();
        const Tensor loss =
            losses.slice(0, 0, real).sum() / std::max<std::int64_t>(real, 1) * batch_weight(real);
        const Indices& all = whole.at(loader->batch() - 1).indices;
        EXPECT_NEAR(all_reduce_value(loss.item<double>(), Op::avg),
                    std::accumulate(all.begin(), all.end(), 0.0) / all.size(), 1e-12);
      }
      EXPECT_EQ(loader->epoch(), 1U);
    }
  });
}

TEST(Loader, GathersPredictionsInTheOrderOfTheData) {
  with_torch(3, [](int rank) {
    // With 17 samples two ranks' last share is empty, and with 2 one rank gets no batch at all.
    for (const std::int64_t count : {17, 2}) {
      for (const SamplerOptions& sampling :
           {SamplerOptions{.shuffle = false, .tail = Tail::exact}, {.tail = Tail::exact}, {}}) {
        const auto loader = auto_dataloader(
            Numbers(count), DataLoaderOptions(8).workers(rank).enforce_ordering(false), sampling);
        const auto predict = [](const Tensor& x) { return torch::stack({x, x * x}, 1); };
        std::vector<Tensor> predictions;
        for (const Tensor& share : *loader) predictions.push_back(predict(share));
        EXPECT_TRUE(is_near(loader->gather(predictions), predict(torch::arange(count))));
        if (rank == 1) predictions.pop_back();
        EXPECT_THAT(error_of([&] { return loader->gather(predictions); }), HasSubstr("rank 1 got"));
      }
    }
  });
}

}  // namespace
}  // namespace cohort::test
