// What auto_model and auto_optim do with unusual backward passes, tensors and options.
#include <torch/torch.h>

#include <sstream>
#include <thread>

#include "cohort/torch/batch_norm.hpp"
#include "cohort/torch/model.hpp"
#include "cohort/torch/optimizer.hpp"
#include "support/ranks.hpp"
#include "torch/checkpoint.hpp"
#include "training/capture.hpp"

namespace cohort::test {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using torch::Tensor;
namespace nn = torch::nn;

// The ranks' factors are 1, 2 and 3, so their mean is 2 and their sum is 6.
void on_three_ranks(const std::function<void(int)>& body, const Options& options = {}) {
  const auto run = [&](int rank) {
    at::set_num_threads(1);
    body(rank);
  };
  on_ranks("shm", 3, run, options);
}

// The bytes that one rank passes to an operation, from the job's summary.
std::size_t bytes_sent(const std::string& operation, const std::function<void(int)>& body) {
  const std::string summary =
      stderr_of([&] { on_three_ranks(body, {.settings = {{"summary", "on"}}}); });
  std::size_t calls = 0;
  std::size_t bytes = 0;
  std::istringstream(summary.substr(summary.find(operation + ' ') + operation.size())) >> calls >>
      bytes;
  return bytes;
}

bool all_equal(const Tensor& tensor, double value) {
  return tensor.defined() && (tensor.to_dense() - value).abs().max().item<double>() < 1e-12;
}

// Each layer multiplies by weights of 1, so each use adds the input to the gradient.
struct Chain : nn::Module {
  explicit Chain(std::int64_t length = 4) {
    for (const char* name : {"a", "b", "c"}) {
      weights.push_back(register_parameter(name, torch::ones({length}, at::kDouble)));
    }
  }

  [[nodiscard]] Tensor input() const {
    return torch::full_like(weights[0].detach(), get_rank() + 1).requires_grad_();
  }
  [[nodiscard]] Tensor recomputed(int layer, const Tensor& x) const {
    return Checkpoint::apply(
        x, Segment([this, layer](const Tensor& h) { return h * weights[layer]; }));
  }

  // Backward throws once it has passed so many layers.
  [[nodiscard]] Tensor loss(int fails_after = -1) const {
    Tensor h = input();
    for (int layer = 0; layer < 3; ++layer) {
      h = (fails_after == 3 - layer ? fail_in_backward(h) : h) * weights[layer];
    }
    return fails_after == 0 ? fail_in_backward(h.sum()) : h.sum();
  }

  void expect_gradients(double a, double b, double c) const {
    EXPECT_TRUE(all_equal(weights[0].grad(), a)) << weights[0].grad();
    EXPECT_TRUE(all_equal(weights[1].grad(), b)) << weights[1].grad();
    EXPECT_TRUE(all_equal(weights[2].grad(), c)) << weights[2].grad();
  }

