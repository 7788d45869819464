// What auto_optim does with gradients set by hand, closures and the optimiser's state.
#include "torch/chain.hpp"

namespace cohort::test {
namespace {

using testing::AllOf;
using testing::HasSubstr;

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

TEST(DistributedOptimizer, RefusesAndKeepsAStateThatIsNotSaved) {
  struct Forgetful : torch::optim::SGD {
    using SGD::SGD;
    void save(torch::serialize::OutputArchive& /*archive*/) const override {}
    void load(torch::serialize::InputArchive& /*archive*/) override {}
  };
  on_three_ranks([](int rank) {
    const Chain chain;
    Forgetful plain(chain.parameters(), torch::optim::SGDOptions(0.1).momentum(0.5));
    {
      DistributedOptimizer optimizer = auto_optim(plain);
      if (rank == 1) {
        chain.loss().backward();
        optimizer.step();
      }
      optimizer.join();
    }
    EXPECT_THAT(error_of([&] { const auto refused = auto_optim(plain); }),
                HasSubstr("save() and load() leave it out"));
    EXPECT_EQ(plain.state().size(), 3U);
  });
}

TEST(DistributedOptimizer, JoinEndsWithTheStateAndOptionsOfTheLastRank) {
  on_three_ranks([](int rank) {
    const Chain chain;
    const Tensor& weight = chain.weights[0];
    torch::optim::SGD plain({weight}, torch::optim::SGDOptions(1).momentum(0.5));
    DistributedOptimizer optimizer = auto_optim(plain);
    torch::optim::OptimizerOptions& options = plain.param_groups()[0].options();
    const auto step = [&] {
      optimizer.zero_grad();
      (weight * 30).sum().backward();
      weight.grad().clamp_max_(1);
      optimizer.step();
      options.set_lr(options.get_lr() / 2);
    };
    for (int batch = 0; batch < (rank == 1 ? 2 : 1); ++batch) step();
    optimizer.join();
    ASSERT_EQ(&plain.param_groups()[0].options(), &options);
    step();
    EXPECT_TRUE(all_equal(weight, 1 - 1 - (1.5 / 2) - (1.75 / 4))) << weight;
  });
}

}  // namespace
}  // namespace cohort::test
