#include "device/staged_executor.hpp"

#include <fmt/format.h>

#include "call/description.hpp"
#include "device/chunks.hpp"
#include "device/direct.hpp"
#include "device/staging_buffers.hpp"
#include "os/text.hpp"

namespace cohort::detail {

void StagedExecutor::check_buffers(Request& request) const try {
  request.signature.flags |= on_device_flag;
  const Device device = request.in.device();
  if (device.kind != Device::Kind::cuda) throw Error("the buffer's kind of device is unknown");
  if (capabilities_.has(COHORT_STREAM_ORDERED) && device.index != capabilities_.device) {
    throw Error(fmt::format("the buffer is on GPU {}, but this rank's is GPU {}", device.index,
                            capabilities_.device));
  }
  const Gpu gpu(device.index);
  gpu.check_stream(request.options.stream);
  if (!checks_) return;
  const auto check = [&](ConstBuffer buffer) {
    if (buffer.count() != 0) gpu.check_memory(buffer.data());
  };
  check(request.in);
  if (request.out.data() != request.in.data()) check(request.out);
  for (const Buffer& buffer : request.list) check(buffer);
} catch (const Error&) {
  throw refusal(request, text_of(std::current_exception()));
}

DeviceWork::Ptr StagedExecutor::accept(Request& request, bool /*is_blocking*/) {
  check_buffers(request);
  return works_.begin(request);
}

DeviceWork::Ptr StagedExecutor::copy_locally(Request& send, Request& recv) {
  check_buffers(send);
  check_buffers(recv);
  Gpu(send.in.device().index)
      .copy(recv.out.data(), send.in.data(), send.in.size_bytes(), send.options.stream);
  DeviceWork::Ptr work = works_.begin(recv);
  static_cast<GpuWork&>(*work).ends_at_event = true;
  return work;
}

void StagedExecutor::run(const Request& request, const Execution& execution) {
  const bool is_collective = request.traits().is_collective;
  const bool takes_pointers =
      capabilities_.has(COHORT_TAKES_CUDA_MEMORY) && !capabilities_.has(COHORT_STREAM_ORDERED);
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
  auto& work = static_cast<GpuWork&>(*execution.device_work);
  poll_until(failure_, [&] { return work.gpu.has_passed(work.event); });
  if (!is_collective) return host_.run(request, rest);
  if (needs_root_copy(request)) {
    if (work.copy_stream == nullptr) work.copy_stream = work.gpu.new_stream();
    enqueue_root_copy(request, work.copy_stream.get());
    work.gpu.synchronize(work.event, work.copy_stream.get());
  }
  submit_directly(instance_, agreed, nullptr, execution.timeout_ns);
}

// Returns when the result is on the GPU.
void StagedExecutor::run_through_host(const Request& request, Execution execution) {
  const auto& work = static_cast<const GpuWork&>(*execution.device_work);
  const Gpu& gpu = work.gpu;
  const Chunks chunks(request, instance_.topology().size());
  StagingLease staging(gpu);
  void* stream = staging->stream.get();
  const auto await = [&](const Gpu::Owned& event) {
    poll_until(failure_, [&] { return gpu.has_passed(event); });
  };
  const auto fetch = [&](std::size_t chunk) {
    std::byte* slot = StagingBuffers::slot(staging->pinned, chunk);
    chunks.for_each_input(chunk, [&](ConstBuffer part, std::size_t offset) {
      gpu.copy(slot + offset, part.data(), part.size_bytes(), stream);
    });
    gpu.record(staging->event(chunk), stream);
  };

  gpu.order(work.event, stream);
  fetch(0);
  for (std::size_t chunk = 0; chunk < chunks.count(); ++chunk) {
    if (chunk + 1 < chunks.count()) fetch(chunk + 1);
    await(staging->event(chunk));
    std::byte* slot = StagingBuffers::slot(staging->pinned, chunk);
    host_.run(chunks.request(chunk, slot, {}), execution);
    execution.compares = false;  // The first chunk had the signature of the whole call.
    chunks.for_each_output(chunk, [&](Buffer to, std::size_t offset) {
      gpu.copy(to.data(), slot + offset, to.size_bytes(), stream);
    });
  }
  gpu.record(staging->event(0), stream);
  await(staging->event(0));
}

}  // namespace cohort::detail
