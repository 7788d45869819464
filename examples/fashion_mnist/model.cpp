#include "model.hpp"

#include <cblas.h>

#include <algorithm>
#include <cmath>
#include <random>

namespace fashion {
namespace {

constexpr std::size_t width = 256;
enum Tensor : std::size_t { hidden_weight, hidden_bias, output_weight, output_bias };

// out (rows x columns) = a (rows x inner) b (inner x columns), where a and b may be stored turned.
void multiply(const float* a, CBLAS_TRANSPOSE turn_a, const float* b, CBLAS_TRANSPOSE turn_b,
              float* out, int rows, int inner, int columns) {
  cblas_sgemm(CblasRowMajor, turn_a, turn_b, rows, columns, inner, 1, a,
              std::max(turn_a == CblasTrans ? rows : inner, 1), b,
              std::max(turn_b == CblasTrans ? inner : columns, 1), 0, out, columns);
}

void sum_rows(const std::vector<float>& matrix, std::span<float> sums) {
  std::ranges::fill(sums, 0);
  for (std::size_t row = 0; row < matrix.size(); row += sums.size()) {
    for (std::size_t i = 0; i < sums.size(); ++i) sums[i] += matrix[row + i];
  }
}

}  // namespace

void use_one_thread() { openblas_set_num_threads(1); }

std::vector<cohort::Parameter> Model::parameters() {
  return {{"hidden.weight", pixels * width},
          {"hidden.bias", width},
          {"output.weight", width * classes},
          {"output.bias", classes}};
}

Model::Model(std::uint64_t seed) {
  std::mt19937_64 random(seed);
  for (std::size_t i = 0; i < weights_.size(); ++i) {
    const double bound = 1 / std::sqrt(i < output_weight ? pixels : width);
    weights_[i].resize(parameters()[i].count);
    velocities_[i].resize(weights_[i].size());
    for (float& weight : weights_[i]) {
      weight = static_cast<float>(bound * ((static_cast<double>(random()) * 0x1p-63) - 1));
    }
  }
}

std::vector<cohort::Buffer> Model::weights() { return {weights_.begin(), weights_.end()}; }

std::vector<cohort::Buffer> Model::velocities() { return {velocities_.begin(), velocities_.end()}; }

Score Model::forward(const Dataset& data, std::span<const std::size_t> samples) {
  const std::size_t rows = samples.size();
  input_.resize(rows * pixels);
  hidden_.resize(rows * width);
  output_error_.resize(rows * classes);
  for (std::size_t row = 0; row < rows; ++row) data.copy_image(samples[row], &input_[row * pixels]);

  multiply(input_.data(), CblasNoTrans, weights_[hidden_weight].data(), CblasNoTrans,
           hidden_.data(), rows, pixels, width);
  for (std::size_t row = 0; row < rows; ++row) {
    float* const units = &hidden_[row * width];
    for (std::size_t i = 0; i < width; ++i) {
      units[i] = std::max(units[i] + weights_[hidden_bias][i], 0.0F);
    }
  }
  multiply(hidden_.data(), CblasNoTrans, weights_[output_weight].data(), CblasNoTrans,
           output_error_.data(), rows, width, classes);

  // Each row of logits turns into the loss's derivative: softmax minus the one-hot label.
  Score score;
  for (std::size_t row = 0; row < rows; ++row) {
    const std::span<float> logits(&output_error_[row * classes], classes);
    const int label = data.label(samples[row]);
    for (std::size_t i = 0; i < classes; ++i) logits[i] += weights_[output_bias][i];
    const auto best = std::ranges::max_element(logits);
    if (best - logits.begin() == label) ++score.correct;

    const float peak = *best;
    const float margin = peak - logits[label];
    float total = 0;
    for (float& logit : logits) total += logit = std::exp(logit - peak);
    for (float& logit : logits) logit /= total;
    logits[label] -= 1;
    score.loss += std::log(total) + margin;
  }
  return score;
}

void Model::backward(float scale, cohort::GradientSync& gradients) {
  const std::size_t rows = hidden_.size() / width;
  for (float& error : output_error_) error *= scale;
  sum_rows(output_error_, gradients.gradient(output_bias));
  gradients.ready(output_bias);
  multiply(hidden_.data(), CblasTrans, output_error_.data(), CblasNoTrans,
           gradients.gradient(output_weight).data(), width, rows, classes);
  gradients.ready(output_weight);

  hidden_error_.resize(hidden_.size());
  multiply(output_error_.data(), CblasNoTrans, weights_[output_weight].data(), CblasTrans,
           hidden_error_.data(), rows, classes, width);
  for (std::size_t i = 0; i < hidden_.size(); ++i) {
    const float error = hidden_error_[i];
    hidden_error_[i] = hidden_[i] > 0 ? error : 0;
  }
  sum_rows(hidden_error_, gradients.gradient(hidden_bias));
  gradients.ready(hidden_bias);
  multiply(input_.data(), CblasTrans, hidden_error_.data(), CblasNoTrans,
           gradients.gradient(hidden_weight).data(), pixels, rows, width);
  gradients.ready(hidden_weight);
}

void Model::update(const cohort::GradientSync& gradients, float rate, float momentum) {
  for (std::size_t tensor = 0; tensor < weights_.size(); ++tensor) {
    const std::span<const float> gradient = gradients.gradient(tensor);
    float* const weight = weights_[tensor].data();
    float* const velocity = velocities_[tensor].data();
    for (std::size_t i = 0; i < gradient.size(); ++i) {
      velocity[i] = (momentum * velocity[i]) + gradient[i];
      weight[i] -= rate * velocity[i];
    }
  }
}

}  // namespace fashion
