// For tests of auto_model and auto_optim: a model whose gradients are known, on three ranks.
#pragma once

#include <torch/torch.h>

#include <sstream>

#include "cohort/torch/model.hpp"
#include "cohort/torch/optimizer.hpp"
#include "support/capture.hpp"
#include "support/ranks.hpp"
#include "torch/checkpoint.hpp"

namespace cohort::test {

using torch::Tensor;

/// The ranks' factors are 1, 2 and 3, so their mean is 2 and their sum is 6.
inline void on_three_ranks(const std::function<void(int)>& body, const Options& options = {}) {
  const auto run = [&](int rank) {
    at::set_num_threads(1);
    body(rank);
  };
  on_ranks("shm", 3, run, options);
}

struct Traffic {
  std::size_t calls = 0;
  std::size_t bytes = 0;
};

/// What one rank passes to an operation, from the job's summary.
inline Traffic traffic_of(const std::string& operation, const std::function<void(int)>& body) {
  const std::string summary =
      stderr_of([&] { on_three_ranks(body, {.settings = {{"summary", "on"}}}); });
  Traffic traffic;
  std::istringstream(summary.substr(summary.find(operation + ' ') + operation.size())) >>
      traffic.calls >> traffic.bytes;
  return traffic;
}

inline std::size_t bytes_sent(const std::string& operation, const std::function<void(int)>& body) {
  return traffic_of(operation, body).bytes;
}

inline bool all_equal(const Tensor& tensor, double value) {
  return tensor.defined() && (tensor.to_dense() - value).abs().max().item<double>() < 1e-12;
}

/// Each layer multiplies by weights of 1, so each use adds the input to the gradient.
struct Chain : torch::nn::Module {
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

inline void fails_as_planned(const Tensor& loss) {
  EXPECT_STREQ(error_of<std::runtime_error>([&] { loss.backward(); }).c_str(), planned_failure);
}

}  // namespace cohort::test
