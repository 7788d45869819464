// Batch normalisation over the global batch.
#pragma once

#include <torch/nn/modules/batchnorm.h>

#include <optional>
#include <utility>
#include <vector>

#include "cohort/torch/tensors.hpp"

namespace cohort {

/// Takes the place of `BatchNorm1d`, `2d` or `3d`, with their options, parameters and buffers.
///
/// In training mode, `forward` and its backward pass are each one collective, and the ranks'
/// batches may differ in size or be empty. In evaluation mode nothing communicates. `forward`
/// throws `Error` for an input without the channels in dimension 1, or a global batch of one value
/// per channel.
class SyncBatchNormImpl : public torch::nn::BatchNormImplBase<0, SyncBatchNormImpl> {
 public:
  /// Without `comm`, each call uses the world of the scope that is open then.
  explicit SyncBatchNormImpl(const torch::nn::BatchNormOptions& norm_options,
                             std::optional<Communicator> comm = std::nullopt)
      : BatchNormImplBase(norm_options), comm_(std::move(comm)) {}

  /// Collective in training mode.
  at::Tensor forward(const at::Tensor& input) {
    if (!is_training()) return BatchNormImplBase::forward(input);
    _check_input_dim(input);
    const std::int64_t channels = input.size(1);
    std::vector<std::int64_t> others{0};
    std::vector<std::int64_t> per_channel(input.dim(), 1);
    for (std::int64_t dim = 2; dim < input.dim(); ++dim) others.push_back(dim);
    per_channel[1] = channels;

    // Moments are taken about the local mean and merged in double, so a large mean costs no digits.
    const at::Tensor x = input.to(at::promote_types(input.scalar_type(), at::kFloat));
    const std::int64_t values = input.numel() / channels;
    const auto n = static_cast<double>(values);
    const at::Tensor centre = x.sum(others) / std::max(n, 1.0);
    const at::Tensor spread = (x - centre.view(per_channel)).square().sum(others).to(at::kDouble);
    const at::Tensor wide = centre.to(at::kDouble);
    const at::Tensor sums =
        sum_over_ranks(at::stack({at::full_like(wide, n), wide * n, spread + wide.square() * n}));
    const at::Tensor count = sums[0].detach();
    // Reading the count would stall a GPU, so that is left to the rare case that needs it.
    if (values < 2 && count[0].item<double>() < 2) {
      throw Error("SyncBatchNorm needs more than one value per channel in the global batch");
    }
    const at::Tensor mean = sums[1] / count;
    const at::Tensor variance = (sums[2] / count - mean.square()).clamp_min(0);
    if (options.track_running_stats()) track(mean, variance * count / (count - 1));

    at::Tensor scale = (variance + options.eps()).rsqrt().to(x.scalar_type());
    if (options.affine()) scale = scale * weight;
    at::Tensor out = (x - mean.to(x.scalar_type()).view(per_channel)) * scale.view(per_channel);
    if (options.affine()) out = out + bias.view(per_channel);
    return out.to(input.scalar_type());
  }

  /// Names the module and its number of channels.
  void pretty_print(std::ostream& stream) const override {
    stream << "cohort::SyncBatchNorm(" << options.num_features() << ")";
  }

 private:
  void _check_input_dim(const at::Tensor& input) override {
    if (input.dim() < 2 || input.size(1) != options.num_features() || input.size(1) == 0) {
      throw Error(c10::str("SyncBatchNorm expects ", options.num_features(),
                           " channels in dimension 1, but the input is ", input.sizes()));
    }
  }

  // Every rank's loss depends on the sum, so its gradient is summed over the ranks as well.
  [[nodiscard]] at::Tensor sum_over_ranks(const at::Tensor& local) const {
    const auto summed = [comm = comm_ ? *comm_ : world()](const at::Tensor& part) {
      at::Tensor total = part.detach().clone();
      cohort::all_reduce(total, Op::sum, comm);
      return total;
    };
    at::Tensor total = summed(local) + (local - local.detach());
    if (total.requires_grad()) total.register_hook(summed);
    return total;
  }

  void track(const at::Tensor& mean, const at::Tensor& variance) {
    const at::NoGradGuard no_grad;
    num_batches_tracked += 1;
    const double share =
        options.momentum() ? *options.momentum() : 1 / num_batches_tracked.item<double>();
    running_mean.lerp_(mean.to(running_mean.scalar_type()), share);
    running_var.lerp_(variance.to(running_var.scalar_type()), share);
  }

  std::optional<Communicator> comm_;
};

/// The holder of a `SyncBatchNormImpl`.
TORCH_MODULE(SyncBatchNorm);

}  // namespace cohort
