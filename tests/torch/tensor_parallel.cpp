// Tensor-parallel layers beside libtorch's own layers in one process.
#include "support/command.hpp"
#include "torch/sharding.hpp"

namespace cohort::test {
namespace {

constexpr std::int64_t words = 11;
constexpr std::int64_t features = 4;
constexpr std::int64_t hidden = 10;  // Five units of two, so ranks have unlike shares.

// A model with a gated layer. With one seed, it starts from the same values in either form.
template <bool IsParallel>
struct Gated : nn::Module {
  explicit Gated(const Communicator& group = world()) {
    torch::manual_seed(3);
    if constexpr (IsParallel) {
      embedding = VocabParallelEmbedding(words, features, group);
      widen = ColumnParallelLinear(ParallelLinearOptions(features, 2 * hidden).blocks(2).unit(2),
                                   group);
      narrow = RowParallelLinear(ParallelLinearOptions(hidden, features).unit(2), group);
    } else {
      embedding = nn::Embedding(words, features);
      widen = nn::Linear(features, 2 * hidden);
      narrow = nn::Linear(hidden, features);
    }
    register_module("embedding", embedding);
    register_module("widen", widen);
    register_module("narrow", narrow);
    register_module("norm", norm);
    to(at::kDouble);
  }

  // The mean loss on some of the 6 rows of a step's batch.
  Tensor loss(int step, int share = 0, int shares = 1) {
    const Tensor tokens =
        ((torch::arange(24) * (step + 3)) % words).view({6, 4}).chunk(shares)[share];
    const Tensor targets = (tokens + 1) % words;
    targets.select(1, 2) = -100;
    const Tensor x = embedding(tokens);
    const std::vector<Tensor> halves = widen(norm(x)).chunk(2, -1);
    const Tensor h = x + narrow(halves[0] * halves[1].tanh());
    if constexpr (IsParallel) {
      if (step % 2 == 0) return embedding->cross_entropy(h, targets);
      return torch::cross_entropy_loss(embedding->logits(h).flatten(0, 1), targets.flatten());
    } else {
      return torch::cross_entropy_loss(at::linear(h, embedding->weight).flatten(0, 1),
                                       targets.flatten());
    }
  }

