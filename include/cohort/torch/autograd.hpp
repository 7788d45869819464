// Collectives that autograd records, for a loss that is the sum of the ranks' losses.
//
// Each returns a new tensor and can be differentiated any number of times. Its result needs a
// gradient on every rank if the input does on any. The backward pass is then collective as well: it
// must reach the result on every rank, or the job fails with an error that names the call. They
// throw as their counterparts in tensors.hpp do, and `Error` on every rank if a gradient is needed
// while some rank has grad mode off.
#pragma once

#include <torch/csrc/autograd/custom_function.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <functional>
#include <string>
#include <utility>

#include "cohort/torch/tensors.hpp"

namespace cohort {
namespace detail {

// What the ranks must know of each other to build the same graph. Their votes are merged by taking
// the maximum of each entry.
struct GradientVote {
  static constexpr std::int64_t size = 3;

  static GradientVote on(const at::Tensor& input, const Communicator& comm) {
    static std::atomic<std::int64_t> votes = 0;
    const bool records = at::GradMode::is_enabled();
    const int rank = comm.to_world_rank(comm.get_rank());
    return {{records && input.requires_grad() ? rank : -1, records ? -1 : rank, ++votes}};
  }

  // The world rank of a process whose input needs a gradient, and of one with grad mode off; or -1.
  [[nodiscard]] std::int64_t needing_rank() const { return entries[0]; }
  [[nodiscard]] std::int64_t rank_without_grad_mode() const { return entries[1]; }

  // In a merged vote, this number distinguishes the call from all others among the same ranks.
  [[nodiscard]] std::int64_t number() const { return entries[2]; }

  std::array<std::int64_t, size> entries;
};

// A collective as a linear map from all ranks' inputs to all ranks' results. Its backward pass is
// its adjoint, whose own backward pass is the map again.
struct LinearCollective : torch::CustomClassHolder {
  using Map =
      std::function<at::Tensor(const TensorCollectives& calls, const at::Tensor& contiguous)>;

  LinearCollective(std::string what, Map map, Map its_adjoint, Communicator among,
                   const CallOptions& call)
      : name(std::move(what)),
        apply(std::move(map)),
        adjoint(std::move(its_adjoint)),
        comm(std::move(among)),
        options(call) {}

  // Collective.
  [[nodiscard]] at::Tensor run(const at::Tensor& input) const {
    const StreamDetour detour = detour_for(input, options);
    return apply({comm, detour.options(), name}, contiguous_form(input));
  }

  // Collective.
  [[nodiscard]] GradientVote vote(const at::Tensor& input) const {
    GradientVote merged = GradientVote::on(input, comm);
    const std::string description = "on whether to record " + name;
    call_on_tensors({Operation::all_reduce, merged.entries, merged.entries, description, Op::max},
                    comm, options);
    return merged;
  }

  // The ranks compare it, so that backward passes of different calls never match.
  std::string name;
  Map apply;
  Map adjoint;
  Communicator comm;
  CallOptions options;
};

// The node in autograd's graph. Its `forward` is given a result that has been computed already.
//
// Whether a rank has this node, and whether a backward pass reaches it, must not depend on that
// rank's data. So the node has a second input and a second output, called anchors: empty tensors
// that exist only to add edges to the graph. The input anchor always needs a gradient, so every
// rank gets the node. The node that the backward pass records takes this one's output anchor as its
// input. So differentiating that node reaches this one too, even on a rank whose loss is linear in
// the result, and likewise for higher orders.
struct CollectiveNode : torch::autograd::Function<CollectiveNode> {
  using Tensors = torch::autograd::variable_list;

  struct Outcome {
    at::Tensor result;
    c10::intrusive_ptr<LinearCollective> backward;
  };

  static Tensors forward(torch::autograd::AutogradContext* context, const at::Tensor& /*input*/,
                         const at::Tensor& anchor, const Outcome& outcome) {
    const at::Tensor next_anchor = at::empty_like(anchor);
    context->saved_data["backward"] = c10::IValue::make_capsule(outcome.backward);
    context->saved_data["is_first_order"] = anchor.is_leaf();
    context->save_for_backward({next_anchor});
    return {outcome.result, next_anchor};
  }

