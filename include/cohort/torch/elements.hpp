// Turns a tensor's elements into a `Buffer`, and writes a call's result back into the tensor.
#pragma once

#include <torch/types.h>

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "cohort/buffer.hpp"
#include "cohort/error.hpp"
#include "cohort/torch/devices.hpp"

namespace cohort {
namespace detail {

// The `DataType` of a tensor's elements, if there is one. A complex number counts as two real ones.
inline std::optional<DataType> find_data_type(at::ScalarType type) {
  switch (c10::toRealValueType(type)) {
    case at::kBool:
      return DataType::boolean;
    case at::kChar:
      return DataType::int8;
    case at::kByte:
      return DataType::uint8;
    case at::kShort:
      return DataType::int16;
    case at::kUInt16:
      return DataType::uint16;
    case at::kInt:
      return DataType::int32;
    case at::kUInt32:
      return DataType::uint32;
    case at::kLong:
      return DataType::int64;
    case at::kUInt64:
      return DataType::uint64;
    case at::kHalf:
      return DataType::float16;
    case at::kBFloat16:
      return DataType::bfloat16;
    case at::kFloat:
      return DataType::float32;
    case at::kDouble:
      return DataType::float64;
    default:
      return std::nullopt;
  }
}

inline DataType data_type_of_scalar(at::ScalarType type) {
  if (const std::optional<DataType> found = find_data_type(type)) return *found;
  throw Error(c10::str("tensors of type ", type, " have no DataType; convert or view them"));
}

// Throws `Error` unless this is an ordinary strided tensor, on a device that calls can take.
inline void require_dense(const at::Tensor& tensor, std::string_view name = "the tensor") {
  if (!tensor.defined()) throw Error(c10::str(name, " is undefined"));
  if (tensor.layout() != at::kStrided || tensor.is_nested() || tensor.is_quantized()) {
    throw Error(
        c10::str(name, " must be dense, not ", tensor.is_nested() ? "nested" : tensor.toString()));
  }
  if (!tensor.is_cpu()) device_of(tensor.device(), name);
}

// The detour for a call on this tensor. Throws as `require_dense` does.
inline StreamDetour detour_for(const at::Tensor& tensor, const CallOptions& options) {
  require_dense(tensor);
  return {tensor.device(), options};
}

// Whether a tensor's memory holds its values. It does not if libtorch has only noted a negation or
// a conjugation, or that all values are zero.
inline bool is_materialized(const at::Tensor& tensor) {
  return !tensor.is_neg() && !tensor.is_conj() && !tensor._is_zerotensor();
}

// The "contiguous form" of a tensor: its values in row-major order, detached from autograd. Calls
// work on this form, so the ranks may differ in memory format. It shares the tensor's memory if it
// can, and is otherwise a copy.
inline at::Tensor contiguous_form(const at::Tensor& tensor, std::string_view name = "the tensor") {
  require_dense(tensor, name);
  at::Tensor detached = tensor.requires_grad() ? tensor.detach() : tensor;
  if (detached.is_contiguous() && is_materialized(detached)) return detached;
  if (detached._is_zerotensor()) return at::zeros(detached.sizes(), detached.options());
  return at::empty(detached.sizes(), detached.options()).copy_(detached);
}

// The memory of a contiguous form. Types without a `DataType`, such as 8-bit floats, become bytes,
// which can be moved but not reduced.
inline Buffer memory_of(const at::Tensor& contiguous) {
  const DataType type = find_data_type(contiguous.scalar_type()).value_or(DataType::byte);
  return {contiguous.data_ptr(), contiguous.nbytes() / size_of(type), type,
          device_of(contiguous.device())};
}

// Describes what the ranks must agree on beyond the count and type of `memory_of(contiguous)`.
// Dimensions of length 1 do not change which elements are combined, and are left out.
inline std::string describe_elements(const at::Tensor& contiguous, at::IntArrayRef shape) {
  std::string text;
  if (std::ranges::count(shape, 0) == 0 && std::ssize(shape) - std::ranges::count(shape, 1) > 1) {
    for (const std::int64_t length : shape) {
      if (length != 1) text.append(text.empty() ? "shape [" : ", ").append(std::to_string(length));
    }
    text += ']';
  }
  if (contiguous.is_complex() || !find_data_type(contiguous.scalar_type())) {
    text.append(text.empty() ? "as " : " as ").append(c10::toString(contiguous.scalar_type()));
  }
  return text;
}

// Whether two elements may share memory. False is certain, and true is not.
inline bool may_overlap(const at::Tensor& tensor) {
  if (tensor.is_non_overlapping_and_dense()) return false;
  std::vector<std::pair<std::int64_t, std::int64_t>> steps;
  for (std::int64_t dim = 0; dim < tensor.dim(); ++dim) {
    if (tensor.size(dim) > 1) steps.emplace_back(tensor.stride(dim), tensor.size(dim));
  }
  std::ranges::sort(steps);
  std::int64_t reach = 0;
  for (const auto& [stride, length] : steps) {
    if (stride <= reach) return true;
    reach += stride * (length - 1);
  }
  return false;
}

// A one-dimensional view of the bytes of a contiguous form.
inline at::Tensor byte_view_of(const at::Tensor& contiguous) {
  return contiguous.as_strided({contiguous.numel()}, {1}).view(at::kByte);
}

// Whether two contiguous forms are equal bit for bit, so that NaN equals NaN.
inline bool same_bits(const at::Tensor& a, const at::Tensor& b) {
  return byte_view_of(a).equal(byte_view_of(b));
}

// Ends an in-place call by copying the result from the contiguous form into the tensor, unless the
// two share their memory. Either way the tensor's version counter grows, so that autograd notices
// if it has saved the old values.
inline void write_back(const at::Tensor& tensor, const at::Tensor& contiguous,
                       std::string_view name = "the tensor") {
  if (contiguous.data_ptr() == tensor.data_ptr()) {
    if (!tensor.is_inference()) tensor.unsafeGetTensorImpl()->bump_version();
    return;
  }
  // libtorch refuses to write through an expanded dimension, so only its first slice is written.
  at::Tensor target = tensor.detach();
  at::Tensor source = contiguous;
  for (std::int64_t dim = 0; dim < tensor.dim(); ++dim) {
    if (tensor.stride(dim) != 0 || tensor.size(dim) < 2) continue;
    target = target.narrow(dim, 0, 1);
    source = source.narrow(dim, 0, 1);
  }
  target.copy_(source);
  if (may_overlap(tensor) && !same_bits(contiguous_form(tensor), contiguous)) {
    throw Error(c10::str(name,
                         " cannot hold the result, because elements that share memory here have "
                         "different values on another rank; pass a contiguous copy"));
  }
}

}  // namespace detail

/// A contiguous tensor's memory, for any call that takes a `Buffer`. The tensor must outlive the
/// call. A complex number is two real elements, so reduce those only by sum or average. Throws
/// `Error` for a tensor whose memory does not hold its values in order, such as a lazily negated or
/// conjugated one. Not collective.
[[nodiscard]] inline Buffer as_buffer(const at::Tensor& tensor) {
  detail::require_dense(tensor);
  if (!detail::is_materialized(tensor)) {
    throw Error(
        "as_buffer needs a tensor whose memory holds its values, but this one is lazily negated, "
        "conjugated or zero; keep a clone() and pass that");
  }
  if (!tensor.is_contiguous()) throw Error("as_buffer needs a contiguous tensor");
  const Buffer memory = detail::memory_of(tensor);
  return {memory.data(), memory.count(), detail::data_type_of_scalar(tensor.scalar_type()),
          memory.device()};
}

/// Returns `options` with the current stream of the tensor's device, for a call on
/// `as_buffer(tensor)`. A stream that `options` already names is kept. Throws `Error` for
/// a device whose memory the backend does not take. Not collective.
[[nodiscard]] inline CallOptions on_stream_of(const at::Tensor& tensor,
                                              const CallOptions& options = {}) {
  detail::device_of(tensor.device());  // It refuses a device that no call can take.
  return detail::on_current_stream(tensor.device(), options);
}

}  // namespace cohort
