// What auto_model does with unusual tensors, options and uneven data.
#include <sstream>

#include "torch/chain.hpp"

namespace cohort::test {
namespace {

using testing::AllOf;
using testing::HasSubstr;
namespace nn = torch::nn;

TEST(Replica, CombinesTheSameElementsInAnyMemoryFormat) {
  on_three_ranks([](int rank) {
    const auto make = [] { return nn::Conv2d(nn::Conv2dOptions(2, 3, 2).bias(false)); };
    nn::Conv2d saved = make();
    broadcast_tensors(saved->parameters());
    saved->weight.set_data(saved->weight.contiguous(at::MemoryFormat::ChannelsLast));
    nn::Conv2d model = make();
    const auto load_on = [&](int loading_rank) {
      std::stringstream stream;
      torch::save(saved, stream);
      if (rank == loading_rank) torch::load(model, stream);
    };
    const Tensor ramp = torch::arange(24.0F).view({3, 2, 2, 2});
    const auto expect_mean = [&] {
      model->zero_grad();
      (model->weight * ramp * (rank + 1)).sum().backward();
      EXPECT_TRUE(model->weight.grad().equal(ramp * 2));
      EXPECT_EQ(model->weight.grad().strides(), model->weight.strides());
    };
    load_on(0);
    const Replica replica = auto_model(model);
    expect_mean();
    load_on(1);
    expect_mean();
    model->weight.set_data(model->weight.detach().contiguous());
    expect_mean();
    model->weight.set_data(torch::full({3, 2, 2, 2}, rank == 2 ? 1.0F : 0.0F));
    EXPECT_THAT(error_of([&] { replica.check(); }), HasSubstr("parameter weight on rank 2"));
    if (rank == 1) model->to(at::kDouble);
    EXPECT_THAT(error_of(expect_mean), HasSubstr("parameter weight has changed"));
  });
}

TEST(Replica, NamesWhatDiffersAtTheStart) {
  const auto differs = [](const std::string& text, const std::function<void(Chain&)>& change) {
    on_three_ranks([&](int rank) {
      Chain chain;
      chain.register_buffer("table", torch::zeros({2, 3}));
      if (rank == 1) change(chain);
      EXPECT_THAT(error_of<MismatchError>([&] { const auto refused = auto_model(chain); }),
                  HasSubstr(text));
    });
  };
  differs("rank 1 has frozen parameter b", [](Chain& c) { c.weights[1].requires_grad_(false); });
  differs("rank 1 has buffer table [3, 2]", [](Chain& c) { c.buffers()[0].t_(); });
  differs("rank 1 has parameter c [4] of CPUComplexFloatType",
          [](Chain& c) { c.weights[2].set_data(torch::zeros({4}, at::kComplexFloat)); });
}

TEST(Replica, CheckNamesALayerThatWasAddedLater) {
  on_three_ranks([](int rank) {
    Chain chain;
    const Replica replica = auto_model(chain);
    Tensor extra = torch::zeros({1});
    if (rank == 2) chain.register_parameter("extra", extra, false);
    EXPECT_THAT(error_of([&] { replica.check(); }),
                HasSubstr("rank 2 has parameter extra where rank 0 has nothing"));
    extra.requires_grad_();
    EXPECT_THAT(error_of([&] { replica.check(); }),
                HasSubstr("nothing combines the gradient of parameter extra"));
  });
}

TEST(Replica, TakesBuffersFromARankThatStillHasData) {
  on_three_ranks([](int rank) {
    nn::BatchNorm1d norm(1);
    Replica replica = auto_model(norm);
    for (int batch = 0; batch < (rank == 0 ? 1 : 30); ++batch) {
      norm(torch::tensor({{4.0F}, {6.0F}})).sum().backward();
    }
    replica.join(nullptr);
    EXPECT_EQ(norm->num_batches_tracked.item<int>(), 30);
    EXPECT_NEAR(norm->running_mean.item<double>(), 5 * (1 - std::pow(0.9, 30)), 1e-5);
  });
}

TEST(Replica, CopiesBuffersInOneCallAndWithoutComparingThemAgain) {
  const auto calls_in = [](const std::string& operation, int steps) {
    const auto loop = [&](int rank) {
      Chain chain;
      const Tensor count = chain.register_buffer("count", torch::zeros({1}, at::kLong));
      const Tensor table = chain.register_buffer("table", torch::zeros({3}));
      const Replica replica = auto_model(chain);
      // A change that all ranks make is compared once.
      table.set_data(torch::zeros({5}));
      for (int step = 0; step < steps; ++step) {
        count.add_(rank + 1);
        table.add_(rank + 2);
        chain.loss().backward();
      }
      EXPECT_TRUE(all_equal(count, steps) && all_equal(table, 2 * steps));
    };
    return traffic_of(operation, loop).calls;
  };
  EXPECT_EQ(calls_in("all_reduce", 5) - calls_in("all_reduce", 2), 3U);
  EXPECT_EQ(calls_in("broadcast", 5) - calls_in("broadcast", 2), 3U);
}

TEST(Replica, NamesABufferThatOneRankHasChanged) {
  on_three_ranks([](int rank) {
    Chain chain;
    const Tensor table = chain.register_buffer("table", torch::zeros({4}));
    const Replica replica = auto_model(chain);
    chain.loss().backward();
    // The number of bytes stays the same.
    if (rank == 1) table.set_data(torch::zeros({2}, at::kDouble));
    EXPECT_THAT(error_of<MismatchError>([&] { chain.loss().backward(); }),
                HasSubstr("rank 0 has table of 4 float32, but rank 1 has table of 2 float64"));
  });
}

TEST(Replica, TakesAHundredThousandBuckets) {
  on_ranks("shm", 2, [](int rank) {
    nn::Module model;
    for (int i = 0; i < 100'000; ++i) {
      model.register_parameter(std::to_string(i), at::zeros({1}));
    }
    const Replica replica = auto_model(model, {.bucket_bytes = 0});
    const Tensor last = model.parameters().back();
    (last * rank).sum().backward();
    EXPECT_EQ(last.grad().item<float>(), 0.5);
  });
}

TEST(ReducerOptions, LeaveTensorsAlone) {
  on_three_ranks([](int rank) {
    Chain chain;
    const auto expert = chain.register_module("expert", nn::Linear(1 + rank, 1));
    const Tensor table = chain.register_buffer("table", torch::full({1}, rank));
    const Tensor counter = chain.register_buffer("counter", torch::full({1}, rank));
    chain.register_buffer("mask", torch::ones({2}).to_sparse());
    EXPECT_THAT(error_of([&] { const auto refused = auto_model(chain, {.ignore = {"expert"}}); }),
                AllOf(HasSubstr("cannot copy mask"), HasSubstr("option ignore")));
    EXPECT_THAT(error_of([&] { const auto refused = auto_model(chain, {.ignore = {"exper"}}); }),
                HasSubstr("\"exper\", which matches nothing"));
    {
      const Replica replica = auto_model(chain, {.broadcast_buffers = false, .ignore = {"expert"}});
      chain.loss().backward();
      EXPECT_EQ(counter.item<int>(), rank);
    }
    const Replica replica = auto_model(chain, {.ignore = {"expert", "table", "mask"}});
    nn::init::zeros_(expert->bias);
    torch::optim::SGD plain(chain.parameters(), torch::optim::SGDOptions(1).momentum(0.5));
    expert->bias.mutable_grad() = torch::full({1}, 2.0F * rank);
    plain.step();
    DistributedOptimizer optimizer = auto_optim(plain);
    optimizer.zero_grad();
    (chain.loss() + (expert->bias.sum() * rank)).backward();
    optimizer.step();
    EXPECT_EQ(expert->bias.item<float>(), -4 * rank);
    EXPECT_EQ(table.item<int>(), rank);
    EXPECT_EQ(counter.item<int>(), 0);
    replica.check();
  });
}

TEST(ReducerOptions, LetASubgroupCombineWhatTheWorldIgnores) {
  on_three_ranks([](int rank) {
    Chain chain;
    const Replica replica = auto_model(chain, {.ignore = {"c"}});
    torch::optim::SGD plain({chain.weights[2]}, 1);
    const DistributedOptimizer optimizer = auto_optim(plain, {}, *world().split(rank / 2));
    chain.loss().backward();
    chain.expect_gradients(2, 2, rank == 2 ? 3 : 1.5);
  });
}

TEST(ReducerOptions, GiveGradientsTheirOwnMemory) {
  on_three_ranks([](int) {
    Chain chain;
    const Replica replica = auto_model(chain, {.gradient_as_bucket_view = false});
    chain.loss().backward();
    const Tensor kept = chain.weights[0].grad();
    chain.zero_grad();
    (chain.loss() * 5).backward();
    chain.expect_gradients(10, 10, 10);
    EXPECT_TRUE(all_equal(kept, 2));
  });
}

TEST(ReducerOptions, KeepAGradientSparseOnTheWire) {
  const std::size_t bytes = bytes_sent("all_reduce", [](int rank) {
    nn::Embedding table(nn::EmbeddingOptions(10'000, 2).sparse(true));
    const Replica replica = auto_model(table, {.combine = Combine::sum, .sparse = {"weight"}});
    const Tensor ids = torch::tensor({7, rank, 7}).slice(0, 0, rank == 0 ? 0 : 3);
    table(ids).sum().backward();
    const Tensor gradient = table->weight.grad();
    ASSERT_TRUE(gradient.is_sparse());
    EXPECT_TRUE(gradient.indices().equal(torch::tensor({{1, 2, 7}})));
    EXPECT_TRUE(gradient.values().select(1, 0).equal(torch::tensor({1.0F, 1.0F, 4.0F})));
    // As in one process, a dense part makes the whole dense.
    (rank == 1 ? table->weight[3] : table(ids)).sum().backward();
    EXPECT_EQ(table->weight.grad().sum().item<float>(), 20);
    EXPECT_FALSE(table->weight.grad().is_sparse());
  });
  EXPECT_THAT(bytes, AllOf(testing::Gt(0U), testing::Lt(1000U)));
}

TEST(Replica, JoinEndsWithTheModelOfOneProcess) {
  on_three_ranks([](int rank) {
    for (const Combine combine : {Combine::average, Combine::sum}) {
      Chain chain;
      Replica replica = auto_model(chain, {.combine = combine});
      torch::optim::SGD optimizer({chain.weights[0]}, 1);
      for (int step = 0; step <= rank; ++step) {
        optimizer.zero_grad();
        for (int pass = 0; pass < 2; ++pass) (chain.weights[0] * 3).sum().backward();
        optimizer.step();
      }
      replica.join([&] { optimizer.step(); });
      // The ranks have run 12 passes between them.
      EXPECT_TRUE(all_equal(chain.weights[0], combine == Combine::sum ? -35 : -11))
          << chain.weights[0];
    }
  });
}

}  // namespace
}  // namespace cohort::test
