#include "training/batch.hpp"

#include <algorithm>
#include <numeric>

#include "group/access.hpp"
#include "kernels/kernels.hpp"
#include "training/gradient_math.hpp"

namespace cohort::detail {
namespace {

DeviceRuntime runtime_of(const Communicator& comm, Device device) {
  return {Access::group(comm).job().accelerator(), device};
}

// Core scales only floating-point numbers, so integers on a device make a trip to the host.
void divide_integers(const Communicator& comm, Buffer sums, int divisor, void* stream) {
  if (sums.count() == 0) return;
  if (sums.device() == Device{}) return kernels().divide(sums, divisor);
  const DeviceRuntime runtime = runtime_of(comm, sums.device());
  const DeviceRuntime::Owned pinned = runtime.new_pinned_memory(sums.size_bytes());
  const DeviceRuntime::Owned event = runtime.new_event();
  runtime.copy_to_host(pinned.get(), sums.data(), sums.size_bytes(), stream);
  runtime.synchronize(event, stream);
  kernels().divide({pinned.get(), sums.count(), sums.type()}, divisor);
  runtime.copy_to_device(sums.data(), pinned.get(), sums.size_bytes(), stream);
  runtime.synchronize(event, stream);
}

// Returns the call if it is still running on a device.
PendingCall::Ptr reduce(const Communicator& comm, const std::vector<const Submission*>& batch,
                        int divisor, const CallOptions& options) {
  const TensorSignature& signature = batch.front()->signature;
  Reduction op(signature.op, signature.prescale, signature.postscale);
  const bool divides_here = signature.op == Op::avg && divisor != comm.get_world_size() &&
                            signature.type != DataType::boolean;
  if (divides_here) {
    op.op = Op::sum;
    if (is_floating(signature.type)) op.postscale /= divisor;
  }
  const bool divides_integers = divides_here && !is_floating(signature.type);

  std::vector<Buffer> buffers;
  buffers.reserve(batch.size());
  for (const Submission* member : batch) buffers.push_back(member->out);
  if (signature.on_device) {
    Work work = comm.all_reduce_list_async(buffers, op, options);
    if (!divides_integers) return Access::take(work);
    work.wait();
  } else if (buffers.size() == 1) {
    comm.all_reduce(buffers.front(), op, options);
  } else {
    comm.all_reduce_list(buffers, op, options);
  }
  if (divides_integers) {
    for (const Buffer& buffer : buffers) divide_integers(comm, buffer, divisor, options.stream);
  }
  return nullptr;
}

PendingCall::Ptr move_data(const Communicator& comm, const Submission& task,
                           const CallOptions& options) {
  const TensorSignature& signature = task.signature;
  if (signature.operation == Operation::all_gather_v) {
    const std::vector<std::size_t> counts = comm.all_gather_value(task.in.count(), options);
    const Buffer out = task.resize(std::reduce(counts.begin(), counts.end()));
    comm.all_gather_v(task.in, out, counts, options);
    return nullptr;
  }
  Group& group = Access::group(comm);
  Request request{signature.operation, options, task.in, task.out, {}, signature.root};
  if (signature.on_device) return group.call_async(request);
  group.call(Request(request));
  return nullptr;
}

class ShareOfCall final : public DeviceWork {
 public:
  explicit ShareOfCall(std::shared_ptr<PendingCall> call) : call_(std::move(call)) {}

  void wait() override { call_->device_work->wait(); }
  bool done() override { return call_->done(); }
  void order_stream(void* stream) override { call_->device_work->order_stream(stream); }

 private:
  void release() noexcept override { delete this; }

  std::shared_ptr<PendingCall> call_;
};

}  // namespace

DeviceWork::Ptr share_of(std::shared_ptr<PendingCall> call) {
  return DeviceWork::Ptr(new ShareOfCall(std::move(call)));
}

void* BatchRunner::stream_on(const DeviceRuntime& runtime) {
  if (runtime_ != runtime) {
    stream_ = runtime.new_stream();
    runtime_ = runtime;
  }
  return stream_.get();
}

std::shared_ptr<PendingCall> BatchRunner::run(const Communicator& comm,
                                              const std::vector<const Submission*>& batch,
                                              int divisor) {
  const Submission& first = *batch.front();
  CallOptions options = first.options;
  if (first.signature.on_device) {
    const DeviceRuntime runtime =
        runtime_of(comm, first.out.device() != Device{} ? first.out.device() : first.in.device());
    options.stream = stream_on(runtime);
    for (const Submission* member : batch) {
      if (member->is_ready != nullptr) runtime.order(*member->is_ready, options.stream);
    }
  }
  PendingCall::Ptr call = first.signature.operation == Operation::all_reduce
                              ? reduce(comm, batch, divisor, options)
                              : move_data(comm, first, options);
  // This waits for the call only if it passes through the host.
  if (call != nullptr) call->order_stream(options.stream);
  return call;
}

void BatchRunner::run_without_data(const Communicator& comm,
                                   const std::vector<TensorSignature>& batch, int divisor,
                                   const CallOptions& options) {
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
  DeviceRuntime::Owned on_device;
  DeviceRuntime::Owned pinned;
  if (signature.on_device) {
    const Device device = comm.device();
    if (device == Device{})
      throw Error("a rank that joins needs select_device() for tensors on a device");
    const DeviceRuntime runtime = runtime_of(comm, device);
    on_device = runtime.new_memory(memory.size());
    pinned = runtime.new_pinned_memory(memory.size());
    std::ranges::copy(memory, static_cast<std::byte*>(pinned.get()));
    runtime.copy_to_device(on_device.get(), pinned.get(), memory.size(), stream_on(runtime));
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
  if (const auto call = run(comm, members, divisor)) call->wait();
}

}  // namespace cohort::detail
