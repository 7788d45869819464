// The short way for the commonest collectives: those that the backend takes just as they are. The
// general way gives the same call to the backend, but takes a quarter of a small call's time.
#pragma once

#include "host/executor.hpp"
#include "plugin/transport.hpp"

namespace cohort::detail {

/// Returns false, having done nothing, if the collective needs more than one call of the backend's.
inline bool try_plain_call(const Transport& transport, const Request& request,
                           const Execution& execution) {
  const Capabilities& backend = transport.capabilities();
  const OperationTraits& traits = request.traits();
  const std::size_t element = size_of(request.in.type());
  const std::size_t bytes = request.block * element;
  // `reduce_piece_bytes` is also limited if `max_bytes` is.
  if (!backend.has(COHORT_CHECKS_SIGNATURES) || !backend.has(request.operation) ||
      traits.is_uneven || request.purpose != Purpose::plain || bytes == 0 ||
      backend.reduce_piece_bytes != Capabilities::no_limit) {
    return false;
  }
  cohort_call call = blank_call;
  if (traits.reduces) {
    const Reduction& reduction = request.reduction;
    if (!backend.reduces(request.in.type(), reduction.op) ||
        request.in.type() == DataType::boolean || reduction.prescale != 1 ||
        reduction.postscale != 1) {
      return false;
    }
    call.op = static_cast<int>(reduction.op);
    call.input.type = call.output.type = static_cast<int>(request.in.type());
  }
  const std::size_t unit = traits.reduces ? 1 : element;
  call.operation = static_cast<int>(request.operation);
  call.input.data = const_cast<void*>(request.in.data());
  call.input.count = request.in.count() * unit;
  call.output.data = request.out.data();
  call.output.count = request.out.count() * unit;
  if (request.operation == Operation::broadcast) {
    if (request.in.count() != 0 && request.in.data() != request.out.data()) return false;
    call.input.data = call.output.data;
    call.input.count = call.output.count;
  }
  call.block_count = request.block * unit;
  call.root = std::max(request.root, 0);
  call.stream = request.options.stream;
  call.timeout_ns = execution.timeout_ns;
  if (execution.compares && transport.topology().size() > 1) call.signature = &request.signature;
  transport.submit(call);
  return true;
}

}  // namespace cohort::detail
