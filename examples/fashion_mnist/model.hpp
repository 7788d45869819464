// A 784-256-10 network with ReLU and softmax, trained by SGD with momentum.
#pragma once

#include <array>
#include <cohort/cohort.hpp>
#include <vector>

#include "dataset.hpp"

namespace fashion {

/// The ranks are the parallelism. Called before the spawn, it keeps them from starting a thread
/// pool.
void use_one_thread();

/// Sums over the samples of one forward pass.
struct Score {
  double loss = 0;
  std::size_t correct = 0;
};

class Model {
 public:
  explicit Model(std::uint64_t seed);

  /// The tensors, in the order that `weights` and the gradients have.
  static std::vector<cohort::Parameter> parameters();
  std::vector<cohort::Buffer> weights();
  /// The optimiser's state.
  std::vector<cohort::Buffer> velocities();

  Score forward(const Dataset& data, std::span<const std::size_t> samples);

  /// Writes the gradient of `scale` times the last forward pass's loss, last layer first.
  void backward(float scale, cohort::GradientSync& gradients);

  void update(const cohort::GradientSync& gradients, float rate, float momentum);

 private:
  std::array<std::vector<float>, 4> weights_;
  std::array<std::vector<float>, 4> velocities_;

  // One row per sample of the last forward pass.
  std::vector<float> input_;
  std::vector<float> hidden_;
  std::vector<float> hidden_error_;
  std::vector<float> output_error_;
};

}  // namespace fashion
