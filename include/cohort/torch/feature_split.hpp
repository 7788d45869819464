// How a tensor-parallel layer divides its features among the ranks, and the collectives around it.
// Not public.
//
// All ranks of the group compute the same loss, and it counts once. So the backward pass of a sum
// over the ranks is the identity, and that of a gather takes this rank's part, and vice versa. The
// collectives of autograd.hpp count each rank's loss instead.
#pragma once

#include <array>
#include <atomic>
#include <functional>
#include <memory>
#include <string>
#include <utility>

#include "cohort/torch/autograd.hpp"
#include "cohort/torch/parameter_cut.hpp"
#include "cohort/torch/random_state.hpp"

namespace cohort::detail {

class FeatureSplit {
 public:
  // Collective. `features` are `blocks` equal blocks, each of which is divided in whole `unit`s.
  // `details` is what else the ranks must agree on.
  FeatureSplit(std::string layer, std::int64_t features, std::int64_t blocks, std::int64_t unit,
               const std::string& details, Communicator comm)
      : layer_(std::move(layer)), comm_(std::move(comm)) {
    const std::string text =
        c10::str(features, " features in ", blocks, " blocks and units of ", unit);
    require_agreement(comm_, layer_, {text, details}, {});
    if (blocks < 1 || unit < 1 || features % blocks != 0 || features / blocks % unit != 0 ||
        features / blocks / unit < comm_.get_world_size()) {
      throw Error(c10::str(layer_, " cannot divide ", text, " among ", comm_.get_world_size(),
                           " ranks: each needs at least one whole unit of each block"));
    }
    lengths_ = even_rows(features / blocks / unit, comm_.get_world_size());
    for (std::int64_t& length : lengths_) length *= unit;
    const auto own = lengths_.begin() + comm_.get_rank();
    range_ = {blocks, features / blocks, std::reduce(lengths_.begin(), own), *own};
    warn_of_unlike_seeds();
  }

  [[nodiscard]] const Communicator& comm() const { return comm_; }
  [[nodiscard]] const CutRange& range() const { return range_; }
  [[nodiscard]] bool is_whole() const { return comm_.get_world_size() == 1; }

  // A copy of this rank's part of dimension `dim`, which is recorded as cut while this object
  // lives.
  at::Tensor cut_parameter(const at::Tensor& whole, std::int64_t dim) {
    if (is_whole()) return whole.detach().contiguous();
    at::Tensor piece = range_.stretches_of(whole.detach(), dim)
                           .flatten(dim, dim + 1)
                           .clone(at::MemoryFormat::Contiguous);
    cuts_.push_back(ParameterCut::record({piece, comm_, dim, range_}));
    return piece;
  }

  // Collective. Call it in each forward pass, with each argument that all ranks must have alike. It
  // compares them in the first passes only, and on a device in the very first, since it must wait.
  void check_first_passes(std::initializer_list<at::Tensor> arguments, const at::Tensor& weight) {
    if (is_whole() || checked_passes_ >= (weight.is_cpu() ? 4 : 1)) return;
    const at::NoGradGuard no_grad;
    if (checked_passes_++ == 0 && weight.numel() != 0) warn_of_equal_pieces(weight);
    for (const at::Tensor& argument : arguments) {
      const auto [spread, norm] = compare(argument);
      if (!(spread > norm / 1000)) continue;
      throw Error(c10::str("the ranks of a ", layer_, " got different inputs; give all ranks of a ",
                           "tensor-parallel group the same batch and the same seed"));
    }
  }

  // The following are collective, and autograd records them.

  // For a tensor that is the same on all ranks, and that each uses with its own weights.
  [[nodiscard]] at::Tensor share(const at::Tensor& x) const { return run("input", keep, add, x); }

  [[nodiscard]] at::Tensor sum(const at::Tensor& x) const { return run("output", add, keep, x); }

  // These two turn this rank's features, in the last dimension, into all of them, and back.
  [[nodiscard]] at::Tensor gather(const at::Tensor& x) const {
    return along_features("output", join(lengths_), take(lengths_), x);
  }
  [[nodiscard]] at::Tensor scatter(const at::Tensor& x) const {
    if (x.dim() == 0 || x.size(-1) != range_.whole_length()) {
      throw Error(c10::str(layer_, " takes ", range_.whole_length(),
                           " features, but got the shape ", x.sizes()));
    }
    return along_features("input", take(lengths_), join(lengths_), x);
  }

