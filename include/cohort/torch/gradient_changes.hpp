// Compares tensors between the ranks by their hashes, to find the gradients that an application has
// changed since they were exchanged. Not public.
//
// One all_reduce with `Op::max` tells whether a hash is the same on all ranks: it is if the maximum
// of the hashes is the complement of the maximum of their complements.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "cohort/communicator.hpp"
#include "cohort/torch/elements.hpp"
#include "cohort/torch/gradient.hpp"

namespace cohort::detail {

// Bytes on the tensor's device that depend on all of its values, but not on its memory format.
// Undefined if it has no values.
inline at::Tensor digest_of(const at::Tensor& tensor) {
  if (!tensor.defined() || tensor.numel() == 0) return {};
  if (tensor.is_sparse()) {
    const at::Tensor merged = tensor.coalesce();
    if (merged.values().numel() == 0) return {};
    const at::Tensor indices = digest_of(merged.indices());
    const at::Tensor values = digest_of(merged.values());
    return indices.defined() ? at::cat({indices, values}) : values;
  }
  at::Tensor bytes = byte_view_of(contiguous_form(tensor));
  // To copy less to the host, a large tensor is viewed as a matrix of 64-bit words and reduced on
  // its own device to the sums of its rows and columns. The matrix's width is a prime, so that it
  // is unlikely to line up with a dimension of the tensor.
  if (constexpr std::int64_t width = 1021, row_bytes = width * 8; bytes.numel() > 16 * row_bytes) {
    if (bytes.storage_offset() % 8 != 0) bytes = bytes.clone();
    const std::int64_t whole = bytes.numel() / row_bytes * row_bytes;
    const at::Tensor rows = bytes.slice(0, 0, whole).view(at::kLong).view({-1, width});
    bytes =
        at::cat({rows.sum(0).view(at::kByte), rows.sum(1).view(at::kByte), bytes.slice(0, whole)});
  }
  return bytes;
}

// A hash of each tensor's values, which is 0 if it has none. Those not on the CPU are on one
// device, for which the host waits once.
inline std::vector<std::uint64_t> fingerprints(const std::vector<at::Tensor>& tensors) {
  const auto hash = [](const void* data, std::size_t bytes) {
    return std::hash<std::string_view>()({static_cast<const char*>(data), bytes});
  };
  std::vector<std::uint64_t> hashes(tensors.size());
  std::vector<at::Tensor> on_device;
  std::vector<std::size_t> indices;
  for (std::size_t index = 0; index < tensors.size(); ++index) {
    const at::Tensor digest = digest_of(tensors[index]);
    if (!digest.defined()) continue;
    if (digest.is_cpu()) {
      hashes[index] = hash(digest.const_data_ptr(), digest.nbytes());
    } else {
      on_device.push_back(digest);
      indices.push_back(index);
    }
  }
  if (on_device.empty()) return hashes;
  const at::Tensor joined = at::cat(on_device).cpu();
  const auto* next = joined.const_data_ptr<std::uint8_t>();
  for (std::size_t i = 0; i < indices.size(); ++i) {
    hashes[indices[i]] = hash(next, on_device[i].nbytes());
    next += on_device[i].nbytes();
  }
  return hashes;
}

// Collective. The index of the first tensor that differs among the ranks that pass true for
// `takes_part`.
inline std::optional<std::size_t> first_difference(const std::vector<at::Tensor>& tensors,
                                                   bool takes_part, const Communicator& group,
                                                   const CallOptions& call) {
  std::vector<std::uint64_t> votes(2 * tensors.size());
  if (takes_part) {
    const std::vector<std::uint64_t> hashes = fingerprints(tensors);
    for (std::size_t index = 0; index < hashes.size(); ++index) {
      votes[2 * index] = hashes[index];
      votes[(2 * index) + 1] = ~hashes[index];
    }
  }
  group.all_reduce(votes, Op::max, call);
  for (std::size_t index = 0; index < tensors.size(); ++index) {
    if (votes[2 * index] != ~votes[(2 * index) + 1]) return index;
  }
  return std::nullopt;
}

// Collective. Whether the gradients must be exchanged again, because the application has changed
// them differently on different ranks. A change that is the same on all ranks, such as clipping,
// needs no second exchange. `sums` says that the ranks' gradients are summed, not averaged. Throws
// `Error` on every rank if they have changed a sum in place in different ways.
inline bool changes_need_exchange(std::vector<Gradient>& gradients, bool sums,
                                  const Communicator& group, const CallOptions& call) {
  // A hash, its complement, and a flag that is merged by OR.
  using Vote = std::array<std::uint64_t, 3>;
  const auto vote = [](std::uint64_t hash, bool flag) { return Vote{hash, ~hash, flag ? 1U : 0U}; };
  const auto differs = [](const Vote& merged) { return merged[0] != ~merged[1]; };

  std::vector<at::Tensor> changed;
  std::vector<std::size_t> indices;
  bool starts_anew = false;  // After `zero_grad`, even equal gradients are parts of a new sum.
  for (std::size_t index = 0; index < gradients.size(); ++index) {
    const Gradient& gradient = gradients[index];
    if (!gradient.awaits_step || gradient.is_unchanged_result()) continue;
    changed.push_back(gradient.value());
    indices.push_back(index);
    starts_anew |= sums && gradient.is_cleared;
  }
  const std::vector<std::uint64_t> hashes = fingerprints(changed);
  std::uint64_t changes = 0;
  for (std::size_t i = 0; i < hashes.size(); ++i) {
    changes = ((changes + indices[i] + 1) * 0x9E3779B97F4A7C15U) ^ hashes[i];
  }
  Vote overall = vote(changes, starts_anew);
  group.all_reduce(overall, Op::max, call);
  const bool is_needed = differs(overall) || overall[2] != 0;
  if (is_needed && !sums) return true;

  // A gradient that is the same on all ranks must count only once in the next sum, so each such
  // gradient is marked as a result.
  for (Gradient& gradient : gradients) {
    if (!gradient.awaits_step) continue;
    Vote one = vote(0, false);
    if (is_needed) {
      const bool holds_sum =
          gradient.value().defined() && !gradient.is_cleared && gradient.is_result_tensor();
      one = vote(fingerprints({gradient.value()}).front(), holds_sum);
      group.all_reduce(one, Op::max, call);
    }
    if (differs(one) && one[2] != 0) {
      throw Error("the ranks have changed the summed gradient of " + gradient.name +
                  " in different ways; call zero_grad() before setting gradients by hand");
    }
    if (!differs(one) && !gradient.is_cleared) gradient.mark_as_result();
  }
  return is_needed;
}

}  // namespace cohort::detail