  std::conditional_t<IsParallel, VocabParallelEmbedding, nn::Embedding> embedding = nullptr;
  std::conditional_t<IsParallel, ColumnParallelLinear, nn::Linear> widen = nullptr;
  std::conditional_t<IsParallel, RowParallelLinear, nn::Linear> narrow = nullptr;
  nn::LayerNorm norm{nn::LayerNormOptions({features})};
};

// Three runs in a row, with different grids, each of which resumes from the one before.
TEST(TensorParallel, CombinesWithDataParallelismAndResumesOnAnyGrid) {
  const TempDir folder;
  const auto options = optim::AdamOptions(0.05).eps(1e-3);
  int start = 0;
  for (const auto& [ranks, width, shards] : {std::tuple(6, 2, true), {4, 2, false}, {3, 3, true}}) {
    with_torch(ranks, [&, width = width, shards = shards](int) {
      const RankGrid grid({{"data"}, {"tensor", width}});
      const Communicator& data = grid["data"];
      Gated<true> model(grid["tensor"]);
      std::optional<ShardedOptimizer<optim::Adam>> sharded;
      std::optional<Replica> replica;
      optim::Adam unsharded(model.parameters(), options);
      if (shards) sharded.emplace(shard_optim<optim::Adam>(model, options, {}, data));
      if (!shards) replica = auto_model(model, {}, data);
      optim::Adam& optimizer = shards ? *sharded : unsharded;
      StateDict state;
      state.add("", model).add("optimizer", optimizer);
      if (start != 0) load_sharded(folder.path(), state);

      Gated<false> alone;
      optim::Adam plain(alone.parameters(), options);
      for (int step = 0; step < start + 2; ++step) {
        plain.zero_grad();
        const Tensor expected = alone.loss(step);
        expected.backward();
        const double norm = nn::utils::clip_grad_norm_(alone.parameters(), 0.5);
        plain.step();
        if (step < start) continue;
        optimizer.zero_grad();
        const Tensor loss = model.loss(step, data.get_rank(), data.get_world_size());
        loss.backward();
        EXPECT_NEAR(data.all_reduce_value(loss.item<double>(), Op::avg), expected.item<double>(),
                    1e-9);
        EXPECT_NEAR(shards ? sharded->clip_grad_norm(0.5) : clip_grad_norm(model.parameters(), 0.5),
                    norm, 1e-9);
        optimizer.step();
      }
      save_sharded(folder.path(), state);
      Gated<false> loaded;
      load_sharded(folder.path(), StateDict().add("", loaded));
      expect_same_parameters(loaded, alone);
    });
    start += 2;
  }
}

TEST(TensorParallel, LayersTakeWholeFeaturesAndHaveSecondDerivatives) {
  with_torch(3, [](int) {
    const auto derivatives_of = [](auto layer) {
      layer->to(at::kDouble);
      const Tensor x = torch::arange(16.0, at::kDouble).sin().view({2, 8}).requires_grad_();
      const Tensor y = layer(x);
      const Tensor slope = torch::autograd::grad({y.sin().sum()}, {x}, {}, true, true)[0];
      return torch::cat({y, slope, torch::autograd::grad({slope.square().sum()}, {x})[0]});
    };
    const auto seeded = [](const auto& make) { return torch::manual_seed(5), make(); };
    const Tensor expected = derivatives_of(seeded([] { return nn::Linear(8, 8); }));
    for (const bool transposed : {false, true}) {
      const auto options =
          ParallelLinearOptions(8, 8).whole_features(true).blocks(2).transposed(transposed);
      EXPECT_TRUE(is_near(derivatives_of(seeded([&] { return ColumnParallelLinear(options); })),
                          expected, 1e-12));
      EXPECT_TRUE(is_near(derivatives_of(seeded([&] { return RowParallelLinear(options); })),
                          expected, 1e-12));
    }
  });
}

TEST(TensorParallel, TakesAnInitialisationAndASharedParameterBetweenItsLayers) {
  with_torch(2, [](int) {
    const auto slope_gradient = [](nn::Sequential net, bool is_parallel) {
      net->to(at::kDouble);
      torch::manual_seed(4);
      for (const Tensor& each : net->parameters())
        initialize_whole(each, [](const Tensor& whole) { whole.normal_(); });
      const Tensor slope = net->named_parameters()["1.weight"];
      if (is_parallel) sum_gradient_over(slope, world());
      net->forward(torch::randn({3, 4}, at::kDouble)).square().sum().backward();
      return slope.grad();
    };
    const Tensor expected =
        slope_gradient(nn::Sequential(nn::Linear(4, 7), nn::PReLU(), nn::Linear(7, 2)), false);
    const nn::Sequential parallel(ColumnParallelLinear(4, 7), nn::PReLU(), RowParallelLinear(7, 2));
    EXPECT_TRUE(is_near(slope_gradient(parallel, true), expected, 1e-9));
  });
}

TEST(TensorParallel, NoticesDifferentBatchesEqualPiecesAndArchives) {
  with_torch(2, [](int rank) {
    torch::manual_seed(0);
    ColumnParallelLinear layer(4, 6);
    nn::init::normal_(layer->weight);
    testing::internal::CaptureStderr();
    layer(torch::ones({4}));
    EXPECT_EQ(occurrences(testing::internal::GetCapturedStderr(), "initialize_whole"), 1 - rank);
    EXPECT_THAT(error_of([&] { layer(torch::eye(4)[rank]); }), HasSubstr("got different inputs"));
    VocabParallelEmbedding embedding(5, 2);
    EXPECT_THAT(error_of([&] { embedding(torch::tensor({3, rank})); }), HasSubstr("same batch"));
    std::stringstream archive;
    EXPECT_THAT(error_of([&] { torch::save(nn::Sequential(layer), archive); }),
                HasSubstr("StateDict"));
  });
}

TEST(TensorParallel, RefusesWhatItCannotDivideOrLookUp) {
  with_torch(2, [](int rank) {
    for (const auto& options :
         {ParallelLinearOptions(4, 1), ParallelLinearOptions(4, 7).blocks(2),
          ParallelLinearOptions(4, 6).unit(4), ParallelLinearOptions(4, 4).unit(0)}) {
      EXPECT_THAT(error_of([&] { ColumnParallelLinear{options}; }), HasSubstr("cannot divide"));
    }
    torch::manual_seed(rank);
    testing::internal::CaptureStderr();
    VocabParallelEmbedding embedding(5, 2);
    EXPECT_EQ(occurrences(testing::internal::GetCapturedStderr(), "same seed"), 1 - rank);
    for (const std::int64_t token : {-1, 5}) {
      EXPECT_THAT(error_of([&] { embedding(torch::tensor({token})); }),
                  HasSubstr("outside the vocabulary of 5"));
    }
  });
  EXPECT_THAT(failure_of("shm", 2,
                         [](int) {
                           torch::manual_seed(0);
                           RowParallelLinear layer(4, 4);
                           static_cast<void>(auto_model(layer));
                         }),
              HasSubstr("piece 1 of a tensor-parallel layer"));
}

}  // namespace
}  // namespace cohort::test
