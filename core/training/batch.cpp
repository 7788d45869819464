#include "training/batch.hpp"

#include <algorithm>
#include <numeric>

#include "device/gpu.hpp"
#include "group/access.hpp"
#include "kernels/kernels.hpp"
#include "training/gradient_math.hpp"

namespace cohort::detail {
namespace {

// Copies between host and device memory, and waits for the copy.
void copy_now(const Gpu& gpu, void* to, const void* from, std::size_t bytes, void* stream) {
  gpu.copy(to, from, bytes, stream);
  gpu.synchronize(gpu.new_event(), stream);
}

// Core scales only floating-point numbers, so integers on a GPU make a trip to the host.
void divide_integers(Buffer sums, int divisor, void* stream) {
  if (sums.count() == 0) return;
  if (sums.device() == Device{}) return kernels().divide(sums, divisor);
  const Gpu gpu(sums.device().index);
  const Gpu::Owned pinned = gpu.new_pinned_memory(sums.size_bytes());
  copy_now(gpu, pinned.get(), sums.data(), sums.size_bytes(), stream);
  kernels().divide({pinned.get(), sums.count(), sums.type()}, divisor);
  copy_now(gpu, sums.data(), pinned.get(), sums.size_bytes(), stream);
}

void reduce(const Communicator& comm, const std::vector<const Submission*>& batch, int divisor) {
  const Submission& first = *batch.front();
  const TensorSignature& signature = first.signature;
  Reduction op(signature.op, signature.prescale, signature.postscale);
  const bool divides_here = signature.op == Op::avg && divisor != comm.get_world_size() &&
                            signature.type != DataType::boolean;
  if (divides_here) {
    op.op = Op::sum;
    if (is_floating(signature.type)) op.postscale /= divisor;
  }

  std::vector<Buffer> buffers;
  buffers.reserve(batch.size());
  for (const Submission* member : batch) {
    buffers.push_back(member->out);
    // The call is ordered after one stream only.
    if (signature.on_device && member->options.stream != first.options.stream) {
      const Gpu gpu(member->out.device().index);
      gpu.synchronize(gpu.new_event(), member->options.stream);
    }
  }
  if (signature.on_device) {
    comm.all_reduce_list_async(buffers, op, first.options).wait();
  } else if (buffers.size() == 1) {
    comm.all_reduce(first.out, op, first.options);
  } else {
    comm.all_reduce_list(buffers, op, first.options);
  }
  if (divides_here && !is_floating(signature.type)) {
    for (const Buffer& buffer : buffers) divide_integers(buffer, divisor, first.options.stream);
  }
}

}  // namespace

void run_batch(const Communicator& comm, const std::vector<const Submission*>& batch, int divisor) {
  const Submission& task = *batch.front();
  const TensorSignature& signature = task.signature;
  if (signature.operation == Operation::all_reduce) return reduce(comm, batch, divisor);
  if (signature.operation == Operation::all_gather_v) {
    const std::vector<std::size_t> counts = comm.all_gather_value(task.in.count(), task.options);
    const Buffer out = task.resize(std::reduce(counts.begin(), counts.end()));
    return comm.all_gather_v(task.in, out, counts, task.options);
  }
  Group& group = Access::group(comm);
  Request request{signature.operation, task.options, task.in, task.out, {}, signature.root};
  // A blocking call on device memory may only enqueue, which is too early to report it done.
  if (signature.on_device) return group.call_async(request)->wait();
  group.call(Request(request));
}

void run_batch_without_data(const Communicator& comm, const std::vector<TensorSignature>& batch,
                            int divisor, const CallOptions& options) {
  const TensorSignature& signature = batch.front();
  std::vector<std::byte> memory;
  const auto resize = [&](std::size_t count) {
    memory.resize(count * size_of(signature.type));
    return Buffer(memory.data(), count, signature.type);
  };
  std::size_t total = 0;
  for (const TensorSignature& member : batch) total += member.count;
  Buffer all = resize(total);
  if (signature.operation == Operation::all_reduce) {
    Op op = signature.op;
    // A negative prescale turns the one infinity into the other.
    if (signature.prescale < 0 && (op == Op::min || op == Op::max))
      op = op == Op::min ? Op::max : Op::min;
    // The average of bools is true if all are, so a rank that does not count must say true.
    if (signature.type == DataType::boolean && op == Op::avg && divisor != comm.get_world_size())
      op = Op::min;
    fill_with_identity(all, op);
  }
  Gpu::Owned on_device;
  if (signature.on_device) {
    const Device device = comm.device();
    if (device == Device{}) throw Error("a rank that joins needs select_device() for GPU tensors");
    const Gpu gpu(device.index);
    on_device = gpu.new_memory(std::max<std::size_t>(memory.size(), 1));
    const Gpu::Owned pinned = gpu.new_pinned_memory(std::max<std::size_t>(memory.size(), 1));
    std::ranges::copy(memory, static_cast<std::byte*>(pinned.get()));
    copy_now(gpu, on_device.get(), pinned.get(), memory.size(), options.stream);
    all = Buffer(on_device.get(), total, signature.type, device);
  }

  std::vector<Submission> neutral;
  std::vector<const Submission*> members;
  neutral.reserve(batch.size());
  std::size_t first = 0;
  for (const TensorSignature& member : batch) {
    const Buffer slice = all.slice(first, member.count);
    neutral.push_back({{{}, member}, slice, slice, resize, options});
    members.push_back(&neutral.back());
    first += member.count;
  }
  run_batch(comm, members, divisor);
}

}  // namespace cohort::detail
