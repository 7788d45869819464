// shard_optim beside one process. loops_test.cpp has its generated loops.
#include "torch/sharding.hpp"

#include "support/command.hpp"

namespace cohort::test {
namespace {

class ShardOptimOn : public testing::TestWithParam<std::string> {};

TEST_P(ShardOptimOn, EqualsOneProcessWithGroupsASchedulerAccumulationAndClipping) {
  const auto groups_of = [](OddShapes& model) {
    std::vector<optim::OptimizerParamGroup> groups;
    groups.emplace_back(std::vector{model.first->weight, model.shift});
    groups.emplace_back(
        std::vector{model.first->bias, model.scale},
        std::make_unique<optim::AdamWOptions>(optim::AdamWOptions(0.05).weight_decay(0)));
    return groups;
  };
  with_torch(
      3,
      [&](int rank) {
        OddShapes model;
        OddShapes alone;
        if (rank != 0) model.shift.detach().add_(rank);
        auto sharded = shard_optim<optim::AdamW>(model, groups_of(model), optim::AdamWOptions(0.02),
                                                 {.bucket_bytes = 800});
        optim::AdamW plain(groups_of(alone), optim::AdamWOptions(0.02));
        optim::StepLR schedule(sharded, 2, 0.5);
        optim::StepLR plain_schedule(plain, 2, 0.5);
        for (int step = 0; step < 6; ++step) {
          sharded.zero_grad();
          plain.zero_grad();
          for (const int pass : {2 * step, (2 * step) + 1}) {
            model.loss(pass, rank, 3).backward();
            alone.loss(pass).backward();
          }
          const double limit = step % 2 == 0 ? 0.5 : 100;
          const double norm = nn::utils::clip_grad_norm_(distinct_parameters(alone), limit);
          EXPECT_GT(norm, 0.5);
          EXPECT_NEAR(sharded.clip_grad_norm(limit), norm, 1e-9);
          sharded.step();
          plain.step();
          schedule.step();
          plain_schedule.step();
        }
        expect_same_parameters(model, alone);
      },
      GetParam());
}

INSTANTIATE_TEST_SUITE_P(Each, ShardOptimOn, testing::ValuesIn(backends()), backend_name);

TEST(ShardOptim, KeepsSmallUpdatesOfBfloat16WeightsInItsMasters) {
  with_torch(2, [](int rank) {
    nn::Module model;
    const Tensor weight = model.register_parameter("weight", torch::ones({3}, at::kBFloat16));
    auto optimizer = shard_optim<optim::SGD>(model, optim::SGDOptions(1.0 / 4096));
    const auto steps = [&](int count) {
      for (int step = 0; step < count; ++step) {
        optimizer.zero_grad();
        (weight * (2 * rank)).sum().backward();
        optimizer.step();
      }
    };
    // Each update alone would be rounded away.
    steps(64);
    EXPECT_TRUE(is_near(weight, torch::full({3}, 1 - (1.0 / 64), at::kBFloat16)));
    weight.detach()[2] = 0.5;
    steps(64);
    EXPECT_TRUE(is_near(weight, torch::tensor({62.0, 62.0, 31.0}).div(64).to(at::kBFloat16)));
  });
}

TEST(ShardOptim, SharesTheStateEvenlyAndFreesEachGradientDuringBackward) {
  with_torch(4, [](int) {
    nn::Module model;
    std::vector<Tensor> weights;
    weights.reserve(12);
    for (int layer = 0; layer < 12; ++layer)
      weights.push_back(model.register_parameter(std::to_string(layer), torch::ones({1, 5, 10})));
    model.register_parameter("unused", torch::ones({4, 10}));
    auto optimizer = shard_optim<optim::Adam>(model, optim::AdamOptions(), {.bucket_bytes = 0});
    std::int64_t own = 0;
    for (const Tensor& slice : optimizer.param_groups()[0].params()) own += slice.numel();
    EXPECT_EQ(own, ((12 * 50) + 40) / 4);

    // From the second step on, the order in which the gradients come is known.
    for (const bool is_reversed : {false, false, true, true}) {
      Tensor h = torch::ones({1, 5, 10});
      std::ptrdiff_t most_held = 0;
      for (int layer = 0; layer < 12; ++layer) {
        h = h * weights[is_reversed ? 11 - layer : layer];
        h.register_hook([&](const Tensor&) {
          const auto is_held = [](const Tensor& each) { return each.grad().defined(); };
          most_held = std::max(most_held, std::ranges::count_if(weights, is_held));
        });
      }
      optimizer.zero_grad();
      h.sum().backward();
      EXPECT_EQ(most_held, is_reversed && optimizer.state().size() == 12 ? 11 : 0);
      is_reversed ? optimizer.state().clear() : static_cast<void>(optimizer.step());
    }
  });
}

TEST(ShardOptim, FollowsWeightsThatAreLoadedLater) {
  with_torch(2, [](int) {
    OddShapes model;
    OddShapes alone;
    auto sharded = shard_optim<optim::SGD>(model, optim::SGDOptions(0.1));
    optim::SGD plain(distinct_parameters(alone), 0.1);
    for (OddShapes* each : {&model, &alone})
      each->first->weight.set_data(each->first->weight.detach() * 2);
    take_steps(model, sharded, 0, 2);
    take_steps(alone, plain, 0, 2, true);
    expect_same_parameters(model, alone);
  });
}

TEST(ShardOptim, TakesEveryWayOfZeroingBeforeAnEmptyBatch) {
  with_torch(2, [](int rank) {
    nn::Module model;
    const Tensor weight = model.register_parameter("weight", torch::zeros({2}));
    const Tensor empty = model.register_parameter("empty", torch::zeros({0, 3}));
    auto optimizer = shard_optim<optim::SGD>(model, optim::SGDOptions(2));
    const auto backward = [&] { (weight.sum() + empty.sum()).backward(); };
    float expected = 0;
    for (const std::function<void()>& zero : std::vector<std::function<void()>>{
             [&] { model.zero_grad(false); }, [&] { model.zero_grad(); },
             [&] { static_cast<optim::Optimizer&>(optimizer).zero_grad(); }}) {
      backward();
      zero();
      if (rank == 0) backward();
      optimizer.step();
      EXPECT_TRUE(is_near(weight, torch::full({2}, --expected)));
    }
  });
}

TEST(ShardOptim, NoticesThatTheRanksSchedulesDiffer) {
  const auto body = [](int rank) {
    OddShapes model;
    shard_optim<optim::SGD>(model, optim::SGDOptions(0.25 + rank)).step();
  };
  EXPECT_THAT(failure_of("shm", 2, body), AllOf(HasSubstr("rates 0.25"), HasSubstr("rates 1.25")));
}

// Rank 0 waits for the bucket of a weight that rank 1 does not use, while rank 1 waits for rank 0
// in the backward pass of a collective.
TEST(ShardOptim, DoesNotDeadlockWithACollectiveInBackward) {
  with_torch(2, [](int rank) {
    nn::Module model;
    const Tensor early = model.register_parameter("early", torch::ones({1}));
    const Tensor common = model.register_parameter("common", torch::ones({400'000}));
    const Tensor branch = model.register_parameter("branch", torch::ones({400'000}));
    auto optimizer =
        shard_optim<optim::SGD>(model, optim::SGDOptions(1), {.bucket_bytes = 1 << 20});
    for (int step = 0; step < 2; ++step) {
      const Tensor h = autograd::all_reduce(early) * 0 + common;
      optimizer.zero_grad();
      (rank == 0 ? h + branch : h).sum().backward();
      optimizer.step();
    }
    EXPECT_TRUE(is_near(common, torch::full({400'000}, -1.0F)));
    EXPECT_TRUE(is_near(branch, torch::zeros({400'000})));
  });
}

template <class Optimizer, class Options>
void expect_long_tensors_to_step_alike(const Options& options) {
  std::array<nn::Module, 2> models;
  for (nn::Module& model : models)
    model.register_parameter("w", torch::arange(3 * 50'001, at::kDouble).sin().view({3, -1}));
  auto sharded = shard_optim<Optimizer>(models[0], options);
  Optimizer plain(models[1].parameters(), options);
  for (int step = 0; step < 3; ++step) {
    for (nn::Module& model : models) {
      model.zero_grad(step == 1);
      model.parameters()[0].cos().sum().backward();
    }
    sharded.step();
    plain.step();
  }
  expect_same_parameters(models[0], models[1]);
  EXPECT_EQ(sharded.state().size(), plain.state().size());
}

TEST(ShardOptim, StepsLongTensorsAsEachOptimiserDoes) {
  struct Derived : optim::Adam {
    using Adam::Adam;
  };
  for (const int ranks : {1, 2}) {
    with_torch(ranks, [](int) {
      expect_long_tensors_to_step_alike<optim::SGD>(optim::SGDOptions(0.1));
      expect_long_tensors_to_step_alike<optim::SGD>(
          optim::SGDOptions(0.1).momentum(0.9).dampening(0.3).weight_decay(0.1));
      expect_long_tensors_to_step_alike<optim::Adam>(optim::AdamOptions(0.1).amsgrad(true));
      expect_long_tensors_to_step_alike<optim::AdamW>(optim::AdamWOptions(0.1));
      expect_long_tensors_to_step_alike<optim::RMSprop>(
          optim::RMSpropOptions().momentum(0.5).centered(true));
      expect_long_tensors_to_step_alike<optim::Adagrad>(optim::AdagradOptions(0.1).lr_decay(0.2));
      expect_long_tensors_to_step_alike<Derived>(optim::AdamOptions(0.1));
    });
  }
}

TEST(ShardOptim, RefusesWhatWouldTrainWronglyInSilence) {
  with_torch(2, [](int) {
    OddShapes model;
    const optim::SGDOptions options(0.1);
    const auto error_with_groups = [&](const std::vector<optim::OptimizerParamGroup>& groups) {
      return error_of([&] { static_cast<void>(shard_optim<optim::SGD>(model, groups, options)); });
    };
    EXPECT_THAT(error_with_groups({std::vector{model.scale}, std::vector{model.scale}}),
                HasSubstr("is in group 0 and in group 1"));
    EXPECT_THAT(error_with_groups({std::vector{torch::ones({2})}}), HasSubstr("not a parameter"));
    {
      const Replica replica = auto_model(model);
      EXPECT_THAT(error_with_groups({model.parameters()}), HasSubstr("the place of auto_model"));
    }

    auto optimizer = shard_optim<optim::SGD>(model, options);
    EXPECT_THAT(error_of([&] { static_cast<void>(auto_model(model)); }), HasSubstr("hook already"));
    std::stringstream archive;
    EXPECT_THAT(error_of([&] { torch::save(optimizer, archive); }), HasSubstr("StateDict"));
    model.loss(0).backward();
    EXPECT_ANY_THROW(nn::utils::clip_grad_norm_(model.parameters(), 1));
    EXPECT_THAT(error_of([&] { clip_grad_norm(model.parameters(), 1); }),
                HasSubstr("the optimiser's clip"));
    model.first->bias.grad()[0].zero_();
    EXPECT_THAT(error_of([&] { optimizer.step(); }), HasSubstr("bias was changed after backward"));
    for (const bool in_place : {true, false}) {
      optimizer.zero_grad();
      model.loss(0).backward();
      Tensor& gradient = model.scale.mutable_grad();
      gradient = in_place ? gradient.mul_(2) : gradient * 2;
      EXPECT_THAT(error_of([&] { optimizer.step(); }),
                  HasSubstr("scale was changed after backward"));
    }
    optimizer.zero_grad();
    optimizer.add_param_group(std::vector{torch::ones({1})});
    EXPECT_THAT(error_of([&] { optimizer.step(); }), HasSubstr("were added or removed"));
    model.to(at::kFloat);
    EXPECT_THAT(error_of([&] { model.loss(0).backward(); }), HasSubstr("has changed its type"));
  });
}

TEST(ShardOptim, TwoOfThemSurviveAFailureInOnesPass) {
  with_torch(2, [](int rank) {
    std::array<OddShapes, 2> models;
    OddShapes alone;
    auto first = shard_optim<optim::SGD>(models[0], optim::SGDOptions(0.1));
    auto second = shard_optim<optim::SGD>(models[1], optim::SGDOptions(0.1));
    optim::SGD plain(distinct_parameters(alone), 0.1);
    models[0].loss(0, rank, 2).backward();
    const Tensor loss = models[1].loss(0);
    if (rank == 1) loss.register_hook([](const Tensor&) { throw std::runtime_error("bad batch"); });
    EXPECT_THAT(error_of<std::exception>([&] { loss.backward(); }), HasSubstr("bad batch"));
    first.step();
    take_steps(models[1], second, 0, 1);
    take_steps(alone, plain, 0, 1, true);
    for (const OddShapes& model : models) expect_same_parameters(model, alone);
  });
}

TEST(TensorTransfer, CarriesTheShapeAndTheType) {
  with_torch(2, [](int rank) {
    const Tensor grid = torch::arange(24.0).view({2, 3, 4});
    for (const Tensor& tensor :
         {grid.permute({2, 0, 1}), grid.to(at::kBFloat16), grid.sum(), grid > 5,
          grid.slice(1, 0, 0), grid.to(at::kComplexDouble).conj()}) {
      if (rank == 0) send(tensor, 1);
      if (rank == 1) {
        EXPECT_TRUE(is_near(recv(0), tensor));
      }
    }
    rank == 0 ? send({}, 1) : recv({}, 0);  // These are the calls on buffers.
    EXPECT_THAT(error_of([&] { send(grid.to_sparse(), 1 - rank); }), HasSubstr("must be dense"));
  });
}

}  // namespace
}  // namespace cohort::test
