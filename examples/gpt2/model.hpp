// GPT-2, with its layers divided among the ranks of a group, which may be one rank. The parameters
// have the names and the layout that the hub's files have.
#pragma once

#include <torch/nn/modules/container/modulelist.h>
#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/normalization.h>

#include <cmath>
#include <cohort/torch/tensor_parallel.hpp>
#include <numbers>

#include "config.hpp"

namespace gpt2 {

using cohort::ColumnParallelLinear;
using cohort::RowParallelLinear;
using torch::Tensor;

inline cohort::ParallelLinearOptions linear(std::int64_t in, std::int64_t out) {
  return cohort::ParallelLinearOptions(in, out).transposed(true);
}

inline torch::nn::LayerNorm layer_norm(const Config& config) {
  return torch::nn::LayerNorm(torch::nn::LayerNormOptions({config.width}).eps(config.epsilon));
}

/// The tanh approximation of GELU, step by step. libtorch's fused form rounds differently, which
/// moves logits of this size by nearly 1e-4 from those of `transformers`.
inline Tensor gelu(const Tensor& x) {
  const Tensor inner = (x + (x.pow(3) * 0.044715)) * std::sqrt(2 / std::numbers::pi);
  return (x * 0.5) * (inner.tanh() + 1);
}

/// Each rank computes some of the heads.
struct Attention : torch::nn::Module {
  Attention(const Config& config, const cohort::Communicator& group)
      : head_width(config.width / config.heads),
        project_in(linear(config.width, 3 * config.width).blocks(3).unit(head_width), group),
        project_out(linear(config.width, config.width).unit(head_width), group) {
    register_module("c_attn", project_in);
    register_module("c_proj", project_out);
  }

  Tensor forward(const Tensor& x) {
    // The query, the key and the value, each as [batch, head, position, feature].
    const std::vector<Tensor> parts =
        project_in(x).unflatten(-1, {3, -1, head_width}).permute({2, 0, 3, 1, 4}).unbind();
    const Tensor heads = torch::scaled_dot_product_attention(parts[0], parts[1], parts[2], {}, 0,
                                                             /*is_causal=*/true);
    return project_out(heads.transpose(1, 2).flatten(2));
  }

  std::int64_t head_width;
  ColumnParallelLinear project_in;
  RowParallelLinear project_out;
};

struct Mlp : torch::nn::Module {
  Mlp(const Config& config, const cohort::Communicator& group)
      : widen(linear(config.width, config.inner), group),
        narrow(linear(config.inner, config.width), group) {
    register_module("c_fc", widen);
    register_module("c_proj", narrow);
  }

  Tensor forward(const Tensor& x) { return narrow(gpt2::gelu(widen(x))); }

  ColumnParallelLinear widen;
  RowParallelLinear narrow;
};

struct Block : torch::nn::Module {
  Block(const Config& config, const cohort::Communicator& group)
      : first_norm(register_module("ln_1", layer_norm(config))),
        attention(register_module("attn", std::make_shared<Attention>(config, group))),
        second_norm(register_module("ln_2", layer_norm(config))),
        mlp(register_module("mlp", std::make_shared<Mlp>(config, group))) {}

  Tensor forward(Tensor x, double dropout) {
    x = x + torch::dropout(attention->forward(first_norm(x)), dropout, is_training());
    return x + torch::dropout(mlp->forward(second_norm(x)), dropout, is_training());
  }

  torch::nn::LayerNorm first_norm;
  std::shared_ptr<Attention> attention;
  torch::nn::LayerNorm second_norm;
  std::shared_ptr<Mlp> mlp;
};

struct Transformer : torch::nn::Module {
  Transformer(const Config& config, double dropout_rate, const cohort::Communicator& group)
      : dropout(dropout_rate),
        words(config.vocabulary, config.width, group),
        positions(config.positions, config.width),
        final_norm(layer_norm(config)) {
    for (int layer = 0; layer < config.layers; ++layer)
      blocks->push_back(std::make_shared<Block>(config, group));
    register_module("wte", words);
    register_module("wpe", positions);
    register_module("h", blocks);
    register_module("ln_f", final_norm);
  }

  /// A vector for each token, which `words` turns into logits or a loss.
  Tensor forward(const Tensor& tokens) {
    Tensor x = words(tokens) + positions(torch::arange(tokens.size(1), tokens.options()));
    x = torch::dropout(x, dropout, is_training());
    for (const auto& block : *blocks) x = block->as<Block>()->forward(x, dropout);
    return final_norm(x);
  }

  double dropout;
  cohort::VocabParallelEmbedding words;
  torch::nn::Embedding positions;
  torch::nn::ModuleList blocks;
  torch::nn::LayerNorm final_norm;
};

}  // namespace gpt2
