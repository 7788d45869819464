// Collectives on dense tensors of any type and memory layout. Autograd does not record them; inside
// a loss, use those of autograd.hpp. On a device, a call is ordered on the current stream unless
// `options.stream` names another. If it must copy or allocate tensors, it is ordered on both.
//
// They throw as `Communicator`'s methods do, and also `MismatchError` if one rank's tensor is
// complex and another's is real. The first call that gets a tensor that needs a gradient, with grad
// mode on, prints a warning.
#pragma once

#include <torch/types.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "cohort/detail/tensor_calls.hpp"
#include "cohort/helpers.hpp"
#include "cohort/torch/elements.hpp"
#include "cohort/torch/list_broadcast.hpp"

namespace cohort {
namespace detail {

// A number of rows for each rank.
using Rows = std::vector<std::int64_t>;

// Divides rows among the ranks as evenly as possible. The first ranks get the remainder.
inline Rows even_rows(std::int64_t total, int ranks) {
  Rows rows(ranks, total / ranks);
  for (std::int64_t rank = 0; rank < total % ranks; ++rank) ++rows[rank];
  return rows;
}

// A backend may need one call for each rank to run an uneven operation.
inline bool are_even(const std::vector<std::size_t>& counts) {
  return std::ranges::count(counts, counts.front()) == std::ssize(counts);
}

// The contiguous form (see elements.hpp), with a scalar as one row.
inline at::Tensor contiguous_rows(const at::Tensor& tensor) {
  const at::Tensor contiguous = contiguous_form(tensor);
  return contiguous.dim() == 0 ? contiguous.view({1}) : contiguous;
}

inline void require_reducible(const at::Tensor& tensor, Reduction reduction) {
  if (tensor.is_complex() && reduction.op != Op::sum && reduction.op != Op::avg) {
    throw Error(c10::str("cannot take the ", name_of(reduction.op), " of ", tensor.scalar_type(),
                         ": complex tensors are reduced only by sum and avg"));
  }
}

// The collectives on contiguous forms, which this file and autograd.hpp both build on.
struct TensorCollectives {
  const Communicator& comm;
  const CallOptions& options;
  std::string_view purpose{};  // The ranks compare this name, and a mismatch shows it.

  void all_reduce(const at::Tensor& in, const at::Tensor& out, Reduction op) const {
    require_reducible(in, op);
    call({Operation::all_reduce, memory_of(in), memory_of(out), {}, op}, in, in.sizes());
  }

  // Only the root's `out` is written.
  void reduce(const at::Tensor& in, const at::Tensor& out, int root) const {
    call({Operation::reduce, memory_of(in), memory_of(out), {}, Op::sum, root}, in, in.sizes());
  }

  void broadcast(const at::Tensor& in, const at::Tensor& out, int root) const {
    call({Operation::broadcast, memory_of(in), memory_of(out), {}, {}, root}, in, in.sizes());
  }

  // How many rows each rank has. Throws on every rank if another dimension differs. It is one call
  // on host memory, which does not wait for a device.
  [[nodiscard]] Rows rows_of_ranks(const at::Tensor& contiguous, std::string_view caller) const {
    std::uint64_t row_hash = 0;
    for (const std::int64_t length : contiguous.sizes().slice(1)) {
      row_hash = (row_hash ^ (row_hash >> 32U) ^ (length + 1)) * 0x9E3779B97F4A7C15U;
    }
    const std::array own{contiguous.size(0), static_cast<std::int64_t>(row_hash)};
    std::vector<std::int64_t> all(own.size() * comm.get_world_size());
    call_on_tensors({Operation::all_gather, own, all, "the shape of a tensor"}, comm, options);
    Rows rows;
    for (std::size_t at = 0; at < all.size(); at += own.size()) {
      if (all[at + 1] != all[1]) refuse_shape(contiguous, caller, static_cast<int>(rows.size()));
      rows.push_back(all[at]);
    }
    return rows;
  }

  [[nodiscard]] at::Tensor all_gather(const at::Tensor& contiguous, const Rows& rows) const {
    at::Tensor out = new_rows(contiguous, c10::sum_integers(rows));
    const std::vector<std::size_t> counts = counts_of(out, rows);
    TensorCall request{Operation::all_gather, memory_of(contiguous), memory_of(out), {}};
    if (!are_even(counts)) {
      request.operation = Operation::all_gather_v;
      request.out_counts = counts;
    }
    call(request, contiguous, out.sizes());
    return out;
  }

  [[nodiscard]] at::Tensor reduce_scatter(const at::Tensor& contiguous, const Rows& rows,
                                          Reduction op) const {
    require_reducible(contiguous, op);
    at::Tensor out = new_rows(contiguous, rows[comm.get_rank()]);
    const std::vector<std::size_t> counts = counts_of(contiguous, rows);
    TensorCall request{Operation::reduce_scatter, memory_of(contiguous), memory_of(out), {}, op};
    if (!are_even(counts)) {
      request.operation = Operation::reduce_scatter_v;
      request.in_counts = counts;
    }
    call(request, contiguous, contiguous.sizes());
    return out;
  }

