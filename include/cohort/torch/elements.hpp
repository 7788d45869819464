// How a tensor's elements become a flat `Buffer`, and how results get back into the tensor.
#pragma once

#include <c10/core/impl/VirtualGuardImpl.h>
#include <torch/types.h>

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "cohort/buffer.hpp"
#include "cohort/error.hpp"
#include "cohort/torch/version.hpp"

// Older versions can only give a stream's handle through CUDA's own headers.
#if __has_include(<c10/cuda/impl/cuda_cmake_macros.h>) && __has_include(<cuda_runtime_api.h>)
#include <c10/cuda/CUDAStream.h>
#define COHORT_TORCH_CUDA_HEADERS
#endif

namespace cohort {
namespace detail {

// A complex number counts as two real ones.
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

inline void require_plain(const at::Tensor& tensor, std::string_view name = "the tensor") {
  if (!tensor.defined()) throw Error(c10::str(name, " is undefined"));
  if (tensor.layout() != at::kStrided || tensor.is_nested() || tensor.is_quantized() ||
      !(tensor.is_cpu() || tensor.is_cuda())) {
    throw Error(c10::str(name, " must be dense, and on the CPU or a CUDA device, not ",
                         tensor.is_nested() ? "nested" : tensor.toString()));
  }
}

template <class Stream>
void* handle_of(const Stream& stream) {
  if constexpr (requires { stream.native_handle(); }) {
    return stream.native_handle();
  } else {
#ifdef COHORT_TORCH_CUDA_HEADERS
    return c10::cuda::CUDAStream(stream).stream();
#else
    throw Error("with this libtorch, CUDA tensors need CUDA's headers on the include path");
#endif
  }
}

inline CallOptions on_current_stream(at::Device device, CallOptions options) {
  if (device.is_cuda() && options.stream == nullptr) {
    options.stream = handle_of(c10::impl::VirtualGuardImpl(at::kCUDA).getStream(device));
  }
  return options;
}

// Whether a tensor's memory holds its values. It does not if libtorch has only noted a negation or
// a conjugation, or that all values are zero.
inline bool is_materialized(const at::Tensor& tensor) {
  return !tensor.is_neg() && !tensor.is_conj() && !tensor._is_zerotensor();
}

// A tensor's values in their logical order, so that ranks may differ in memory format. The result
// shares the tensor's memory where it can.
inline at::Tensor flat_form(const at::Tensor& tensor, std::string_view name = "the tensor") {
  require_plain(tensor, name);
  at::Tensor plain = tensor.requires_grad() ? tensor.detach() : tensor;
  if (plain.is_contiguous() && is_materialized(plain)) return plain;
  if (plain._is_zerotensor()) return at::zeros(plain.sizes(), plain.options());
  return at::empty(plain.sizes(), plain.options()).copy_(plain);
}

// The memory of a flat form. Types without a `DataType`, such as 8-bit floats, become bytes, which
// can be moved but not reduced.
inline Buffer memory_of(const at::Tensor& flat) {
  const DataType type = find_data_type(flat.scalar_type()).value_or(DataType::byte);
  return {flat.data_ptr(), flat.nbytes() / size_of(type), type,
          flat.is_cuda() ? Device::cuda(flat.get_device()) : Device{}};
}

// What ranks must agree on beyond the count and type of `memory_of(flat)`. Dimensions of length 1
// do not change which elements meet and are left out.
inline std::string describe_elements(const at::Tensor& flat, at::IntArrayRef shape) {
  std::string text;
  if (std::ranges::count(shape, 0) == 0 && std::ssize(shape) - std::ranges::count(shape, 1) > 1) {
    for (const std::int64_t length : shape) {
      if (length != 1) text.append(text.empty() ? "shape [" : ", ").append(std::to_string(length));
    }
    text += ']';
  }
  if (flat.is_complex() || !find_data_type(flat.scalar_type())) {
    text.append(text.empty() ? "as " : " as ").append(c10::toString(flat.scalar_type()));
  }
  return text;
}

// False only if each element is certain to have memory of its own.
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

// Whether two flat forms are equal bit for bit, so that NaN equals NaN.
inline bool same_bits(const at::Tensor& a, const at::Tensor& b) {
  const auto bytes = [](const at::Tensor& flat) {
    return flat.as_strided({flat.numel()}, {1}).view(at::kByte);
  };
  return bytes(a).equal(bytes(b));
}

// Ends an in-place call. Either way the version moves, so autograd notices a stale saved value.
inline void write_back(const at::Tensor& tensor, const at::Tensor& flat,
                       std::string_view name = "the tensor") {
  if (flat.data_ptr() == tensor.data_ptr()) {
    if (!tensor.is_inference()) tensor.unsafeGetTensorImpl()->bump_version();
    return;
  }
  // libtorch refuses to write through an expanded dimension, so only its first slice is written.
  at::Tensor target = tensor.detach();
  at::Tensor source = flat;
  for (std::int64_t dim = 0; dim < tensor.dim(); ++dim) {
    if (tensor.stride(dim) != 0 || tensor.size(dim) < 2) continue;
    target = target.narrow(dim, 0, 1);
    source = source.narrow(dim, 0, 1);
  }
  target.copy_(source);
  if (may_overlap(tensor) && !same_bits(flat_form(tensor), flat)) {
    throw Error(c10::str(name,
                         " cannot hold the result, because elements that share memory here have "
                         "different values on another rank; pass a contiguous copy"));
  }
}

}  // namespace detail

/// A contiguous tensor's memory, for any call that takes a `Buffer`. The tensor must outlive the
/// call. A complex number is two real elements, so reduce those only by sum or average. Throws
/// `Error` for a tensor whose memory does not hold its values in order, such as a lazily negated or
/// conjugated one.
[[nodiscard]] inline Buffer as_buffer(const at::Tensor& tensor) {
  detail::require_plain(tensor);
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

/// Options that order a call on `as_buffer(tensor)` on the current stream of its device.
[[nodiscard]] inline CallOptions on_stream_of(const at::Tensor& tensor,
                                              const CallOptions& options = {}) {
  return detail::on_current_stream(tensor.device(), options);
}

}  // namespace cohort

#undef COHORT_TORCH_CUDA_HEADERS
