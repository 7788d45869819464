// Batch normalisation over the global batch.
#pragma once

#include <torch/nn/modules/batchnorm.h>

#include <algorithm>
#include <optional>
#include <utility>
#include <vector>

#include "cohort/torch/autograd.hpp"

namespace cohort {

/// Takes the place of `BatchNorm1d`, `2d` or `3d`, with their options, parameters and buffers.
///
/// In training mode, `forward` and its backward pass are each collective, and the ranks'
/// batches may differ in size or be empty. It can be differentiated any number of times. In
/// evaluation mode nothing communicates. `forward` throws `Error` for an input that is not real
/// floating-point with the channels in dimension 1, or a global batch of one value per channel.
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
    const Communicator comm = comm_ ? *comm_ : world();
    std::vector<std::int64_t> reduced_dims{0};
    std::vector<std::int64_t> per_channel(input.dim(), 1);
    for (std::int64_t dim = 2; dim < input.dim(); ++dim) reduced_dims.push_back(dim);
    per_channel[1] = input.size(1);

    // Each rank sums its values' distances from a pivot near their mean, so a large mean costs no
    // precision. The result does not depend on the pivots, so autograd treats them as constants.
    const at::Tensor x = input.to(at::promote_types(input.scalar_type(), at::kFloat));
    const std::int64_t values = input.numel() / input.size(1);
    const at::Tensor pivot = x.detach().sum(reduced_dims) / std::max<std::int64_t>(values, 1);
    const at::Tensor distance = x - pivot.view(per_channel);
    const Moments moments =
        merge(at::stack({pivot, distance.sum(reduced_dims), distance.square().sum(reduced_dims)}),
              values, comm);
    if (moments.count == 1) {
      throw Error("SyncBatchNorm needs more than one value per channel in the global batch");
    }
    if (moments.count != 0 && options.track_running_stats()) track(moments);

    at::Tensor scale = (moments.variance + (moments.count != 0 ? options.eps() : 1)).rsqrt();
    if (options.affine()) scale = scale * weight;
    at::Tensor shift = moments.pivot_above_mean * scale;
    if (options.affine()) shift = shift + bias;
    const auto broadcastable = [&](const at::Tensor& each) {
      return each.to(x.scalar_type()).view(per_channel);
    };
    return (distance * broadcastable(scale)).add_(broadcastable(shift)).to(input.scalar_type());
  }

  /// Names the module and its number of channels.
  void pretty_print(std::ostream& stream) const override {
    stream << "cohort::SyncBatchNorm(" << options.num_features() << ")";
  }

 private:
  // The statistics of the global batch, for each channel and in double precision.
  struct Moments {
    double count;
    at::Tensor mean;
    at::Tensor variance;
    // This rank's pivot minus the mean, free of the rounding error of a large `mean`.
    at::Tensor pivot_above_mean;
  };

  void _check_input_dim(const at::Tensor& input) override {
    if (input.dim() < 2 || input.size(1) != options.num_features() || input.size(1) == 0) {
      throw Error(c10::str("SyncBatchNorm expects ", options.num_features(),
                           " channels in dimension 1, but the input is ", input.sizes()));
    }
    if (!input.is_floating_point()) {
      throw Error(c10::str("SyncBatchNorm expects real floating-point numbers, but the input is ",
                           input.scalar_type()));
    }
  }

  // What the host must know of each rank: its `GradientVote`, and then its number of values.
  static constexpr std::int64_t head_size = detail::GradientVote::size + 1;

  // Collective. The three rows of `sums` are this rank's pivots, the sums of its values' distances
  // from them, and the sums of the squared distances. This does what `autograd::all_gather` does,
  // but on the CPU it sends the head in the same message to save a call. On a device the head has a
  // call on host memory, so that the host need not wait for the device.
  static Moments merge(const at::Tensor& sums, std::int64_t values, const Communicator& comm) {
    detail::GradientVote vote = detail::GradientVote::on(sums, comm);
    std::vector<double> head(vote.entries.begin(), vote.entries.end());
    head.push_back(static_cast<double>(values));
    const at::Tensor wide = sums.flatten().to(at::kDouble);
    // Either way, the number of values comes just before the sums.
    const at::Tensor front = sums.is_cpu() ? at::tensor(head, wide.options())
                                           : at::full({1}, head.back(), wide.options());
    const at::Tensor row = at::cat({front, wide}).unsqueeze(0);

    const int ranks = comm.get_world_size();
    const auto gather = detail::all_gather_map("SyncBatchNorm", detail::Rows(ranks, 1), comm, {});
    const at::Tensor rows = gather.run(row);
    const at::Tensor counts = rows.narrow(1, front.size(0) - 1, 1).clone();
    const at::Tensor heads =
        sums.is_cpu() ? rows : gather.run(at::tensor(head, at::kDouble).unsqueeze(0));
    const auto head_of = heads.accessor<double, 2>();
    double count = 0;
    for (int rank = 0; rank < ranks; ++rank) {
      count += head_of[rank][head_size - 1];
      for (std::int64_t i = 0; i < detail::GradientVote::size; ++i) {
        vote.entries[i] = std::max(vote.entries[i], static_cast<std::int64_t>(head_of[rank][i]));
      }
    }
    const at::Tensor recorded = detail::CollectiveNode::record(gather, vote, row, rows)[0];
    const std::vector<at::Tensor> all = recorded.slice(1, front.size(0)).chunk(3, 1);

    // The sums move from each rank's pivot to a common centre near the global mean.
    const double divisor = std::max(count, 1.0);
    const at::Tensor pivots = all[0].detach();
    const at::Tensor centre = (counts * pivots).sum(0) / divisor;
    const at::Tensor step = pivots - centre;
    const at::Tensor moved = all[1] + counts * step;
    const at::Tensor offset = moved.sum(0) / divisor;
    const at::Tensor squares = (all[2] + step * (all[1] + moved)).sum(0) / divisor;
    return {count, centre + offset.detach(), (squares - offset.square()).clamp_min(0),
            step[comm.get_rank()] - offset};
  }

  void track(const Moments& moments) {
    const at::NoGradGuard no_grad;
    num_batches_tracked += 1;
    const auto update = [&](at::Tensor& running, const at::Tensor& value) {
      if (options.momentum()) {
        running.lerp_(value.to(running.scalar_type()), *options.momentum());
      } else {
        // The count of batches stays a tensor, since reading it would wait for its device.
        running.add_((value - running) / num_batches_tracked);
      }
    };
    update(running_mean, moments.mean);
    update(running_var, moments.variance * (moments.count / (moments.count - 1)));
  }

  std::optional<Communicator> comm_;
};

/// The holder of a `SyncBatchNormImpl`.
TORCH_MODULE(SyncBatchNorm);

}  // namespace cohort
