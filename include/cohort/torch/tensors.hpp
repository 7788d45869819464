// Collectives on tensors. Autograd does not record them. A CUDA tensor's call is ordered on the
// current stream unless `options.stream` names another.
#pragma once

#include <c10/core/impl/VirtualGuardImpl.h>
#include <torch/types.h>

#include <cstdint>
#include <string>
#include <vector>

#include "cohort/helpers.hpp"

// Older versions can only give a stream's handle through CUDA's own headers.
#if __has_include(<c10/cuda/impl/cuda_cmake_macros.h>) && __has_include(<cuda_runtime_api.h>)
#include <c10/cuda/CUDAStream.h>
#define COHORT_TORCH_CUDA_HEADERS
#endif

namespace cohort {
namespace detail {

inline DataType data_type_of_scalar(at::ScalarType type) {
  switch (type) {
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
      throw Error(std::string("tensors of type ") + c10::toString(type) +
                  " are not supported; pass a view such as view_as_real");
  }
}

inline void require_plain(const at::Tensor& tensor) {
  if (!tensor.defined()) throw Error("the tensor is undefined");
  if (tensor.layout() != at::kStrided || !(tensor.is_cpu() || tensor.is_cuda())) {
    throw Error("a tensor must be dense, and on the CPU or a CUDA device, not " +
                tensor.toString());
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

// A tensor's elements in their logical order, so that ranks may differ in memory format.
inline at::Tensor flat_form(const at::Tensor& tensor) {
  require_plain(tensor);
  return tensor.detach().resolve_neg().contiguous();
}

// Ends an in-place call. Either way the version moves, so autograd notices a stale saved value.
inline void write_back(const at::Tensor& tensor, const at::Tensor& flat) {
  if (flat.data_ptr() != tensor.data_ptr()) {
    tensor.detach().copy_(flat);
  } else if (!tensor.is_inference()) {
    tensor.unsafeGetTensorImpl()->bump_version();
  }
}

}  // namespace detail

/// A contiguous tensor's memory, for any call that takes a `Buffer`. The tensor must outlive the
/// call. Throws `Error` for any other tensor.
[[nodiscard]] inline Buffer as_buffer(const at::Tensor& tensor) {
  detail::require_plain(tensor);
  if (!tensor.is_contiguous()) throw Error("as_buffer needs a contiguous tensor");
  return {tensor.data_ptr(), static_cast<std::size_t>(tensor.numel()),
          detail::data_type_of_scalar(tensor.scalar_type()),
          tensor.is_cuda() ? Device::cuda(tensor.get_device()) : Device{}};
}

/// Options that order a call on `as_buffer(tensor)` on the current stream of its device.
[[nodiscard]] inline CallOptions on_stream_of(const at::Tensor& tensor,
                                              const CallOptions& options = {}) {
  return detail::on_current_stream(tensor.device(), options);
}

/// Collective. Reduces a tensor in place, contiguous or not.
inline void all_reduce(const at::Tensor& tensor, Reduction op = Op::sum,
                       const Communicator& comm = world(), const CallOptions& options = {}) {
  const at::Tensor flat = detail::flat_form(tensor);
  comm.all_reduce(as_buffer(flat), op, on_stream_of(flat, options));
  detail::write_back(tensor, flat);
}

/// Collective. Replaces a tensor's values by the root's.
inline void broadcast(const at::Tensor& tensor, int root = 0, const Communicator& comm = world(),
                      const CallOptions& options = {}) {
  const at::Tensor flat = detail::flat_form(tensor);
  comm.broadcast(as_buffer(flat), root, on_stream_of(flat, options));
  detail::write_back(tensor, flat);
}

/// Collective. The ranks' tensors joined along the first dimension, whose length may differ; a
/// scalar counts as one row. If other dimensions differ, every rank throws `Error`.
[[nodiscard]] inline at::Tensor all_gather(const at::Tensor& tensor,
                                           const Communicator& comm = world(),
                                           const CallOptions& options = {}) {
  const at::Tensor flat = at::atleast_1d(detail::flat_form(tensor));
  const auto shapes = comm.all_gather_value(flat.sizes().vec(), options);
  std::vector<std::int64_t> total = shapes.front();
  total.front() = 0;
  std::vector<std::size_t> counts;
  for (const at::IntArrayRef shape : shapes) {
    if (shape.slice(1) != at::IntArrayRef(total).slice(1)) {
      const int rank = comm.to_world_rank(static_cast<int>(counts.size()));
      throw Error(c10::str("all_gather: only the first dimension may differ, but rank ",
                           comm.to_world_rank(0), " passed ", at::IntArrayRef(shapes.front()),
                           " and rank ", rank, " passed ", shape),
                  rank);
    }
    total.front() += shape.front();
    counts.push_back(c10::multiply_integers(shape));
  }
  at::Tensor out = flat.new_empty(total);
  comm.all_gather_v(as_buffer(flat), as_buffer(out), counts, on_stream_of(flat, options));
  return out;
}

/// Collective. Reduces, and returns this rank's rows of the result. Where the ranks do not divide
/// the rows, the first ranks get one more.
[[nodiscard]] inline at::Tensor reduce_scatter(const at::Tensor& tensor, Reduction op = Op::sum,
                                               const Communicator& comm = world(),
                                               const CallOptions& options = {}) {
  const at::Tensor flat = at::atleast_1d(detail::flat_form(tensor));
  const std::vector<at::Tensor> parts = flat.tensor_split(comm.get_world_size());
  std::vector<std::size_t> counts;
  counts.reserve(parts.size());
  for (const at::Tensor& part : parts) counts.push_back(part.numel());
  at::Tensor out = flat.new_empty(parts[comm.get_rank()].sizes());
  comm.reduce_scatter_v(as_buffer(flat), as_buffer(out), counts, op, on_stream_of(flat, options));
  return out;
}

/// Collective. Sends the r-th of equal blocks of rows to rank r, and returns the blocks received.
/// Throws `Error` unless the ranks divide the rows.
[[nodiscard]] inline at::Tensor all_to_all(const at::Tensor& tensor,
                                           const Communicator& comm = world(),
                                           const CallOptions& options = {}) {
  const at::Tensor flat = at::atleast_1d(detail::flat_form(tensor));
  if (flat.size(0) % comm.get_world_size() != 0) {
    throw Error(c10::str("all_to_all: ", comm.get_world_size(), " ranks do not divide ",
                         flat.size(0), " rows"));
  }
  at::Tensor out = at::empty_like(flat);
  comm.all_to_all(as_buffer(flat), as_buffer(out), on_stream_of(flat, options));
  return out;
}

/// Collective. Overwrites each tensor with the root's. CUDA tensors are on one device.
inline void broadcast_tensors(const std::vector<at::Tensor>& tensors, int root = 0,
                              const Communicator& comm = world(), const CallOptions& options = {}) {
  std::vector<at::Tensor> flats;
  std::vector<Buffer> buffers;
  CallOptions call = options;
  for (const at::Tensor& tensor : tensors) {
    buffers.push_back(as_buffer(flats.emplace_back(detail::flat_form(tensor))));
    call = on_stream_of(tensor, call);
  }
  broadcast_parameters(buffers, root, comm, call);
  for (std::size_t i = 0; i < tensors.size(); ++i) detail::write_back(tensors[i], flats[i]);
}

}  // namespace cohort

#undef COHORT_TORCH_CUDA_HEADERS
