// What auto_model does with backward passes that nest, repeat or fail.
#include <thread>

#include "cohort/torch/batch_norm.hpp"
#include "torch/chain.hpp"

namespace cohort::test {
namespace {

using testing::AllOf;
using testing::HasSubstr;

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

TEST(BackwardPass, AddsToASumThatWasChangedInPlaceOnce) {
  on_three_ranks([](int rank) {
    Chain chain;
    const Replica replica = auto_model(chain, {.combine = Combine::sum});
    chain.loss().backward();
    chain.weights[0].grad().mul_(0.5);
    chain.weights[1].grad().zero_();
    chain.loss().backward();
    chain.expect_gradients(9, 6, 12);

    // After a step, what differs by rank is each rank's own.
    torch::optim::Adam(chain.parameters(), 0).step();
    chain.weights[0].grad().zero_().add_(rank);
    chain.weights[1].grad().clamp_max_(1);
    chain.loss().backward();
    chain.expect_gradients(9, 7, 18);

    chain.weights[2].grad().add_(rank);
    EXPECT_THAT(error_of([&] { chain.loss().backward(); }), HasSubstr("summed gradient of c"));
  });
}

TEST(BackwardPass, AddsToAChangedSumOnceBesideARankWithoutABatch) {
  on_three_ranks([](int rank) {
    for (const bool steps : {false, true}) {
      Chain chain;
      Replica replica = auto_model(chain, {.combine = Combine::sum});
      chain.loss().backward();
      if (steps) torch::optim::Adam(chain.parameters(), 0).step();
      chain.weights[0].grad().clamp_max_(1);
      if (steps) chain.weights[1].grad().fill_(rank + 1);
      rank == 1 ? replica.synchronize() : chain.loss().backward();
      chain.expect_gradients(5, 10, 10);
    }
  });
}

TEST(BackwardPass, TakesSumsThatWereDividedByTheRanksForShares) {
  const std::string log = stderr_of([] {
    on_three_ranks([](int) {
      Chain chain;
      const Replica replica = auto_model(chain, {.combine = Combine::sum});
      for (int pass = 1; pass <= 3; ++pass) {
        chain.loss().backward();
        chain.expect_gradients(6 * pass, 6 * pass, 6 * pass);
        for (const Tensor& weight : chain.weights) weight.grad().div_(3);
      }
    });
  });
  EXPECT_THAT(log, HasSubstr("each rank's share of the sum"));
}

TEST(BackwardPass, RefusesAChangeToAGradientThatWasSent) {
  on_three_ranks([](int rank) {
    Chain chain;
    Replica replica = auto_model(chain, {.bucket_bytes = 0});
    const auto backward = [&] {
      const Tensor h = chain.input() * chain.weights[0];
      if (rank == 1) h.register_hook([&](const Tensor&) { chain.weights[2].grad().add_(3); });
      (h * chain.weights[1] * chain.weights[2]).sum().backward();
    };
    EXPECT_THAT(error_of(backward), HasSubstr("gradient of c was changed during backward"));
    chain.zero_grad();
    {
      const Replica::NoSync local = replica.no_sync();
      backward();
    }
    replica.synchronize();
    chain.expect_gradients(2, 2, 3);
  });
}

TEST(BackwardPass, TakesGradientsThatArePartsOfOneTensor) {
  on_three_ranks([](int rank) {
    Chain chain;
    const Replica replica = auto_model(chain, {.passes_per_step = 2, .bucket_bytes = 0});
    for (int pass = 0; pass < 2; ++pass) (torch::cat(chain.weights) * (rank + 1)).sum().backward();
    chain.expect_gradients(4, 4, 4);
  });
}

TEST(FailedPass, EndsTheStepOfAModelThatASegmentHides) {
  on_three_ranks([](int) {
    Chain encoder;
    Chain head;
    const Replica first = auto_model(encoder, {.passes_per_step = 2});
    const Replica second = auto_model(head, {.passes_per_step = 2});
    const auto loss = [&] {
      return (encoder.recomputed(0, encoder.input()) * head.weights[0]).sum();
    };
    loss().backward();
    fails_as_planned(fail_in_backward(loss()));
    encoder.zero_grad();
    head.zero_grad();
    for (int pass = 0; pass < 2; ++pass) loss().backward();
    EXPECT_TRUE(all_equal(encoder.weights[0].grad(), 4));
    EXPECT_TRUE(all_equal(head.weights[0].grad(), 4));
  });
}

TEST(FailedPass, OfAPrivateModelBetweenStepsLeavesTrainingAlone) {
  on_three_ranks([](int rank) {
    Chain chain;
    const Chain probe;
    const Replica replica = auto_model(chain);
    torch::optim::Adam optimizer(chain.parameters(), 0);
    for (int step = 1; step <= 2; ++step) {
      optimizer.zero_grad();
      (chain.loss() * step).backward();
      chain.expect_gradients(2 * step, 2 * step, 2 * step);
      optimizer.step();
      if (rank == 0) fails_as_planned(fail_in_backward(probe.recomputed(0, probe.input()).sum()));
    }
    // Once the gradients are zeroed, the segment may be the model's.
    optimizer.zero_grad();
    const Tensor loss = chain.recomputed(0, chain.input()).sum();
    if (rank == 0) return fails_as_planned(fail_in_backward(loss));
    EXPECT_THAT(error_of([&] { loss.backward(); }), HasSubstr("failed on rank 0"));
  });
}

}  // namespace
}  // namespace cohort::test
