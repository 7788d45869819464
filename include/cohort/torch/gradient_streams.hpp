// Orders the streams on which one backward pass produces gradients, where autograd does not. Not
// public.
//
// Autograd accumulates each gradient on the stream on which the forward pass used the parameter.
// When a pass succeeds, it makes the caller's stream wait for all of those.
#pragma once

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/variable.h>

#include <algorithm>
#include <vector>

#include "cohort/torch/devices.hpp"
#include "cohort/torch/gradient.hpp"

namespace cohort::detail {

class GradientStreams {
 public:
  // On the CPU, the methods do nothing.
  explicit GradientStreams(at::Device device) : device_(device) {}

  // Call it when a gradient has been accumulated on the current stream.
  void note_current() {
    if (!device_.is_cpu()) add(streams_, current_stream(device_));
  }

  // Call it when the pass is over.
  void forget() { streams_.clear(); }

  // Makes the current stream wait for the gradients so far.
  void join() const {
    for (const c10::Stream& stream : streams_) order_streams(stream, current_stream(device_));
  }

  // Makes the accumulations that are yet to come wait for the current stream, which has changed the
  // gradients that they add to.
  void fork(const std::vector<Gradient>& gradients) const {
    if (device_.is_cpu()) return;
    std::vector<c10::Stream> later;
    for (const Gradient& gradient : gradients) {
      const auto node = torch::autograd::impl::try_get_grad_accumulator(gradient.parameter);
      if (node) add(later, node->input_metadata(0).stream());
    }
    for (const c10::Stream& stream : later) order_streams(current_stream(device_), stream);
  }

 private:
  static void add(std::vector<c10::Stream>& streams, const c10::Stream& stream) {
    if (std::ranges::find(streams, stream) == streams.end()) streams.push_back(stream);
  }

  at::Device device_;
  std::vector<c10::Stream> streams_;
};

}  // namespace cohort::detail