  std::vector<Tensor> weights;
};

void fails_as_planned(const Tensor& loss) {
  EXPECT_STREQ(error_of<std::runtime_error>([&] { loss.backward(); }).c_str(), planned_failure);
}

TEST(Checkpointing, ReducesEachElementOnce) {
  constexpr std::size_t length = 10'000;
  const std::size_t bytes = bytes_sent("all_reduce", [](int) {
    Chain chain(length);
    const Replica replica =
        auto_model(chain, {.combine = Combine::sum, .find_unused = false, .bucket_bytes = 0});
    for (int step = 0; step < 3; ++step) {
      chain.zero_grad(false);
      Tensor h = chain.input();
      for (const int layer : {0, 2, 1, 2}) h = chain.recomputed(layer, h);
      h.sum().backward();
      chain.expect_gradients(6, 6, 12);
    }
  });
  EXPECT_NEAR(bytes, 3 * 3 * length * sizeof(double), 1000);
}

// The last layer's bucket gets its result while the pass waits at the input.
TEST(Checkpointing, KeepsTheOverlap) {
  on_three_ranks([](int) {
    Chain chain;
    const Replica replica = auto_model(chain, {.bucket_bytes = 0});
    const auto loss_of = [&](const Tensor& x) {
      return chain.recomputed(2, chain.recomputed(2, chain.recomputed(1, x))).sum();
    };
    loss_of(chain.input()).backward();
    const Tensor bucket = chain.weights[2].grad();
    chain.zero_grad();
    const Tensor x = (chain.input() * 10).clone();
    x.register_hook([&](const Tensor&) {
      const volatile double& result = *bucket.data_ptr<double>();
      for (int tries = 0; result != 40 && tries < 30'000; ++tries) {
        std::this_thread::sleep_for(std::chrono::milliseconds(1));
      }
      EXPECT_TRUE(result == 40);
    });
    loss_of(x).backward();
  });
}

TEST(Checkpointing, AddsAGradientThatComesAfterItsBucketHasLeft) {
  on_three_ranks([](int rank) {
    Chain chain;
    const Replica replica = auto_model(chain, {.bucket_bytes = 0});
    chain.loss().backward();
    chain.zero_grad(false);
    const Tensor h = rank == 2 ? chain.recomputed(2, chain.input()) : chain.input();
    (h * chain.weights[2]).sum().backward();
    chain.expect_gradients(0, 0, 3);
  });
}

// From a depth of 60, autograd goes on in another thread.
TEST(Checkpointing, NestsToAnyDepth) {
  on_three_ranks([](int) {
    Chain chain;
    const Replica replica = auto_model(chain, {.combine = Combine::sum, .bucket_bytes = 0});
    const std::function<Tensor(int, const Tensor&)> nest = [&](int depth, const Tensor& x) {
      if (depth == 0) return x * chain.weights[2];
      const Segment inner = [&, depth](const Tensor& h) { return nest(depth - 1, h); };
      return Checkpoint::apply(x * chain.weights[depth % 2], inner);
    };
    nest(70, chain.input()).sum().backward();
    chain.expect_gradients(35 * 6, 35 * 6, 6);
  });
}

// As Python's does, this call goes past the default engine.
TEST(BackwardPass, OfAnotherEngineWorksOrIsRefused) {
  on_three_ranks([](int) {
    const auto backward = [](const Tensor& loss) {
      torch::autograd::Engine::get_base_engine().execute(
          {torch::autograd::impl::gradient_edge(loss)}, {torch::ones_like(loss)}, false, false,
          true);
    };
    Chain chain;
    const Replica replica = auto_model(chain, {.bucket_bytes = 0});
    EXPECT_THAT(error_of([&] { backward(chain.recomputed(0, chain.input()).sum()); }),
                HasSubstr("called from C++"));
    EXPECT_THROW(backward(chain.loss(2)), std::runtime_error);
    chain.zero_grad();
    backward(chain.loss());
    chain.expect_gradients(2, 2, 2);
  });
}

TEST(BackwardPass, AddsToAnEarlierSumOnce) {
  on_three_ranks([](int) {
    Chain chain;
    Replica replica = auto_model(chain, {.combine = Combine::sum});
    chain.loss().backward();
    (chain.input() * chain.weights[0]).sum().backward();
    chain.expect_gradients(12, 6, 6);
    replica.synchronize();
    chain.expect_gradients(12, 6, 6);
    chain.weights[1].grad().data().fill_(1);
    replica.synchronize();
    chain.expect_gradients(12, 3, 6);
    std::thread([&] {
      EXPECT_THAT(error_of([&] { chain.loss().backward(); }), HasSubstr("holds the last sum"));
    }).join();
  });
}

TEST(FailedPass, LeavesTheRanksInStepWhereverItFails) {
  on_three_ranks([](int rank) {
    for (const Combine combine : {Combine::average, Combine::adasum}) {
      for (const int passes : {1, 2}) {
        Chain chain;
        const Replica replica =
            auto_model(chain, {.combine = combine, .passes_per_step = passes, .bucket_bytes = 0});
        for (int point = 0; point < 4; ++point) {
          if (passes == 2 && (point + rank) % 2 == 0) chain.loss().backward();
          fails_as_planned(chain.loss((point + rank) % 4));
          barrier();
          chain.zero_grad(point % 2 == 0);
          // Adasum averages gradients that are equal.
          const double scale = combine == Combine::adasum ? 2.0 / (rank + 1) : 1;
          for (int pass = 0; pass < passes; ++pass) (chain.loss() * scale).backward();
          chain.expect_gradients(2 * passes, 2 * passes, 2 * passes);
        }
      }
    }
  });
}

TEST(FailedPass, OfOneRankIsNamedOnTheOthers) {
  on_three_ranks([](int rank) {
    Chain chain;
    Chain bystander;
    const Replica replica = auto_model(chain, {.find_unused = false, .bucket_bytes = 0});
    const Replica other = auto_model(bystander, {.passes_per_step = 2});
    for (int point = 0; point < 4; ++point) {
      bystander.zero_grad();
      bystander.loss().backward();
      if (rank == 1) {
        fails_as_planned(chain.loss(point));
      } else {
        EXPECT_THAT(error_of([&] { chain.loss().backward(); }),
                    AllOf(HasSubstr("failed on rank 1"), HasSubstr(planned_failure)));
      }
      barrier();
      chain.zero_grad();
      chain.loss().backward();
      chain.expect_gradients(2, 2, 2);
      bystander.loss().backward();
      bystander.expect_gradients(4, 4, 4);
    }
  });
}

TEST(FailedPass, KeepsItsGradientsOrSaysThatTheyAreLost) {
  on_three_ranks([](int) {
    Chain chain;
    const Replica replica = auto_model(chain, {.bucket_bytes = 0});
    fails_as_planned(chain.loss(2));
    chain.loss().backward();
    chain.expect_gradients(2, 4, 4);
    // This time autograd adds to the buckets themselves.
    fails_as_planned(chain.loss(2));
    EXPECT_THAT(error_of([&] { chain.loss().backward(); }), HasSubstr("gradient of c was lost"));
  });
}

TEST(FailedPass, ThatIsNotCaughtEndsTheJobWithItsCause) {
  const auto body = [](int rank) {
    Chain chain;
    const Replica replica = auto_model(chain, {.bucket_bytes = 0});
    const Tensor loss = chain.loss(rank == 1 ? 1 : -1);
    if (rank != 1) barrier();  // These ranks never come to the exchange.
    loss.backward();
  };
  const Options options{.nproc_per_node = 3, .timeout = std::chrono::seconds(60)};
  EXPECT_THAT(error_of<SpawnError>([&] { spawn("shm", body, options); }),
              AllOf(HasSubstr("rank 1"), HasSubstr(planned_failure)));
}

// The other ranks wait in the norm's backward, which the failed rank never calls.
TEST(FailedPass, BeforeACollectiveOfTheModelFailsTheJob) {
  on_three_ranks([](int rank) {
    SyncBatchNorm norm(1);
    const Replica replica = auto_model(norm);
    const auto forward = [&] { return norm(torch::rand({2, 1}).requires_grad_()).sum(); };
    if (rank == 1) fails_as_planned(fail_in_backward(forward()));
    EXPECT_THAT(error_of<MismatchError>([&] { forward().backward(); }), HasSubstr("rank 1"));
  });
}

TEST(Replica, CombinesTheSameElementsInAnyMemoryFormat) {
  on_three_ranks([](int rank) {
    const auto make = [] { return nn::Conv2d(nn::Conv2dOptions(2, 3, 2).bias(false)); };
    nn::Conv2d saved = make();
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

TEST(DistributedOptimizer, CombinesGradientsThatWereSetByHand) {
  on_three_ranks([](int rank) {
    Chain chain(100'000);
    torch::optim::SGD plain(chain.parameters(), 0);
    DistributedOptimizer optimizer = auto_optim(plain);
    const Tensor& a = chain.weights[0];
    if (rank == 2) a.mutable_grad() = torch::full({1}, 6, at::kDouble).expand_as(a);
    optimizer.step();
    EXPECT_TRUE(all_equal(a.grad(), 2));
    EXPECT_FALSE(chain.weights[1].grad().defined());

    optimizer.zero_grad();
    chain.loss().backward();
    a.grad()[rank] += 3;
    optimizer.step();
    EXPECT_TRUE(all_equal(a.grad().slice(0, 0, 3), 3));

    a.mutable_grad() = torch::ones({rank == 1 ? 1 : 100'000}, at::kDouble);
    EXPECT_THAT(error_of([&] { optimizer.step(); }), HasSubstr("the gradient of #0 is [1]"));
  });
}

TEST(DistributedOptimizer, SumsEachGradientOnce) {
  on_three_ranks([](int rank) {
    Chain chain;
    torch::optim::SGD plain(chain.parameters(), 0);
    DistributedOptimizer optimizer = auto_optim(plain, {.combine = Combine::sum});
    chain.loss().backward();
    chain.weights[0].grad().clamp_max_(1);
    chain.weights[1].mutable_grad() = chain.input().detach() * 2;
    optimizer.step();
    chain.expect_gradients(1, 12, 6);
    optimizer.step();
    chain.expect_gradients(1, 12, 6);

    chain.loss().backward();
    optimizer.zero_grad(false);
    chain.weights[0].grad().fill_(1);
    optimizer.step();
    chain.expect_gradients(3, 0, 0);

    chain.loss().backward();
    chain.weights[2].grad().add_(rank);
    EXPECT_THAT(error_of([&] { optimizer.step(); }), HasSubstr("summed gradient of #2"));
  });
}

TEST(DistributedOptimizer, CombinesLazilyConjugatedAndNegatedGradients) {
  on_three_ranks([](int rank) {
    const Tensor z = torch::zeros({1}, at::kComplexDouble).requires_grad_();
    const Tensor x = torch::zeros({1}, at::kDouble).requires_grad_();
    torch::optim::SGD plain({z, x}, 1);
    DistributedOptimizer optimizer = auto_optim(plain);
    z.mutable_grad() = torch::full({1}, c10::complex<double>(rank, rank * 3), z.options()).conj();
    x.mutable_grad() = torch::imag(z.grad());
    optimizer.step();
    EXPECT_EQ(z.item<c10::complex<double>>(), c10::complex<double>(-1, 3));
    EXPECT_EQ(x.item<double>(), 3);
  });
}

TEST(DistributedOptimizer, TakesTheLineSearchOfOneProcess) {
  on_three_ranks([](int rank) {
    for (const Combine combine : {Combine::average, Combine::sum}) {
      const auto options = torch::optim::LBFGSOptions().max_iter(4).line_search_fn("strong_wolfe");
      const Tensor start = torch::tensor({-1.0, 2.0, 0.5}, at::kDouble);
      const Tensor alone = start.clone().requires_grad_();
      const Tensor shared = start.clone().requires_grad_();
      torch::optim::LBFGS reference({alone}, options);
      torch::optim::LBFGS plain({shared}, options);
      const auto loss_of = [](const Tensor& w, int part) {
        return (w.roll(part) * w - (part + 1)).square().sum() + (w * part).sin().sum();
      };
      const auto evaluate = [](const Tensor& w, const Tensor& loss) {
        w.mutable_grad().reset();
        loss.backward();
        return loss;
      };
      const auto whole = [&](const Tensor& w) {
        const Tensor sum = loss_of(w, 0) + loss_of(w, 1) + loss_of(w, 2);
        return evaluate(w, combine == Combine::sum ? sum : sum / 3);
      };

      // Only rank 0 has a history, which the others must get.
      reference.step([&] { return whole(alone); });
      if (rank == 0) plain.step([&] { return whole(shared); });
      DistributedOptimizer optimizer = auto_optim(plain, {.combine = combine});
      const Tensor before = alone.detach().clone();
      const Tensor expected = reference.step([&] { return whole(alone); });
      const Tensor loss = optimizer.step([&] { return evaluate(shared, loss_of(shared, rank)); });
      EXPECT_NEAR(loss.item<double>(), expected.item<double>(), 1e-9);
      EXPECT_TRUE(shared.allclose(alone, 0, 1e-9));
      EXPECT_FALSE(shared.allclose(before, 0, 1e-3));
    }
  });
}

TEST(DistributedOptimizer, FailsOnEveryRankIfOneCannotCopyTheState) {
  struct Unsaved : torch::optim::SGD {
    using SGD::SGD;
    void save(torch::serialize::OutputArchive& /*archive*/) const override {
      throw std::runtime_error(planned_failure);
    }
  };
  on_three_ranks([](int rank) {
    const Chain chain;
    Unsaved unsaved(chain.parameters(), 1);
    EXPECT_THAT(error_of([&] { broadcast_optimizer_state(unsaved, 1); }),
                AllOf(HasSubstr("rank 1 cannot save"), HasSubstr(planned_failure)));
    torch::optim::SGD plain(rank == 2 ? std::vector{chain.weights[0]} : chain.weights, 1);
    EXPECT_THAT(error_of([&] { broadcast_optimizer_state(plain); }),
                HasSubstr("rank 2 cannot load"));
  });
}

}  // namespace
}  // namespace cohort::test