  static Tensors backward(torch::autograd::AutogradContext* context, const Tensors& gradients) {
    const auto capsule = context->saved_data["backward"].toCapsule();
    const auto& collective = static_cast<const LinearCollective&>(*capsule);
    at::Tensor result = collective.run(gradients[0]);
    if (!at::GradMode::is_enabled()) return {result, {}, {}};
    const at::Tensor anchor = context->get_saved_variables()[0] + gradients[1];
    const Tensors recorded =
        record(collective, collective.vote(gradients[0]), gradients[0], result, anchor);
    // A first-order anchor is a leaf, which would keep a gradient, and so this graph, for ever.
    const bool is_first_order = context->saved_data["is_first_order"].toBool();
    return {recorded[0], is_first_order ? at::Tensor() : recorded[1], {}};
  }

  // If any rank needs a gradient, records in autograd's graph that `collective` has turned `input`
  // into `result`. Returns the result and its anchor.
  static Tensors record(const LinearCollective& collective, const GradientVote& merged,
                        const at::Tensor& input, at::Tensor result, at::Tensor anchor = {}) {
    if (merged.needing_rank() < 0) return {result, {}};
    if (const std::int64_t rank = merged.rank_without_grad_mode(); rank >= 0) {
      throw Error(c10::str(collective.name, ": rank ", merged.needing_rank(),
                           " needs a gradient, but rank ", rank,
                           " has grad mode off, and so would not take part in the backward pass"),
                  static_cast<int>(rank));
    }
    if (!collective.adjoint) {
      throw Error(collective.name + " can be differentiated only for Op::sum and Op::avg");
    }
    // Autograd chooses the stream of the backward pass.
    CallOptions options = collective.options;
    options.stream = nullptr;
    auto backward = c10::make_intrusive<LinearCollective>(
        c10::str("the backward pass of ", collective.name, " (node ", merged.number(), ")"),
        collective.adjoint, collective.apply, collective.comm, options);
    if (!anchor.defined()) anchor = at::empty({0}, result.options()).requires_grad_();
    const Outcome outcome{std::move(result), std::move(backward)};
    return apply(input, anchor, outcome);
  }
};

// Collective. The vote is on host memory, so it waits for the other ranks but not for a device.
inline at::Tensor run_and_record(const LinearCollective& collective, const at::Tensor& input) {
  const GradientVote merged = collective.vote(input);
  return CollectiveNode::record(collective, merged, input, collective.run(input))[0];
}

inline bool is_linear(Reduction reduction) {
  return reduction.op == Op::sum || reduction.op == Op::avg;
}

// The tensor itself, or a scalar as one row. Unlike `contiguous_rows`, it stays in autograd's
// graph.
inline at::Tensor as_rows(const at::Tensor& tensor) {
  require_dense(tensor);
  return tensor.dim() == 0 ? tensor.unsqueeze(0) : tensor;
}

// An all_gather as a `LinearCollective`. `rows` is the number of rows of each rank.
inline LinearCollective all_gather_map(std::string name, const Rows& rows, const Communicator& comm,
                                       const CallOptions& options) {
  return {std::move(name),
          [rows](const TensorCollectives& calls, const at::Tensor& contiguous) {
            return calls.all_gather(contiguous, rows);
          },
          [rows](const TensorCollectives& calls, const at::Tensor& contiguous) {
            return calls.reduce_scatter(contiguous, rows, Op::sum);
          },
          comm, options};
}

}  // namespace detail

namespace autograd {

/// Collective. The reduction over all ranks. Its backward pass is the same reduction. If a gradient
/// is needed, every rank throws `Error` for operators other than `Op::sum` and `Op::avg`, which may
/// be scaled.
[[nodiscard]] inline at::Tensor all_reduce(const at::Tensor& tensor, Reduction op = Op::sum,
                                           const Communicator& comm = world(),
                                           const CallOptions& options = {}) {
  detail::require_dense(tensor);
  const detail::LinearCollective::Map reduce = [op](const detail::TensorCollectives& calls,
                                                    const at::Tensor& contiguous) {
    at::Tensor out = at::empty(contiguous.sizes(), contiguous.options());
    calls.all_reduce(contiguous, out, op);
    return out;
  };
  return detail::run_and_record(
      {"autograd::all_reduce", reduce, detail::is_linear(op) ? reduce : nullptr, comm, options},
      tensor);
}

/// Collective. A copy of the root's tensor; other ranks' tensors give only the shape and type, and
/// their gradient is zero. The root's gradient is the sum over all ranks.
[[nodiscard]] inline at::Tensor broadcast(const at::Tensor& tensor, int root = 0,
                                          const Communicator& comm = world(),
                                          const CallOptions& options = {}) {
  detail::require_dense(tensor);
  const auto copy = [root](const detail::TensorCollectives& calls, const at::Tensor& contiguous) {
    at::Tensor out = at::empty(contiguous.sizes(), contiguous.options());
    calls.broadcast(contiguous, out, root);
    return out;
  };
  const auto sum = [root](const detail::TensorCollectives& calls, const at::Tensor& contiguous) {
    at::Tensor out = at::zeros(contiguous.sizes(), contiguous.options());
    calls.reduce(contiguous, out, root);
    return out;
  };
  return detail::run_and_record({"autograd::broadcast", copy, sum, comm, options}, tensor);
}

/// Collective. The ranks' tensors joined along the first dimension, whose length may differ; a
/// scalar counts as one row. Its backward pass is a summing `reduce_scatter`.
[[nodiscard]] inline at::Tensor all_gather(const at::Tensor& tensor,
                                           const Communicator& comm = world(),
                                           const CallOptions& options = {}) {
  const at::Tensor input = detail::as_rows(tensor);
  const char* name = "autograd::all_gather";
  const detail::Rows rows = detail::TensorCollectives{comm, options}.rows_of_ranks(input, name);
  return detail::run_and_record(detail::all_gather_map(name, rows, comm, options), input);
}

/// Collective. This rank's rows of the reduction; the first ranks get the remainder. Its backward
/// pass is an `all_gather`. Operators are limited as for `all_reduce`.
[[nodiscard]] inline at::Tensor reduce_scatter(const at::Tensor& tensor, Reduction op = Op::sum,
                                               const Communicator& comm = world(),
                                               const CallOptions& options = {}) {
  const at::Tensor input = detail::as_rows(tensor);
  const detail::Rows rows = detail::even_rows(input.size(0), comm.get_world_size());
  const auto scatter = [rows, op](const detail::TensorCollectives& calls,
                                  const at::Tensor& contiguous) {
    return calls.reduce_scatter(contiguous, rows, op);
  };
  const double scale = op.prescale * op.postscale / (op.op == Op::avg ? comm.get_world_size() : 1);
  const detail::LinearCollective::Map gather = [rows, scale](const detail::TensorCollectives& calls,
                                                             const at::Tensor& contiguous) {
    return calls.all_gather(scale == 1 ? contiguous : contiguous * scale, rows);
  };
  return detail::run_and_record({"autograd::reduce_scatter", scatter,
                                 detail::is_linear(op) ? gather : nullptr, comm, options},
                                input);
}

/// Collective. Sends the next `rows[r]` rows to rank r, and returns the rows received, in rank
/// order. Its backward pass sends each row's gradient back to where the row came from.
[[nodiscard]] inline at::Tensor all_to_all(const at::Tensor& tensor, at::IntArrayRef rows,
                                           const Communicator& comm = world(),
                                           const CallOptions& options = {}) {
  const at::Tensor input = detail::as_rows(tensor);
  const auto exchange = [](const detail::Rows& from, const detail::Rows& to) {
    return [from, to](const detail::TensorCollectives& calls, const at::Tensor& contiguous) {
      return calls.all_to_all(contiguous, from, to);
    };
  };
  const detail::Rows sent = rows.vec();
  const detail::Rows received =
      detail::TensorCollectives{comm, options}.rows_to_receive(input, sent);
  return detail::run_and_record(
      {"autograd::all_to_all", exchange(sent, received), exchange(received, sent), comm, options},
      input);
}

/// Collective. The same with blocks that are as even as possible; the first ranks get the
/// remainder. The ranks' first dimensions may differ.
[[nodiscard]] inline at::Tensor all_to_all(const at::Tensor& tensor,
                                           const Communicator& comm = world(),
                                           const CallOptions& options = {}) {
  const at::Tensor input = detail::as_rows(tensor);
  return autograd::all_to_all(input, detail::even_rows(input.size(0), comm.get_world_size()), comm,
                              options);
}

}  // namespace autograd
}  // namespace cohort
