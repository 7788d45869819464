// A small model and its training, for comparing sharded runs with one process.
#pragma once

#include <algorithm>

#include "cohort/torch.hpp"
#include "torch/tensor_checks.hpp"

namespace cohort::test {

using at::Tensor;
namespace nn = torch::nn;
namespace optim = torch::optim;

/// Its parameters include a tied weight, a scalar, one with a single row, and an unused one.
struct OddShapes : nn::Module {
  explicit OddShapes(at::ScalarType type = at::kDouble) {
    torch::manual_seed(1);
    first = register_module("first", nn::Linear(5, 7));
    register_parameter("tied", first->weight);
    scale = register_parameter("scale", torch::tensor(1.5));
    shift = register_parameter("shift", torch::randn({1, 1, 5}));
    register_parameter("unused", torch::randn({2, 2}));
    to(type);
  }

  /// The mean loss on some of the 12 rows of a step's batch.
  Tensor loss(int step, int rank = 0, int ranks = 1) {
    const Tensor all = (torch::arange(60, at::kDouble) * (step + 1.7)).sin().view({12, 5});
    const Tensor x = all.chunk(ranks)[rank].to(scale.scalar_type());
    return (first(x).tanh().mm(first->weight) * scale + shift - x.cos()).square().mean();
  }

  nn::Linear first = nullptr;
  Tensor scale;
  Tensor shift;
};

/// Without the second name of a tied weight.
inline std::vector<Tensor> distinct_parameters(const nn::Module& module) {
  std::vector<Tensor> all;
  for (const Tensor& each : module.parameters()) {
    if (std::ranges::none_of(all, [&](const Tensor& other) { return other.is_same(each); }))
      all.push_back(each);
  }
  return all;
}

/// Steps from `first` up to `end`, on this rank's share of each batch, or alone on all of it.
inline void take_steps(OddShapes& model, optim::Optimizer& optimizer, int first, int end,
                       bool is_alone = false) {
  for (int step = first; step < end; ++step) {
    optimizer.zero_grad();
    (is_alone ? model.loss(step) : model.loss(step, get_rank(), get_world_size())).backward();
    optimizer.step();
  }
}

inline void expect_same_parameters(const nn::Module& got, const nn::Module& expected,
                                   double tolerance = 1e-9) {
  for (const auto& item : expected.named_parameters())
    EXPECT_TRUE(is_near(got.named_parameters()[item.key()], item.value(), tolerance)) << item.key();
}

}  // namespace cohort::test
