#include "device/staging_transport.hpp"

#include <cstring>

#include "device/chunks.hpp"
#include "device/polling.hpp"
#include "device/staging_buffers.hpp"

namespace cohort::detail {
namespace {

Request request_of(const cohort_call& call, int ranks) {
  const auto view = [](const cohort_buffer& buffer) {
    return Buffer(buffer.data, buffer.count, static_cast<DataType>(buffer.type));
  };
  const auto counts = [&](const std::uint64_t* first) {
    return first != nullptr ? Counts(first, ranks) : Counts();
  };
  return {.operation = static_cast<Operation>(call.operation),
          .options = {},
          .in = view(call.input),
          .out = view(call.output),
          .in_counts = counts(call.input_counts),
          .out_counts = counts(call.output_counts),
          .block = call.block_count};
}

}  // namespace

std::unique_ptr<StagingTransport> StagingTransport::make_if_needed(
    const BackendInstance& instance) {
  if (!instance.capabilities().has(COHORT_STREAM_ORDERED)) return nullptr;
  return std::make_unique<StagingTransport>(instance);
}

StagingTransport::StagingTransport(const BackendInstance& instance)
    : Transport(instance.topology()), instance_(instance) {
  capabilities_ = instance.capabilities();
  // An exchange may receive less than its buffer holds, so it cannot be cut into chunks.
  capabilities_.operations &= ~(std::uint64_t{1} << COHORT_EXCHANGE);
  // A GPU library treats NaN and averages in its own way. Host buffers get cohort's arithmetic.
  for (unsigned type = COHORT_FLOAT16; type <= COHORT_FLOAT64; ++type) {
    capabilities_.reductions[type] &= 1U << COHORT_SUM | 1U << COHORT_PRODUCT;
  }
  if (!topology_.is_world()) return;
  // Allocating these later may have to wait for the GPU, on which a receive could be pending.
  const Gpu gpu(capabilities_.device);
  StagingLease first(gpu);
  StagingLease second(gpu);
  first->add_device_memory();
  second->add_device_memory();
}

void StagingTransport::submit(const cohort_call& call) const {
  const Gpu gpu(capabilities_.device);
  const Request whole = request_of(call, topology_.size());
  const Chunks chunks(whole, topology_.size());
  const bool only_reads = call.operation == COHORT_BROADCAST && call.root == topology_.rank;
  StagingLease staging(gpu);
  staging->add_device_memory();
  void* stream = staging->stream.get();

  const auto launch = [&](std::size_t chunk) {
    std::byte* pinned = StagingBuffers::slot(staging->pinned, chunk);
    std::byte* on_device = StagingBuffers::slot(staging->on_device, chunk);
    const Request part = chunks.request(chunk, on_device, gpu.device());
    if (call.operation != COHORT_BROADCAST || only_reads) {
      chunks.for_each_input(chunk, [&](ConstBuffer from, std::size_t offset) {
        std::memcpy(pinned + offset, from.data(), from.size_bytes());
      });
      gpu.copy(on_device, pinned, part.in.size_bytes(), stream);
    }
    cohort_call staged = call;
    const cohort_call buffers = make_call(call.operation, part.in, part.out, part.block);
    staged.input = buffers.input;
    staged.output = buffers.output;
    staged.block_count = buffers.block_count;
    if (call.input_counts != nullptr) staged.input_counts = part.in_counts.data();
    if (call.output_counts != nullptr) staged.output_counts = part.out_counts.data();
    staged.stream = stream;
    instance_.submit(staged);
    const auto output = static_cast<std::byte*>(part.out.data()) - on_device;
    if (!only_reads) gpu.copy(pinned + output, part.out.data(), part.out.size_bytes(), stream);
    gpu.record(staging->event(chunk), stream);
  };
  const auto collect = [&](std::size_t chunk) {
    poll_until(instance_.failure(), [&] {
      // In this order, because an abort also lets the event pass.
      const bool passed = gpu.has_passed(staging->event(chunk));
      instance_.check_background_errors();
      return passed;
    });
    if (only_reads) return;
    chunks.for_each_output(chunk, [&](Buffer to, std::size_t offset) {
      std::memcpy(to.data(), StagingBuffers::slot(staging->pinned, chunk) + offset,
                  to.size_bytes());
    });
  };

  launch(0);
  for (std::size_t chunk = 0; chunk < chunks.count(); ++chunk) {
    if (chunk + 1 < chunks.count()) launch(chunk + 1);
    collect(chunk);
  }
}

}  // namespace cohort::detail
