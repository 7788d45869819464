// A StateDict resumes a run exactly, on another number of ranks and with or without sharding.
#include "support/command.hpp"
#include "torch/sharding.hpp"

namespace cohort::test {
namespace {

StateDict state_of(OddShapes& model, optim::Optimizer& optimizer) {
  return std::move(StateDict().add("model", model).add("optimizer", optimizer));
}

// Two sharded steps on 2 ranks, two more on 3, and two in one process with the plain optimiser.
template <class Optimizer, class Options>
void expect_to_resume(const Options& options) {
  const TempDir folder;
  for (const int ranks : {2, 3}) {
    with_torch(ranks, [&](int) {
      OddShapes model;
      auto optimizer = shard_optim<Optimizer>(model, options);
      StateDict state = state_of(model, optimizer);
      if (ranks == 3) load_sharded(folder.path(), state);
      take_steps(model, optimizer, (2 * ranks) - 4, (2 * ranks) - 2);
      optimizer.param_groups()[0].options().set_lr(0.01 * ranks);
      save_sharded(folder.path(), state);
    });
  }
  with_torch(1, [&](int) {
    OddShapes resumed;
    Optimizer optimizer(distinct_parameters(resumed), options);
    load_sharded(folder.path(), state_of(resumed, optimizer));
    take_steps(resumed, optimizer, 4, 6);

    OddShapes alone;
    Optimizer plain(distinct_parameters(alone), options);
    for (const int first : {0, 2, 4}) {
      take_steps(alone, plain, first, first + 2);
      plain.param_groups()[0].options().set_lr(0.02 + (0.005 * first));
    }
    expect_same_parameters(resumed, alone);
  });
}

TEST(StateDicts, ResumeEachOfLibtorchsElementWiseOptimisers) {
  expect_to_resume<optim::SGD>(optim::SGDOptions(0.1).momentum(0.9).dampening(0.5));
  expect_to_resume<optim::Adam>(optim::AdamOptions(0.1).amsgrad(true));
  expect_to_resume<optim::AdamW>(optim::AdamWOptions(0.1));
  expect_to_resume<optim::RMSprop>(optim::RMSpropOptions(0.01).momentum(0.5).centered(true));
  expect_to_resume<optim::Adagrad>(
      optim::AdagradOptions(0.1).lr_decay(0.1).initial_accumulator_value(1));
}

// These names are in users' checkpoints.
TEST(StateDicts, KeepTheMastersOfBfloat16WeightsUnderFixedNames) {
  const TempDir folder;
  with_torch(2, [&](int) {
    std::array models{OddShapes(at::kBFloat16), OddShapes(at::kBFloat16)};
    auto first = shard_optim<optim::Adam>(models[0], optim::AdamOptions(1e-3));
    auto second = shard_optim<optim::Adam>(models[1], optim::AdamOptions(1));
    take_steps(models[0], first, 0, 3);
    StateDict state = state_of(models[0], first);
    save_sharded(folder.path(), state);
    load_sharded(folder.path(), state_of(models[1], second));
    take_steps(models[0], first, 3, 6);
    take_steps(models[1], second, 3, 6);
    for (std::size_t i = 0; i < first.param_groups()[0].params().size(); ++i)
      EXPECT_TRUE(
          is_near(second.param_groups()[0].params()[i], first.param_groups()[0].params()[i]));

    const auto stored = list_sharded(folder.path());
    EXPECT_EQ(stored.at("model.first.bias").type, DataType::bfloat16);
    EXPECT_EQ(stored.at("optimizer.model.first.bias.master").type, DataType::float32);
    EXPECT_THAT(stored.at("optimizer.model.shift.exp_avg_sq").shape, ElementsAre(1, 1, 5));
    EXPECT_EQ(stored.at("optimizer.model.scale.step").type, DataType::int64);
    EXPECT_EQ(stored.at("optimizer.model.scale.lr").type, DataType::float64);
    EXPECT_TRUE(stored.contains("optimizer.kind.Adam"));
    EXPECT_FALSE(stored.contains("model.first.weight"));
  });
}

TEST(StateDicts, TakeAnyLayoutAndRefuseAnotherOptimiser) {
  const TempDir folder;
  with_torch(2, [&](int) {
    const Tensor values = torch::view_as_complex(torch::arange(12.0).view({2, 3, 2}));
    OddShapes model;
    auto sharded = shard_optim<optim::SGD>(model, optim::SGDOptions(0.1).momentum(0.9));
    take_steps(model, sharded, 0, 1);
    save_sharded(folder.path(), state_of(model, sharded).add("extra", values.t()));

    const Tensor loaded = torch::zeros_like(values).t();
    load_sharded(folder.path(), StateDict().add("extra", loaded));
    EXPECT_TRUE(is_near(loaded, values.t()));

    OddShapes other;
    optim::Adam adam(distinct_parameters(other));
    EXPECT_THAT(error_of([&] { load_sharded(folder.path(), state_of(other, adam)); }),
                HasSubstr("the state of SGD, not of Adam"));
    EXPECT_TRUE(adam.state().empty());
    expect_same_parameters(other, OddShapes(), 0);
    EXPECT_THAT(
        error_of([&] { load_sharded(folder.path(), StateDict().add("optimizer", sharded)); }),
        HasSubstr("add its module too"));
  });
}

TEST(StateDicts, FollowReorderedGroupsAndAnotherTypeButNotOtherOptions) {
  const TempDir folder;
  with_torch(2, [&](int) {
    const auto group = [](const Tensor& parameter, double rate) {
      return optim::OptimizerParamGroup({parameter}, std::make_unique<optim::AdamOptions>(rate));
    };
    OddShapes wide(at::kFloat);
    optim::Adam saved({group(wide.scale, 0.1), group(wide.shift, 0.2)});
    take_steps(wide, saved, 0, 1, true);
    StateDict state = state_of(wide, saved);
    save_sharded(folder.path(), state);

    OddShapes narrow(at::kBFloat16);
    auto loaded = shard_optim<optim::Adam>(narrow, {group(narrow.shift, 1), group(narrow.scale, 1)},
                                           optim::AdamOptions());
    load_sharded(folder.path(), state_of(narrow, loaded));
    EXPECT_EQ(loaded.param_groups()[0].options().get_lr(), 0.2);
    EXPECT_TRUE(is_near(narrow.shift, wide.shift.to(at::kBFloat16)));
    EXPECT_TRUE(
        is_near(all_gather(loaded.param_groups()[0].params()[0].flatten()), wide.shift.flatten()));

    optim::Adam other(std::vector{wide.scale}, optim::AdamOptions().amsgrad(true));
    EXPECT_THAT(error_of([&] { load_sharded(folder.path(), state_of(wide, other)); }),
                HasSubstr("no tensor \"optimizer.model.scale.max_exp_avg_sq\""));
  });
}

TEST(RandomState, RepeatsTheNumbersThatFollowedIt) {
  with_torch(1, [](int) {
    torch::randn({3});
    const std::string state = get_random_state();
    const Tensor next = torch::randn({3});
    set_random_state("");
    EXPECT_FALSE(is_near(torch::randn({3}), next));
    set_random_state(state);
    EXPECT_TRUE(is_near(torch::randn({3}), next));
  });
}

}  // namespace
}  // namespace cohort::test