  [[nodiscard]] at::Tensor all_to_all(const at::Tensor& contiguous) const {
    at::Tensor out = new_rows(contiguous, contiguous.size(0));
    call({Operation::all_to_all, memory_of(contiguous), memory_of(out), {}}, contiguous,
         contiguous.sizes());
    return out;
  }

  // How many rows each rank sends to this one, given how many this one sends to each.
  [[nodiscard]] Rows rows_to_receive(const at::Tensor& contiguous, const Rows& sent) const {
    const auto fits = [&](std::int64_t rows) { return rows >= 0 && rows <= contiguous.size(0); };
    if (std::ssize(sent) != comm.get_world_size() || !std::ranges::all_of(sent, fits) ||
        c10::sum_integers(sent) != contiguous.size(0)) {
      throw Error(c10::str("all_to_all: ", at::IntArrayRef(sent), " is no way to split ",
                           contiguous.size(0), " rows among ", comm.get_world_size(), " ranks"));
    }
    Rows received(sent.size());
    const std::string row = c10::str("the number of rows of shape ", contiguous.sizes().slice(1));
    call_on_tensors({Operation::all_to_all, sent, received, row}, comm, options);
    return received;
  }

  [[nodiscard]] at::Tensor all_to_all(const at::Tensor& contiguous, const Rows& sent,
                                      const Rows& received) const {
    at::Tensor out = new_rows(contiguous, c10::sum_integers(received));
    const std::vector<std::size_t> in_counts = counts_of(contiguous, sent);
    const std::vector<std::size_t> out_counts = counts_of(out, received);
    call({Operation::all_to_all_v,
          memory_of(contiguous),
          memory_of(out),
          {},
          {},
          -1,
          in_counts,
          out_counts},
         contiguous, contiguous.sizes().slice(1));
    return out;
  }

 private:
  // Collective. Throws an `Error` that shows the shapes of rank 0 and of the rank that differs.
  [[noreturn]] void refuse_shape(const at::Tensor& contiguous, std::string_view caller,
                                 int differing) const {
    const auto shapes = comm.all_gather_value(contiguous.sizes().vec(), options);
    const int rank = comm.to_world_rank(differing);
    throw Error(c10::str(caller, ": only the first dimension may differ, but rank ",
                         comm.to_world_rank(0), " passed ", at::IntArrayRef(shapes.front()),
                         " and rank ", rank, " passed ", at::IntArrayRef(shapes[differing])),
                rank);
  }

  static at::Tensor new_rows(const at::Tensor& like, std::int64_t rows) {
    at::DimVector shape(like.sizes());
    shape.front() = rows;
    return at::empty(shape, like.options());
  }

  // The number of elements of `memory_of(contiguous)` in each rank's block of rows.
  static std::vector<std::size_t> counts_of(const at::Tensor& contiguous, const Rows& rows) {
    const std::size_t per_row =
        contiguous.size(0) == 0 ? 0 : memory_of(contiguous).count() / contiguous.size(0);
    std::vector<std::size_t> counts(rows.begin(), rows.end());
    for (std::size_t& count : counts) count *= per_row;
    return counts;
  }

