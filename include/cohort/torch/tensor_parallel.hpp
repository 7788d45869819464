// Layers whose weights are divided among the ranks of a group, in the manner of Megatron-LM.
// docs/sharding.md is their manual.
//
// All ranks of the group pass the same batch, and compute the same loss. Making a layer is
// collective, and so are its forward and backward passes. The first forward passes throw `Error` if
// the ranks' inputs differ. With one seed, the pieces are those of the libtorch layer that one
// process would make.
#pragma once

#include <torch/arg.h>
#include <torch/nn/module.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/pimpl.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <utility>
#include <vector>

#include "cohort/torch/feature_split.hpp"

namespace cohort {

/// The options of both linear layers. The numbers of features are those of the whole layer.
struct ParallelLinearOptions {
  ParallelLinearOptions(std::int64_t in_features, std::int64_t out_features)
      : in_features_(in_features), out_features_(out_features) {}

  TORCH_ARG(std::int64_t, in_features);
  TORCH_ARG(std::int64_t, out_features);
  TORCH_ARG(bool, bias) = true;
  /// Whether a column layer gathers its output, or a row layer takes all input features.
  TORCH_ARG(bool, whole_features) = false;
  /// The divided features are so many equal blocks, such as 3 for a query, a key and a value. Each
  /// rank gets a part of each.
  TORCH_ARG(std::int64_t, blocks) = 1;
  /// They are divided in multiples of this, such as a head's width. The first ranks get the
  /// remainder.
  TORCH_ARG(std::int64_t, unit) = 1;
  /// Whether the weight is [in, out], as in GPT-2's checkpoints, rather than [out, in].
  TORCH_ARG(bool, transposed) = false;
};

namespace detail {

// What all the layers have in common.
class ParallelLayer : public torch::nn::Module {
 public:
  /// On several ranks these throw `Error`, since an archive would hold one piece. Use a
  /// `StateDict`.
  void save(torch::serialize::OutputArchive& archive) const override {
    require_whole();
    Module::save(archive);
  }
  void load(torch::serialize::InputArchive& archive) override {
    require_whole();
    Module::load(archive);
  }

 protected:
  // The arguments are those of `FeatureSplit`.
  explicit ParallelLayer(const char* layer, const auto&... arguments)
      : Module(layer), split_(layer, arguments...) {}

  FeatureSplit split_;

 private:
  void require_whole() const {
    if (split_.is_whole()) return;
    throw Error("no rank holds all of a " + name() +
                "; add the module to a StateDict, and use save_sharded and load_sharded");
  }
};

// What the two linear layers have in common.
class ParallelLinear : public ParallelLayer {
 public:
  ParallelLinearOptions options;
  at::Tensor weight;  ///< This rank's piece.
  at::Tensor bias;    ///< A piece in a column layer, and whole in a row layer. It may be undefined.

 protected:
  ParallelLinear(const char* layer, bool cuts_output, const ParallelLinearOptions& given,
                 const Communicator& comm)
      : ParallelLayer(layer, cuts_output ? given.out_features() : given.in_features(),
                      given.blocks(), given.unit(),
                      c10::str(given.in_features(), " by ", given.out_features(),
                               given.bias() ? " with" : " without", " a bias",
                               given.whole_features() ? ", whole_features" : "",
                               given.transposed() ? ", transposed" : ""),
                      comm),
        options(given) {
    const torch::nn::Linear whole(
        torch::nn::LinearOptions(given.in_features(), given.out_features()).bias(given.bias()));
    weight = register_parameter(
        "weight", split_.cut_parameter(given.transposed() ? whole->weight.t() : whole->weight,
                                       cuts_output == given.transposed() ? 1 : 0));
    if (!given.bias()) return;
    bias = register_parameter("bias",
                              cuts_output ? split_.cut_parameter(whole->bias, 0) : whole->bias);
    if (!cuts_output) broadcast(bias, 0, comm);
  }

  [[nodiscard]] at::Tensor multiply(const at::Tensor& x, const at::Tensor& addend) const {
    return at::linear(x, options.transposed() ? weight.t() : weight, addend);
  }
};

}  // namespace detail

/// A linear layer of which each rank computes some output features. Its constructor throws `Error`
/// if they cannot be divided as the options say, and `MismatchError` if the ranks' options differ.
class ColumnParallelLinearImpl : public detail::ParallelLinear {
 public:
  explicit ColumnParallelLinearImpl(const ParallelLinearOptions& given,
                                    const Communicator& comm = world())
      : ParallelLinear("ColumnParallelLinear", true, given, comm) {}
  ColumnParallelLinearImpl(std::int64_t in_features, std::int64_t out_features,
                           const Communicator& comm = world())
      : ColumnParallelLinearImpl({in_features, out_features}, comm) {}

  /// Takes all input features, and returns this rank's output features.
  at::Tensor forward(const at::Tensor& input) {
    split_.check_first_passes({input}, weight);
    at::Tensor output = multiply(split_.share(input), bias);
    return options.whole_features() ? split_.gather(output) : output;
  }
};
TORCH_MODULE(ColumnParallelLinear);

/// A linear layer of which each rank takes some input features, such as the output of a
/// `ColumnParallelLinear`. Its constructor throws as that one's does.
class RowParallelLinearImpl : public detail::ParallelLinear {
 public:
  explicit RowParallelLinearImpl(const ParallelLinearOptions& given,
                                 const Communicator& comm = world())
      : ParallelLinear("RowParallelLinear", false, given, comm) {}
  RowParallelLinearImpl(std::int64_t in_features, std::int64_t out_features,
                        const Communicator& comm = world())
      : RowParallelLinearImpl({in_features, out_features}, comm) {}

