#include "device/staged_executor.hpp"

#include <fmt/format.h>

#include "call/description.hpp"
#include "device/chunks.hpp"
#include "device/direct.hpp"
#include "device/polling.hpp"
#include "device/staging_buffers.hpp"
#include "os/text.hpp"

namespace cohort::detail {

cohort_stream_facts StagedExecutor::check_buffers(Request& request, bool may_capture) const try {
  const DeviceRuntime runtime(accelerator_, request.in.device());
  const bool is_stream_ordered = capabilities_.has(COHORT_STREAM_ORDERED);
  if (is_stream_ordered && request.in.device().index != capabilities_.device) {
    throw Error(fmt::format("the buffer is on {0} {1}, but this rank's is {0} {2}",
                            accelerator_ != nullptr ? "device" : "GPU", request.in.device().index,
                            capabilities_.device));
  }
  const cohort_stream_facts stream = runtime.describe(request.options.stream);
  if (stream.capture != 0 && !may_capture) {
    throw Error(fmt::format("the stream is capturing a {}graph, which this call cannot join: {}",
                            accelerator_ != nullptr ? "" : "CUDA ",
                            capabilities_.has(COHORT_JOINS_GRAPHS)
                                ? "the backend lacks it, so it passes through the host"
                                : "the backend does not support capture"));
  }
  request.signature.flags |= on_device_flag | (stream.capture != 0 ? captured_flag : 0U);
  if (accelerator_ != nullptr) request.signature.flags |= own_accelerator_flag;
  if (!checks_) return stream;
  const auto check = [&](ConstBuffer buffer) {
    if (buffer.count() != 0) runtime.check_memory(buffer.data());
  };
  check(request.in);
  if (request.out.data() != request.in.data()) check(request.out);
  for (const Buffer& buffer : request.list) check(buffer);
  return stream;
} catch (const Error&) {
  throw refusal(request, text_of(std::current_exception()));
}

DeviceWork::Ptr StagedExecutor::begin_work(const Request& request, std::uint64_t capture) {
  return works_.begin({accelerator_, request.in.device()}, request.options.stream, capture);
}

DeviceWork::Ptr StagedExecutor::accept(Request& request, bool /*is_blocking*/) {
  check_buffers(request, false);
  DeviceRuntime(accelerator_, request.in.device()).make_current();
  return begin_work(request, 0);
}

DeviceWork::Ptr StagedExecutor::copy_locally(Request& send, Request& recv) {
  check_buffers(send, true);
  const bool is_captured = check_buffers(recv, true).capture != 0;
  DeviceRuntime(accelerator_, send.in.device())
      .copy_on_device(recv.out.data(), send.in.data(), send.in.size_bytes(), send.options.stream);
  if (is_captured) return nullptr;
  DeviceWork::Ptr work = begin_work(recv, 0);
  static_cast<StreamWork&>(*work).ends_at_event = true;
  return work;
}

void StagedExecutor::run(const Request& request, const Execution& execution) {
  const bool is_collective = request.traits().is_collective;
  const bool takes_pointers =
      capabilities_.has(COHORT_TAKES_DEVICE_MEMORY) && !capabilities_.has(COHORT_STREAM_ORDERED);
  // What follows must be the same on all ranks, and depends on the largest block of any.
  Request agreed = request;
  Execution rest = execution;
  if ((takes_pointers && is_collective) || request.operation == Operation::all_to_all_v) {
    agreed.block = host_.compare(request, execution);
    rest.compares = false;
  }
  if (!takes_pointers ||
      (is_collective && !can_submit_directly(capabilities_, instance_.topology().size(), agreed))) {
    return run_through_host(agreed, rest);
  }

  // The backend knows nothing of streams, so the input must be ready before it is called.
  auto& work = static_cast<StreamWork&>(*execution.device_work);
  poll_until(failure_, [&] { return work.runtime.has_passed(work.event); });
  if (!is_collective) return host_.run(request, rest);
  if (needs_root_copy(request)) {
    if (work.copy_stream == nullptr) work.copy_stream = work.runtime.new_stream();
    enqueue_root_copy(work.runtime, request, work.copy_stream.get());
    work.runtime.synchronize(work.event, work.copy_stream.get());
  }
  const Request* const call = &agreed;
  submit_directly(instance_, {&call, 1}, nullptr, execution.timeout_ns, false);
}

// Returns when the result is on the device.
void StagedExecutor::run_through_host(const Request& request, Execution execution) {
  const auto& work = static_cast<const StreamWork&>(*execution.device_work);
  const DeviceRuntime& runtime = work.runtime;
  const Chunks chunks(request, instance_.topology().size());
  StagingLease staging(runtime);
  void* stream = staging->stream.get();
  const auto await = [&](const DeviceRuntime::Owned& event) {
    poll_until(failure_, [&] { return runtime.has_passed(event); });
  };
  const auto fetch = [&](std::size_t chunk) {
    std::byte* slot = StagingBuffers::slot(staging->pinned, chunk);
    chunks.for_each_input(chunk, [&](ConstBuffer part, std::size_t offset) {
      runtime.copy_to_host(slot + offset, part.data(), part.size_bytes(), stream);
    });
    runtime.record(staging->event(chunk), stream);
  };

  runtime.order(work.event, stream);
  fetch(0);
  for (std::size_t chunk = 0; chunk < chunks.count(); ++chunk) {
    if (chunk + 1 < chunks.count()) fetch(chunk + 1);
    await(staging->event(chunk));
    std::byte* slot = StagingBuffers::slot(staging->pinned, chunk);
    host_.run(chunks.request(chunk, slot), execution);
    execution.compares = false;  // The first chunk had the signature of the whole call.
    chunks.for_each_output(chunk, [&](Buffer to, std::size_t offset) {
      runtime.copy_to_device(to.data(), slot + offset, to.size_bytes(), stream);
    });
  }
  runtime.record(staging->event(0), stream);
  await(staging->event(0));
}

}  // namespace cohort::detail
