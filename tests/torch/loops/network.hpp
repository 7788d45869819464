// The model of a generated program, and its loss on the rows of one rank or of several.
#pragma once

#include <torch/torch.h>

#include <map>
#include <memory>
#include <vector>

#include "cohort/torch/batch_norm.hpp"
#include "torch/checkpoint.hpp"
#include "torch/loops/program.hpp"

namespace cohort::test::loops {

using torch::Tensor;

inline constexpr std::int64_t rows_per_rank = 4;

/// Doubles between -1 and 1 that look random, and depend on `key` alone.
inline Tensor noise(at::IntArrayRef sizes, std::int64_t key) {
  std::mt19937_64 random(key);
  std::vector<double> values(c10::multiply_integers(sizes));
  for (double& value : values) value = (static_cast<double>(random() % 2'000'001) / 1e6) - 1;
  return torch::tensor(values, at::kDouble).view(sizes).clone();
}

struct Block : torch::nn::Module {
  Tensor weight;
  Tensor mean, variance;      // Of a `batch_norm`.
  Tensor phase, shift, mask;  // Of a `table`.
  torch::nn::AnyModule norm;  // Of a `sync_batch_norm`.
};

/// The model as one rank makes it. Every rank starts from other values.
struct Network : torch::nn::Module {
  Network(const Program& program, int rank, bool is_distributed) : sparse(is_distributed) {
    for (const Layer& layer : program.layers) {
      const auto key =
          static_cast<std::int64_t>((program.seed * 1000) + (blocks.size() * 10) + rank);
      const auto block =
          register_module("layer" + std::to_string(blocks.size()), std::make_shared<Block>());
      blocks.push_back(block);
      const auto set_weight = [&](const Tensor& values) {
        block->weight = block->register_parameter("weight", values, !layer.frozen);
      };
      switch (layer.kind) {
        case Layer::convolution:
          set_weight(noise({2, 2, 3, 3}, key)
                         .contiguous((program.seed + rank) % 2 == 0
                                         ? at::MemoryFormat::ChannelsLast
                                         : at::MemoryFormat::Contiguous));
          break;
        case Layer::complex_linear:
          set_weight(torch::view_as_complex(noise({width, width, 2}, key) / 2).clone());
          break;
        case Layer::float_linear:
          set_weight((noise({width, width}, key) / 2).to(at::kFloat));
          break;
        case Layer::table:
          block->phase = block->register_buffer(
              "phase", torch::view_as_complex(noise({width, 2}, key)).clone());
          block->shift = block->register_buffer("shift", noise({1}, key).expand({width}));
          block->mask = block->register_buffer("mask", noise({width}, key).relu().to_sparse());
          break;
        case Layer::batch_norm:
          block->mean = block->register_buffer("mean", noise({width}, key));
          block->variance = block->register_buffer("variance", torch::ones({width}, at::kDouble));
          break;
        case Layer::sync_batch_norm:
          block->norm = is_distributed ? torch::nn::AnyModule(SyncBatchNorm(width))
                                       : torch::nn::AnyModule(torch::nn::BatchNorm1d(width));
          block->register_module("norm", block->norm.ptr())->to(at::kDouble);
          break;
        default:
          set_weight(layer.tied_to ? blocks[*layer.tied_to]->weight
                                   : noise({width, width}, key) / 2);
      }
    }
  }

  std::vector<std::shared_ptr<Block>> blocks;
  bool sparse;  // Whether embeddings have sparse gradients.
};

/// One forward pass over the rows of some ranks. It must outlive its backward pass.
struct Forward {
  const Program& program;
  int step;
  int pass;
  Network& shared;                // It has the weights that all ranks have in common.
  std::map<int, Network*> ranks;  // These have each rank's buffers and experts.
  std::optional<int> failing_node;

  /// The sum of the ranks' losses.
  [[nodiscard]] Tensor loss() const {
    std::vector<Tensor> rows;
    rows.reserve(ranks.size());
    for (const auto& entry : ranks) rows.push_back(noise({rows_per_rank, width}, key(entry.first)));
    const Tensor x = torch::cat(rows).requires_grad_();
    const Tensor total = (run(program.nodes, x) - x.detach().cos()).square().sum() / 32;
    return failing_node == 0 ? fail_in_backward(total) : total;
  }

 private:
  [[nodiscard]] std::int64_t key(int rank) const {
    return -static_cast<std::int64_t>((program.seed * 1000) + (step * 100) + (pass * 10) + rank);
  }

  [[nodiscard]] Tensor run(const std::vector<Node>& nodes, Tensor h) const {
    for (const Node& node : nodes) {
      if (failing_node == node.id) h = fail_in_backward(h);
      if (!node.layer) {
        h = Checkpoint::apply(
            h, Segment([this, &node](const Tensor& x) { return run(node.segment, x); }));
      } else if (program.layers[*node.layer].kind == Layer::sync_batch_norm) {
        h = shared.blocks[*node.layer]->norm.forward(h);
      } else {
        std::vector<Tensor> parts = h.split(rows_per_rank);
        auto part = parts.begin();
        for (const auto& entry : ranks) {
          const int rank = entry.first;
          if (!program.skips(node, step, pass, rank)) *part = apply(*node.layer, rank, *part);
          ++part;
        }
        h = torch::cat(parts);
      }
    }
    return h;
  }

  [[nodiscard]] Tensor apply(int layer, int rank, const Tensor& h) const {
    const Tensor& weight = shared.blocks[layer]->weight;
    const Block& own = *ranks.at(rank)->blocks[layer];
    switch (program.layers[layer].kind) {
      case Layer::convolution:
        return torch::conv2d(h.reshape({-1, 2, 2, 2}), weight, {}, 1, 1).tanh().flatten(1);
      case Layer::complex_linear:
        return torch::imag(h.to(at::kComplexDouble).mm(weight.conj())).tanh();
      case Layer::float_linear:
        return h.to(at::kFloat).mm(weight).to(at::kDouble).tanh();
      case Layer::embedding: {
        const Tensor ids = ((noise({rows_per_rank}, key(rank)) + 1) * 3.9).to(at::kLong);
        return h + torch::embedding(weight, ids, -1, false, shared.sparse);
      }
      case Layer::expert:
        return h.mm(own.weight).tanh();
      case Layer::table:
        return torch::real(h * own.phase) + own.shift + own.mask.to_dense();
      case Layer::batch_norm:
        return torch::batch_norm(h, {}, {}, own.mean, own.variance, true, 0.1, 0.1, false);
      default:
        return h.mm(weight).tanh();
    }
  }
};

}  // namespace cohort::test::loops
