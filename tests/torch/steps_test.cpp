// What auto_model does with loops that zero, skip or cut short a step, and with replicas that
// drift.
#include "torch/chain.hpp"

namespace cohort::test {
namespace {

using testing::HasSubstr;
using testing::IsEmpty;

std::string warnings_of(const std::function<void(int)>& body) {
  return stderr_of([&] { on_three_ranks(body); });
}

void run_passes(const Chain& chain, int count) {
  for (int pass = 0; pass < count; ++pass) {
    chain.weights[0].detach().clamp_(-100, 100);
    chain.loss().backward();
  }
}

// A write that changes no value, as a clamp or a swap and its undoing.
void touch(const Chain& chain) { chain.weights[0].detach().mul_(1); }

// Stands for the optimiser's step. It leaves the products of weights, and so the gradients, alone.
void take_step(const Chain& chain) { chain.named_parameters()["unused"].detach().add_(1); }

struct SteppedChain : Chain {
  SteppedChain() { register_parameter("unused", torch::zeros({1})); }
};

TEST(ZeroedStep, MayBeBegunAgain) {
  const std::string log = warnings_of([](int) {
    for (const Combine combine : {Combine::average, Combine::sum}) {
      for (const bool is_step_visible : {true, false}) {
        SteppedChain chain;
        const Replica replica = auto_model(chain, {.combine = combine, .passes_per_step = 3});
        const double total = combine == Combine::sum ? 18 : 6;
        for (const int dropped : {1, 0, 2, 0, 0}) {
          if (!is_step_visible && dropped == 2) continue;
          run_passes(chain, dropped);
          chain.zero_grad(dropped == 1);
          run_passes(chain, 3);
          chain.expect_gradients(total, total, total);
          if (is_step_visible) take_step(chain);
          chain.zero_grad(false);
        }
      }
    }
  });
  EXPECT_THAT(log, IsEmpty());
}

// As for a discriminator, whose count includes the generator's pass.
TEST(ZeroedStep, MayGoOnCounting) {
  const std::string log = warnings_of([](int) {
    for (const int passes : {2, 3}) {
      SteppedChain chain;
      const Replica replica = auto_model(chain, {.passes_per_step = passes});
      const double total = 2.0 * (passes - 1);
      for (int step = 0; step < 6; ++step) {
        chain.loss().backward();
        chain.zero_grad(step % 2 == 0);
        run_passes(chain, passes - 1);
        chain.expect_gradients(total, total, total);
        if (step % 3 == 0) take_step(chain);
      }
    }
  });
  EXPECT_THAT(log, IsEmpty());
}

TEST(ZeroedStep, MayGoOnCountingOnOneRank) {
  on_three_ranks([](int rank) {
    Chain chain;
    const Replica replica = auto_model(chain, {.combine = Combine::sum, .passes_per_step = 2});
    chain.loss().backward();
    if (rank == 2) chain.zero_grad();
    chain.loss().backward();
    chain.expect_gradients(9, 9, 9);
    run_passes(chain, 2);
    chain.expect_gradients(21, 21, 21);
  });
}

TEST(ZeroedStep, CostsOneExchangeIfItIsBegunAgain) {
  constexpr std::size_t length = 10'000;
  const std::size_t bytes = bytes_sent("all_reduce", [](int) {
    Chain chain(length);
    const Replica replica = auto_model(chain, {.passes_per_step = 2});
    chain.loss().backward();
    for (int step = 0; step < 4; ++step) {
      chain.zero_grad();
      run_passes(chain, 2);
      chain.weights[0].detach().add_(1);
    }
  });
  EXPECT_NEAR(bytes, 5 * 3 * length * sizeof(double), 1000);
}

TEST(ZeroedStep, MayBeFollowedByAReloadOrZeroedInPart) {
  const std::string log = warnings_of([](int rank) {
    Chain chain;
    const Replica replica = auto_model(chain, {.passes_per_step = 2});
    torch::optim::Adam head({chain.weights[2]}, 0);
    for (int epoch = 0; epoch < 3; ++epoch) {
      chain.loss().backward();
      head.zero_grad();
      if (rank < epoch * 2) touch(chain);
      run_passes(chain, 2);
      EXPECT_TRUE(all_equal(chain.weights[2].grad(), 4));
      head.step();
    }
  });
  EXPECT_THAT(log, IsEmpty());
}

TEST(ZeroedStep, IsSeenThroughData) {
  on_three_ranks([](int) {
    Chain chain;
    const Replica replica = auto_model(chain, {.passes_per_step = 2});
    chain.loss().backward();
    for (const Tensor& weight : chain.weights) weight.grad().data().zero_();
    run_passes(chain, 2);
    chain.expect_gradients(4, 4, 4);
  });
}

TEST(ZeroedStep, KeepsItsCountIfALoopThatPerturbsSkipsAStep) {
  on_three_ranks([](int) {
    SteppedChain chain;
    const Replica replica = auto_model(chain, {.passes_per_step = 2});
    const Tensor perturbed = chain.named_parameters()["unused"].detach();
    for (int step = 0; step < 5; ++step) {
      chain.loss().backward();
      perturbed.add_(0.5);
      chain.zero_grad();
      chain.loss().backward();
      perturbed.sub_(0.5);
      chain.expect_gradients(2, 2, 2);
      if (step > 1) take_step(chain);
      chain.zero_grad();
    }
  });
}

// Each pass makes an exchange. The ranks join after one, two and four of them.
TEST(Join, BetweenTheExchangesOfAStepKeepsWhatWasAccumulated) {
  on_three_ranks([](int rank) {
    for (const Combine combine : {Combine::average, Combine::sum}) {
      Chain chain;
      Replica replica = auto_model(chain, {.combine = combine, .sparse = {"c"}});
      const double scale = combine == Combine::sum ? 1 : 3;
      for (int pass = 0; pass < 1 << rank; ++pass) {
        if (pass == 3) chain.weights[1].grad().mul_(0.25);
        (chain.loss() * scale).backward();
        for (const Tensor& weight : chain.weights) {
          if (pass == 0) weight.grad().mul_(2);
        }
      }
      if (rank == 2) chain.expect_gradients(23, (20 * 0.25) + 3, 23);
      replica.join(nullptr);
    }
  });
}

TEST(ZeroedStep, MayBeFollowedByJoin) {
  on_three_ranks([](int rank) {
    Chain chain;
    Replica replica = auto_model(chain, {.combine = Combine::sum, .passes_per_step = 2});
    if (rank == 0) {
      chain.loss().backward();
      EXPECT_THAT(error_of([&] { replica.join(nullptr); }), HasSubstr("would lose gradients"));
      chain.zero_grad(false);
    } else {
      run_passes(chain, 2);
      chain.expect_gradients(10, 10, 10);
    }
    replica.join(nullptr);
    chain.zero_grad();
    run_passes(chain, 2);
    chain.expect_gradients(12, 12, 12);
  });
}

TEST(Drift, IsNotLookedForInAnOrdinaryLoop) {
  const auto calls_in = [](int steps) {
    const auto loop = [&](int) {
      Chain chain;
      const Replica replica = auto_model(chain, {.passes_per_step = 2});
      torch::optim::SGD optimizer(chain.parameters(), 0.01);
      for (int step = 0; step < steps; ++step) {
        optimizer.zero_grad(step % 2 == 0);
        run_passes(chain, 2);
        optimizer.step();
      }
    };
    return traffic_of("all_reduce", loop).calls;
  };
  EXPECT_EQ(calls_in(7) - calls_in(2), 5U);
}

TEST(Drift, FromAStepThatOneRankSkipsFailsOnEveryRank) {
  on_three_ranks([](int rank) {
    Chain chain;
    const Replica replica = auto_model(chain);
    torch::optim::SGD optimizer(chain.parameters(), 0.1);
    chain.loss().backward();
    if (rank == 0) touch(chain);
    chain.loss().backward();
    if (rank != 1) optimizer.step();
    for (int attempt = 0; attempt < 2; ++attempt) {
      chain.zero_grad();
      EXPECT_THAT(error_of([&] { chain.loss().backward(); }), HasSubstr("parameter a differs"));
    }
  });
}

TEST(Drift, FromAStepThatOneRankGivesUpFailsOnEveryRank) {
  on_three_ranks([](int rank) {
    Chain chain;
    const Replica replica = auto_model(chain, {.passes_per_step = 2});
    torch::optim::SGD optimizer(chain.parameters(), 0.1);
    if (rank == 2) chain.loss().backward();
    const auto step = [&] {
      optimizer.zero_grad();
      run_passes(chain, 2);
      optimizer.step();
    };
    step();
    EXPECT_THAT(error_of(step), HasSubstr("parameter a differs"));
  });
}

TEST(Drift, FromAStepUnderNoSyncIsWarnedOf) {
  const std::string log = warnings_of([](int) {
    Chain chain;
    Replica replica = auto_model(chain);
    {
      const Replica::NoSync local = replica.no_sync();
      chain.loss().backward();
    }
    torch::optim::SGD({chain.weights[1]}, 0.1).step();
    chain.loss().backward();
  });
  EXPECT_THAT(log, HasSubstr("parameter b differs between the ranks"));
}

TEST(Drift, FromAStepWithoutAnExchangeIsWarnedOf) {
  for (const bool zeroes : {true, false}) {
    const std::string log = warnings_of([&](int) {
      Chain chain;
      const Replica replica = auto_model(chain, {.passes_per_step = 2});
      torch::optim::SGD optimizer({chain.weights[1]}, 0.1);
      run_passes(chain, 9);
      optimizer.step();
      if (zeroes) optimizer.zero_grad();
      chain.loss().backward();
    });
    EXPECT_THAT(log, HasSubstr("parameter b differs between the ranks"));
  }
}

// As in sharpness-aware minimisation. In some steps a rank has no batch.
TEST(Drift, ThatIsUndoneAfterThePassIsNoError) {
  const std::string log = warnings_of([](int rank) {
    Chain chain;
    Replica replica = auto_model(chain, {.combine = Combine::sum, .passes_per_step = 2});
    for (int step = 0; step < 6; ++step) {
      chain.zero_grad();
      if (rank == step) {
        if (step == 0) chain.loss().backward();
        chain.zero_grad();
        replica.synchronize();
      } else {
        chain.loss().backward();
        chain.weights[0].detach().add_(rank);
        chain.zero_grad();
        chain.loss().backward();
        chain.weights[0].detach().sub_(rank);
      }
      EXPECT_TRUE(all_equal(chain.weights[0].grad(), step < 3 ? 5 - step : 6));
    }
    replica.check();
  });
  EXPECT_EQ(std::ranges::count(log, '\n'), 1) << log;
}

TEST(Drift, FromAScheduleThatJoinLeftBehindIsWarnedOf) {
  const std::string log = warnings_of([](int rank) {
    Chain chain;
    torch::optim::SGD plain(chain.parameters(), 0.01);
    DistributedOptimizer optimizer = auto_optim(plain);
    torch::optim::StepLR schedule(plain, 5);
    for (const int steps : {rank == 0 ? 1 : 2, 8}) {
      for (int step = 0; step < steps; ++step) {
        optimizer.zero_grad();
        chain.loss().backward();
        optimizer.step();
        schedule.step();
      }
      optimizer.join();
    }
  });
  EXPECT_THAT(log, HasSubstr("parameter #0 differs between the ranks"));
}

TEST(Drift, FromMomentumThatJoinLeftBehindIsWarnedOf) {
  const std::string log = warnings_of([](int rank) {
    Chain chain;
    Replica replica = auto_model(chain);
    torch::optim::SGD optimizer(chain.parameters(), torch::optim::SGDOptions(0.1).momentum(0.5));
    for (const int steps : {rank == 0 ? 0 : 1, 2}) {
      for (int step = 0; step < steps; ++step) {
        optimizer.zero_grad();
        chain.loss().backward();
        optimizer.step();
      }
      replica.join(nullptr);
      touch(chain);
    }
  });
  EXPECT_THAT(log, HasSubstr("parameter a differs between the ranks"));
}

}  // namespace
}  // namespace cohort::test