  // The ranks' tensors, along a new first dimension.
  [[nodiscard]] at::Tensor stack(const at::Tensor& x) const {
    const Rows ones(lengths_.size(), 1);
    return run("loss", join(ones), take(ones), x.unsqueeze(0));
  }

 private:
  using Map = LinearCollective::Map;

  static at::Tensor keep(const TensorCollectives& /*calls*/, const at::Tensor& contiguous) {
    return contiguous.detach();
  }

  static at::Tensor add(const TensorCollectives& calls, const at::Tensor& contiguous) {
    at::Tensor out = at::empty(contiguous.sizes(), contiguous.options());
    calls.all_reduce(contiguous, out, Op::sum);
    return out;
  }

  static Map join(const Rows& rows) {
    return [rows](const TensorCollectives& calls, const at::Tensor& contiguous) {
      return calls.all_gather(contiguous, rows);
    };
  }

  static Map take(const Rows& rows) {
    return [rows](const TensorCollectives& calls, const at::Tensor& contiguous) {
      const auto own = rows.begin() + calls.comm.get_rank();
      return contiguous.narrow(0, std::reduce(rows.begin(), own), *own).clone();
    };
  }

  [[nodiscard]] at::Tensor run(const char* what, Map forward, Map backward,
                               const at::Tensor& x) const {
    if (is_whole()) return x;
    return run_and_record({c10::str("the ", what, " of ", layer_),
                           std::move(forward),
                           std::move(backward),
                           comm_,
                           {}},
                          x);
  }

  [[nodiscard]] at::Tensor along_features(const char* what, Map forward, Map backward,
                                          const at::Tensor& x) const {
    if (is_whole()) return x;
    const at::Tensor rows =
        x.unflatten(-1, {range_.blocks, x.size(-1) / range_.blocks}).movedim(-1, 0);
    return run(what, std::move(forward), std::move(backward), rows)
        .movedim(0, -1)
        .contiguous()
        .flatten(-2);
  }

  // Collective. How far a random projection of the tensor differs between ranks, and its norm.
  [[nodiscard]] std::pair<double, double> compare(const at::Tensor& tensor) const {
    constexpr std::int64_t most = 1 << 16;
    const at::Tensor sample =
        tensor.flatten().slice(0, 0, tensor.numel(), 1 + (tensor.numel() / most));
    const at::Tensor values = at::real(sample.cpu()).to(at::kDouble);
    const auto projection =
        values.dot(at::arange(values.numel(), at::kDouble).square().cos()).item<double>();
    std::array bounds{projection, -projection, values.norm().item<double>()};
    comm_.all_reduce(bounds, Op::max);
    return {bounds[0] + bounds[1], bounds[2]};
  }

  void warn_of_equal_pieces(const at::Tensor& weight) const {
    static std::atomic<bool> has_warned = false;
    const auto [spread, norm] = compare(weight);
    if (spread != 0 || norm == 0 || has_warned.exchange(true)) return;
    warn_on_first_rank(
        "all ranks of a " + layer_ + " have the same piece of its weight, which " +
            "wastes all but one; to initialise it anew, use cohort::initialize_whole",
        comm_);
  }

  // Nothing keeps the group's other layers and its dropout equal but equal random numbers.
  void warn_of_unlike_seeds() const {
    static std::atomic<bool> has_warned = false;
    const auto hashes = comm_.all_gather_value(std::hash<std::string>()(get_random_state()));
    if (std::ranges::count(hashes, hashes[0]) == std::ssize(hashes) || has_warned.exchange(true))
      return;
    warn_on_first_rank(
        "the ranks of a " + layer_ +
            " draw different random numbers, so their other layers and their dropout differ; give "
            "torch::manual_seed the same seed on all ranks of a tensor-parallel group",
        comm_);
  }

  std::string layer_;
  Communicator comm_;
  Rows lengths_;  // Of each rank's stretch of a block.
  CutRange range_;
  int checked_passes_ = 0;
  std::vector<std::shared_ptr<const ParameterCut>> cuts_;
};

}  // namespace cohort::detail