  /// Takes this rank's input features, and returns all output features.
  at::Tensor forward(const at::Tensor& input) {
    if (split_.is_whole()) return multiply(input, bias);
    if (options.whole_features()) split_.check_first_passes({input}, weight);
    at::Tensor total =
        split_.sum(multiply(options.whole_features() ? split_.scatter(input) : input, {}));
    return bias.defined() ? total + bias : total;
  }
};
TORCH_MODULE(RowParallelLinear);

/// An embedding of which each rank holds some rows, and the output layer that is tied to it. The
/// methods throw `Error` for a token outside the vocabulary; on a device, an assertion fails there.
class VocabParallelEmbeddingImpl : public detail::ParallelLayer {
 public:
  VocabParallelEmbeddingImpl(std::int64_t vocabulary, std::int64_t width,
                             const Communicator& comm = world())
      : ParallelLayer("VocabParallelEmbedding", vocabulary, 1, 1, c10::str("a width of ", width),
                      comm) {
    weight =
        register_parameter("weight", split_.cut_parameter(torch::randn({vocabulary, width}), 0));
  }

  /// The tokens' whole vectors.
  at::Tensor forward(const at::Tensor& tokens) {
    split_.check_first_passes({tokens}, weight);
    const auto [rows, is_foreign] = find_rows(tokens);
    if (split_.is_whole()) return at::embedding(weight, tokens);
    return split_.sum(at::embedding(weight, rows).masked_fill(is_foreign.unsqueeze(-1), 0));
  }

  /// The score of every token of the vocabulary for each vector.
  at::Tensor logits(const at::Tensor& vectors) { return split_.gather(own_logits(vectors)); }

  /// The mean cross-entropy of `logits(vectors)` over the targets other than `ignore_index`, in
  /// float32 at least. It sends two numbers for each target instead of gathering the logits.
  at::Tensor cross_entropy(const at::Tensor& vectors, const at::Tensor& targets,
                           std::int64_t ignore_index = -100) {
    if (vectors.dim() == 0 || vectors.sizes().slice(0, vectors.dim() - 1) != targets.sizes()) {
      throw Error(c10::str("cross_entropy: vectors of shape ", vectors.sizes(),
                           " do not fit targets of shape ", targets.sizes()));
    }
    split_.check_first_passes({vectors, targets}, weight);
    const at::Tensor wanted = targets.flatten().to(at::kLong);
    const at::Tensor is_ignored = wanted == ignore_index;
    const auto [rows, is_foreign] = find_rows(wanted.masked_fill(is_ignored, 0));
    const at::Tensor scores = own_logits(vectors.reshape({wanted.numel(), vectors.size(-1)}))
                                  .to(at::promote_types(weight.scalar_type(), at::kFloat));
    if (split_.is_whole())
      return at::cross_entropy_loss(scores, wanted, {}, at::Reduction::Mean, ignore_index);
    const at::Tensor chosen = scores.gather(1, rows.unsqueeze(1)).squeeze(1);
    const at::Tensor all =
        split_.stack(at::stack({scores.logsumexp(1), chosen.masked_fill(is_foreign, 0)}));
    const at::Tensor losses = all.select(1, 0).logsumexp(0) - all.select(1, 1).sum(0);
    return losses.masked_fill(is_ignored, 0).sum() / is_ignored.logical_not().sum();
  }

  at::Tensor weight;  ///< This rank's rows. The first ranks get the remainder.

 private:
  at::Tensor own_logits(const at::Tensor& vectors) {
    return at::linear(split_.share(vectors), weight);
  }

  // Each token's row of `weight`, which is any row where the second result says that another rank
  // has the token.
  [[nodiscard]] std::pair<at::Tensor, at::Tensor> find_rows(const at::Tensor& tokens) const {
    const detail::CutRange& range = split_.range();
    const at::Tensor is_unknown = (tokens < 0) | (tokens >= range.whole_length());
    if (!tokens.is_cpu()) {
      at::_assert_async(is_unknown.any().logical_not());
    } else if (is_unknown.any().item<bool>()) {
      throw Error(c10::str("the token ", tokens.masked_select(is_unknown)[0].item<std::int64_t>(),
                           " is outside the vocabulary of ", range.whole_length()));
    }
    const at::Tensor shifted = tokens - range.first;
    at::Tensor rows = shifted.clamp(0, range.length - 1);
    return {rows, rows != shifted};
  }
};
TORCH_MODULE(VocabParallelEmbedding);

/// Not collective. Lets `fill` initialise a parameter as in one process. For a piece of one of
/// these layers, it gets the whole tensor, and the piece is copied from that. With the group's
/// common seed, filling the pieces themselves would make them all equal.
inline void initialize_whole(const at::Tensor& parameter,
                             const std::function<void(at::Tensor whole)>& fill) {
  const at::NoGradGuard no_grad;
  const std::shared_ptr<const detail::ParameterCut> cut = detail::ParameterCut::of(parameter);
  if (cut == nullptr) return fill(parameter);
  std::vector<std::int64_t> shape = parameter.sizes().vec();
  shape[cut->dim] = cut->range.whole_length();
  const at::Tensor whole = at::zeros(shape, parameter.options());
  fill(whole);
  parameter.copy_(cut->range.stretches_of(whole, cut->dim).flatten(cut->dim, cut->dim + 1));
}

/// Call it once for a whole parameter that is applied to each rank's own features, between a column
/// and a row layer, such as that of a norm which all heads share. Each rank has only a part of its
/// gradient. From now on, `backward()` sums those parts over the group, collectively.
inline void sum_gradient_over(const at::Tensor& parameter, const Communicator& group) {
  parameter.register_hook([group](const at::Tensor& part) {
    at::Tensor total = part.detach().clone();
    all_reduce(total, Op::sum, group);
    return total;
  });
}

}  // namespace cohort