  // `shape` must be the same on all ranks. It is compared only if `purpose` is set, so that a call
  // without one also matches a flattened tensor or a buffer on another rank.
  void call(TensorCall request, const at::Tensor& contiguous, at::IntArrayRef shape) const {
    std::string description =
        describe_elements(contiguous, purpose.empty() ? at::IntArrayRef() : shape);
    if (!purpose.empty()) description.append(description.empty() ? "" : ", ").append(purpose);
    request.description = description;
    call_on_tensors(request, comm, on_stream_of(contiguous, options));
  }
};

inline void warn_if_recording(const at::Tensor& tensor, std::string_view operation,
                              const Communicator& comm, const CallOptions& options) {
  if (tensor.requires_grad() && at::GradMode::is_enabled()) {
    warn_of_lost_gradient(operation, comm, options);
  }
}

// Runs `collective(calls, contiguous)` on a tensor's contiguous form, and leaves the result in the
// tensor. If the two share their memory, only the stream in `options` is involved.
template <class Collective>
void run_in_place(const at::Tensor& tensor, const Communicator& comm, const CallOptions& options,
                  const Collective& collective) {
  const auto run = [&](const CallOptions& call) {
    const at::Tensor contiguous = contiguous_form(tensor);
    collective(TensorCollectives{comm, call}, contiguous);
    write_back(tensor, contiguous);
  };
  require_dense(tensor);
  if (tensor.is_contiguous() && is_materialized(tensor)) return run(options);
  const StreamDetour detour(tensor.device(), options);
  run(detour.options());
}

}  // namespace detail

/// Collective. Reduces a tensor in place. Complex tensors take only `Op::sum` and `Op::avg`. An
/// expanded tensor stays expanded, and its rank throws `Error` if elements that share memory would
/// need different values.
inline void all_reduce(const at::Tensor& tensor, Reduction op = Op::sum,
                       const Communicator& comm = world(), const CallOptions& options = {}) {
  detail::run_in_place(tensor, comm, options, [&](const auto& calls, const at::Tensor& contiguous) {
    detail::warn_if_recording(tensor, "all_reduce", comm, options);
    calls.all_reduce(contiguous, contiguous, op);
  });
}

/// Collective. Replaces a tensor's values by the root's. A leaf, such as a parameter, causes no
/// warning about its gradient. An expanded tensor is treated as by `all_reduce`.
inline void broadcast(const at::Tensor& tensor, int root = 0, const Communicator& comm = world(),
                      const CallOptions& options = {}) {
  detail::run_in_place(tensor, comm, options, [&](const auto& calls, const at::Tensor& contiguous) {
    if (!tensor.is_leaf()) detail::warn_if_recording(tensor, "broadcast", comm, options);
    calls.broadcast(contiguous, contiguous, root);
  });
}

/// Collective. The ranks' tensors joined along the first dimension, whose length may differ; a
/// scalar counts as one row. If other dimensions differ, every rank throws `Error`.
[[nodiscard]] inline at::Tensor all_gather(const at::Tensor& tensor,
                                           const Communicator& comm = world(),
                                           const CallOptions& options = {}) {
  const detail::StreamDetour detour = detail::detour_for(tensor, options);
  const at::Tensor contiguous = detail::contiguous_rows(tensor);
  detail::warn_if_recording(tensor, "all_gather", comm, options);
  const detail::TensorCollectives calls{comm, detour.options()};
  return calls.all_gather(contiguous, calls.rows_of_ranks(contiguous, "all_gather"));
}

/// Collective. Reduces, and returns this rank's rows of the result. If the number of ranks does not
/// divide the number of rows, the first ranks get one row more.
[[nodiscard]] inline at::Tensor reduce_scatter(const at::Tensor& tensor, Reduction op = Op::sum,
                                               const Communicator& comm = world(),
                                               const CallOptions& options = {}) {
  const detail::StreamDetour detour = detail::detour_for(tensor, options);
  const at::Tensor contiguous = detail::contiguous_rows(tensor);
  detail::warn_if_recording(tensor, "reduce_scatter", comm, options);
  const detail::Rows rows = detail::even_rows(contiguous.size(0), comm.get_world_size());
  return detail::TensorCollectives{comm, detour.options()}.reduce_scatter(contiguous, rows, op);
}

/// Collective. Sends the r-th of equal blocks of rows to rank r, and returns the blocks received.
/// Throws `Error` unless the ranks divide the rows.
[[nodiscard]] inline at::Tensor all_to_all(const at::Tensor& tensor,
                                           const Communicator& comm = world(),
                                           const CallOptions& options = {}) {
  const detail::StreamDetour detour = detail::detour_for(tensor, options);
  const at::Tensor contiguous = detail::contiguous_rows(tensor);
  if (contiguous.size(0) % comm.get_world_size() != 0) {
    throw Error(c10::str("all_to_all: ", comm.get_world_size(), " ranks do not divide ",
                         contiguous.size(0), " rows"));
  }
  detail::warn_if_recording(tensor, "all_to_all", comm, options);
  return detail::TensorCollectives{comm, detour.options()}.all_to_all(contiguous);
}

/// Collective. Sends the next `rows[r]` rows to rank r, and returns the rows received, in rank
/// order. Throws `Error` unless `rows` has a number for each rank, and they add up to all rows.
[[nodiscard]] inline at::Tensor all_to_all(const at::Tensor& tensor, at::IntArrayRef rows,
                                           const Communicator& comm = world(),
                                           const CallOptions& options = {}) {
  const detail::StreamDetour detour = detail::detour_for(tensor, options);
  const at::Tensor contiguous = detail::contiguous_rows(tensor);
  detail::warn_if_recording(tensor, "all_to_all", comm, options);
  const detail::TensorCollectives calls{comm, detour.options()};
  const detail::Rows sent = rows.vec();
  return calls.all_to_all(contiguous, sent, calls.rows_to_receive(contiguous, sent));
}

/// Collective. Overwrites each tensor with the root's. Those not on the CPU are on one device.
/// Errors name a tensor by its index in the list. It is meant for parameters and state, and never
/// warns.
inline void broadcast_tensors(const std::vector<at::Tensor>& tensors, int root = 0,
                              const Communicator& comm = world(), const CallOptions& options = {}) {
  detail::NamedTensors named;
  named.reserve(tensors.size());
  for (const at::Tensor& tensor : tensors) {
    named.emplace_back("tensor " + std::to_string(named.size()), tensor);
  }
  detail::broadcast_named(named, root, comm, options);
}

}  // namespace cohort
