// Sends a tensor to a rank that does not know its shape or type. Autograd does not record these
// calls.
#pragma once

#include <torch/types.h>

#include <algorithm>
#include <array>
#include <concepts>
#include <cstdint>

#include "cohort/torch/elements.hpp"
#include "cohort/world.hpp"

namespace cohort {
namespace detail {

// The message that goes before a tensor's elements.
struct TensorEnvelope {
  static constexpr std::int64_t expected_mark = 0x726f736e65745f63;

  std::int64_t mark = expected_mark;
  std::int64_t type = 0;
  std::int64_t is_on_device = 0;
  std::int64_t dimensions = 0;
  std::array<std::int64_t, 64> shape{};

  Buffer buffer() { return {this, sizeof *this, DataType::byte}; }
};

}  // namespace detail

/// Not collective. Sends a dense tensor of up to 64 dimensions, with its shape and type, to a rank
/// that calls the `recv` below. It may block until that one does.
template <std::same_as<at::Tensor> Tensor>  // So that `send({}, 1)` means an empty buffer.
void send(const Tensor& tensor, int destination, const Communicator& comm = world(),
          const CallOptions& options = {}) {
  const detail::StreamDetour detour = detail::detour_for(tensor, options);
  detail::TensorEnvelope envelope{.type = static_cast<std::int64_t>(tensor.scalar_type()),
                                  .is_on_device = tensor.is_cpu() ? 0 : 1,
                                  .dimensions = tensor.dim()};
  if (tensor.dim() > std::ssize(envelope.shape))
    throw Error(c10::str("send: a tensor has ", envelope.shape.size(), " dimensions at most"));
  std::ranges::copy(tensor.sizes(), envelope.shape.begin());
  const at::Tensor contiguous = detail::contiguous_form(tensor);
  comm.send(envelope.buffer(), destination, detour.options());
  comm.send(detail::memory_of(contiguous), destination, on_stream_of(contiguous, detour.options()));
}

/// Not collective. The next tensor that a rank has sent, in new contiguous memory. It is on the CPU
/// if it was there, and otherwise on the device that `select_device()` returns.
[[nodiscard]] inline at::Tensor recv(int source, const Communicator& comm = world(),
                                     const CallOptions& options = {}) {
  detail::TensorEnvelope envelope;
  comm.recv(envelope.buffer(), source, options);
  if (envelope.mark != detail::TensorEnvelope::expected_mark) {
    throw Error(c10::str("recv: rank ", comm.to_world_rank(source), " has sent no tensor"),
                comm.to_world_rank(source));
  }
  at::Device device = at::kCPU;
  if (envelope.is_on_device != 0)
    device = at::Device(c10::str(detail::usable_device_type(), ':', select_device().index));
  const detail::StreamDetour detour(device, options);
  at::Tensor tensor =
      at::empty(at::IntArrayRef(envelope.shape.data(), envelope.dimensions),
                at::dtype(static_cast<at::ScalarType>(envelope.type)).device(device));
  comm.recv(detail::memory_of(tensor), source, on_stream_of(tensor, detour.options()));
  return tensor;
}

}  // namespace cohort
