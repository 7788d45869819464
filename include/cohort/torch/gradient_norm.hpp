// Clips gradients by their norm when no rank holds all of them.
#pragma once

#include <torch/types.h>

#include <cmath>
#include <cstdint>
#include <unordered_set>
#include <utility>
#include <vector>

#include "cohort/torch/elements.hpp"
#include "cohort/torch/parameter_cut.hpp"

namespace cohort {
namespace detail {

// A float64 scalar. libtorch's own norm of a long float32 tensor loses several digits.
inline at::Tensor sum_of_squares(const at::Tensor& gradient) {
  constexpr std::int64_t run = 1024;
  const at::Tensor flat =
      (gradient.is_sparse() ? gradient.coalesce().values() : gradient).flatten();
  const std::int64_t runs = flat.numel() / run;
  const at::ScalarType type = at::promote_types(flat.scalar_type(), at::kFloat);
  const auto squares = [&](const at::Tensor& rows) {
    return at::linalg_vector_norm(rows, 2, 1, false, type).to(at::kDouble).square().sum();
  };
  const at::Tensor rest = squares(flat.slice(0, runs * run).unsqueeze(0));
  return runs == 0 ? rest : rest + squares(flat.slice(0, 0, runs * run).view({runs, run}));
}

// Each pair is a parameter and this rank's part of its gradient, which may be undefined. `sharers`
// is null, or the ranks that have the other parts.
inline double clip_gradient_parts(const std::vector<std::pair<at::Tensor, at::Tensor>>& parts,
                                  double max_norm, const Communicator* sharers,
                                  const CallOptions& options) {
  if (!(max_norm >= 0)) throw Error(c10::str("clip_grad_norm: ", max_norm, " cannot be a norm"));
  const at::NoGradGuard no_grad;
  CutGroups groups;
  for (const auto& part : parts) groups.add(part.first);
  at::Tensor own;
  for (const auto& [parameter, gradient] : parts) {
    if (!gradient.defined() || !groups.holds_first_copy(parameter)) continue;
    own = own.defined() ? own + sum_of_squares(gradient) : sum_of_squares(gradient);
  }
  double total = own.defined() ? own.item<double>() : 0;
  if (sharers != nullptr) total = sharers->all_reduce_value(total, Op::sum, options);
  for (const Communicator& group : groups.all())
    total = group.all_reduce_value(total, Op::sum, options);

  const double norm = std::sqrt(total);
  const double factor = max_norm / (norm + 1e-6);  // As in libtorch.
  if (factor >= 1) return norm;
  for (const auto& part : parts) {
    if (part.second.defined()) part.second.mul_(factor);
  }
  return norm;
}

}  // namespace detail

/// libtorch's `clip_grad_norm_` for a model with tensor-parallel layers, and collective on their
/// groups. Scales the gradients so that their 2-norm is at most `max_norm`, and returns what it
/// was. A tied weight counts once. With `shard_optim`, call the optimiser's method instead.
inline double clip_grad_norm(const std::vector<at::Tensor>& parameters, double max_norm,
                             const CallOptions& options = {}) {
  std::vector<std::pair<at::Tensor, at::Tensor>> parts;
  std::unordered_set<const void*> seen;
  for (const at::Tensor& parameter : parameters) {
    const at::Tensor& gradient = parameter.grad();
    if (gradient.defined() && !gradient.is_sparse() && detail::may_overlap(gradient))
      throw Error(
          "clip_grad_norm: a gradient is only a placeholder; with shard_optim, call the "
          "optimiser's clip_grad_norm");
    if (seen.insert(parameter.unsafeGetTensorImpl()).second)
      parts.emplace_back(parameter, parameter.grad());
  }
  return detail::clip_gradient_parts(parts, max_norm, nullptr, options);
}

}  // namespace cohort
