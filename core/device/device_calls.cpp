#include "device/device_calls.hpp"

#include <fmt/format.h>

#include "cohort/device.hpp"
#include "cohort/world.hpp"
#include "device/direct.hpp"
#include "device/patience.hpp"
#include "device/staging.hpp"
#include "group/access.hpp"
#include "os/text.hpp"

namespace cohort {

Device select_device() {
  detail::Job& job = detail::Access::group(detail::current()).job();
  // Outside a scope, this refuses a process that a launcher has made one rank of several.
  job.check();
  job.device = detail::Gpu::select(job.local_rank).device();
  return job.device;
}

namespace detail {
namespace {

// cudaStreamPerThread. It means another stream on every thread, such as those that NCCL launches
// from.
bool is_per_thread(void* stream) { return reinterpret_cast<std::uintptr_t>(stream) == 2; }

// The last collective that this process has enqueued, on any communicator. NCCL can deadlock unless
// each GPU runs them one after another.
struct LaunchOrder {
  std::mutex mutex;
  Backlog* backlog = nullptr;
  Backlog::Place place;
  void* stream = nullptr;
};

LaunchOrder& launch_order() {
  static auto* const order = new LaunchOrder;
  return *order;
}

}  // namespace

// A call that does not run on the caller's stream, but after the point that `ready` marks in it.
// These are reused.
class DeviceWork final : public Completion {
 public:
  DeviceWork(DeviceCalls& calls, const Gpu& on) : gpu(on), calls_(calls) {}

  void wait() override {
    if (queued != nullptr) queued->wait();
    if (place.channel != nullptr) calls_.backlog_->wait(place);
    if (ends_with_ready) poll_until(calls_.job_, [&] { return gpu.has_passed(ready); });
    if (partner != nullptr) partner->wait();
  }

  bool done() override {
    if (queued != nullptr && !queued->done()) return false;
    const bool finished = (place.channel == nullptr || calls_.backlog_->is_done(place)) &&
                          (!ends_with_ready || gpu.has_passed(ready));
    return (finished || calls_.job_.has_failed()) && (partner == nullptr || partner->done());
  }

  void order_stream(void* stream) override {
    if (queued != nullptr) queued->wait();
    if (calls_.job_.has_failed()) return wait();
    if (place.channel != nullptr) calls_.backlog_->order(place, stream);
    if (ends_with_ready) gpu.order(ready, stream);
    if (partner != nullptr) partner->order_stream(stream);
  }

  Job& job() noexcept override { return calls_.job_; }

  void release() noexcept override {
    if (partner != nullptr) std::exchange(partner, nullptr)->release();
    if (queued != nullptr) {
      // A failure can have cut the wait short, with the lane still at work. It has been thrown.
      try {
        queued->wait();
      } catch (...) {  // NOLINT(bugprone-empty-catch)
      }
      std::exchange(queued, nullptr)->release();
    }
    place = {};
    ends_with_ready = false;
    // Dropping the owner may destroy this object.
    const std::shared_ptr<void> last = std::move(owner);
    calls_.recycle(this);
  }

  Gpu gpu;
  Gpu::Owned ready = gpu.new_event();
  Gpu::Owned copier;  // A stream, made when it is first needed.
  bool ends_with_ready = false;
  Completion* queued = nullptr;  // Its task, if it went to a lane's thread.
  Backlog::Place place;          // Set if it was enqueued.
  DeviceWork* partner = nullptr;
  std::shared_ptr<void> owner;

 private:
  DeviceCalls& calls_;
};

namespace {

struct Release {
  void operator()(DeviceWork* work) const noexcept { work->release(); }
};
using HeldWork = std::unique_ptr<DeviceWork, Release>;

}  // namespace

DeviceCalls::DeviceCalls(const Transport& transport, Engine& engine)
    : transport_(transport),
      engine_(engine),
      job_(transport.job()),
      stream_ordered_(transport.has(COHORT_STREAM_ORDERED)) {
  if (!stream_ordered_) return;
  const Gpu gpu(transport.capabilities().device);
  backlog_.emplace(transport);
  if (!transport.topology().is_world()) return;
  job_.device = gpu.device();
  reserve_staging(gpu);
}

DeviceCalls::~DeviceCalls() = default;

void DeviceCalls::admit(Request& request) const {
  request.signature.flags |= on_device_flag;
  const Device device = request.in.device();
  try {
    if (device.kind != Device::Kind::cuda) throw Error("the buffer's kind of device is unknown");
    if (stream_ordered_ && device.index != transport_.capabilities().device) {
      throw Error(fmt::format("the buffer is on GPU {}, but this rank's is GPU {}", device.index,
                              transport_.capabilities().device));
    }
    const Gpu gpu(device.index);
    gpu.check_stream(request.options.stream);
    if (!job_.settings.checks) return;
    const auto check = [&](ConstBuffer buffer) {
      if (buffer.count() != 0) gpu.check_memory(buffer.data());
    };
    check(request.in);
    if (request.out.data() != request.in.data()) check(request.out);
    for (const Buffer& buffer : request.list) check(buffer);
  } catch (const Error&) {
    throw Error(fmt::format("{} at {}: {}", describe_call(request.signature).name,
                            name_place(request.options.file, request.options.line),
                            text_of(std::current_exception())));
  }
}

bool DeviceCalls::only_enqueues(const Request& request) const {
  return stream_ordered_ && is_on_device(request) && can_submit_directly(transport_, request);
}

DeviceWork* DeviceCalls::new_work(Request& request) {
  const Gpu gpu(request.in.device().index);
  std::unique_lock lock(mutex_);
  const auto fits = [&](DeviceWork* work) { return work->gpu.device() == gpu.device(); };
  auto found = std::find_if(spare_.rbegin(), spare_.rend(), fits);
  if (found == spare_.rend()) {
    spare_.push_back(works_.emplace_back(std::make_unique<DeviceWork>(*this, gpu)).get());
    spare_.reserve(works_.capacity());
    found = spare_.rbegin();
  }
  HeldWork work(std::exchange(*found, spare_.back()));
  spare_.pop_back();
  lock.unlock();
  gpu.record(work->ready, request.options.stream);
  return request.device_work = work.release();
}

void DeviceCalls::recycle(DeviceWork* work) noexcept {
  const std::lock_guard lock(mutex_);
  spare_.push_back(work);
}

void DeviceCalls::call(Lane& lane, Request& request) {
  if (only_enqueues(request) && !is_per_thread(request.options.stream)) return lane.run(request);
  const HeldWork work(new_work(request));
  lane.run(request);
  work->order_stream(request.options.stream);
}

Work DeviceCalls::call_async(Lane& lane, Request& request, std::shared_ptr<void> owner) {
  HeldWork work(new_work(request));
  work->owner = std::move(owner);
  // The lanes' threads would race for their places in the launch order.
  if (only_enqueues(request) && request.operation < Operation::send) {
    lane.run(request);
  } else {
    work->queued = lane.enqueue(request, nullptr);
  }
  return work.release()->handle();
}

Work DeviceCalls::send_recv(Lane* sending, Request& send, Lane* receiving, Request& recv,
                            bool blocking, std::shared_ptr<void> owner) {
  void* stream = send.options.stream;
  if (sending == nullptr) {
    admit(send);
    admit(recv);
    Gpu(send.in.device().index).copy(recv.out.data(), send.in.data(), send.in.size_bytes(), stream);
  }
  HeldWork work(new_work(recv));
  work->owner = std::move(owner);
  if (sending == nullptr) {
    work->ends_with_ready = true;
  } else {
    work->partner = new_work(send);
    work->partner->queued = sending->enqueue(send, nullptr);
    work->queued = receiving->enqueue(recv, nullptr);
  }
  if (!blocking) return work.release()->handle();
  stream_ordered_ ? work->order_stream(stream) : work->wait();
  return {};
}

void DeviceCalls::perform(Recorder& channel, Request& request, std::int64_t timeout_ns) {
  if (only_enqueues(request)) return enqueue(channel, request, timeout_ns);
  bool compare = job_.settings.checks;
  if (stream_ordered_ && request.operation < Operation::send) {
    backlog_->agree(channel, request);
    compare = false;
  }
  if (is_on_device(request)) {
    run_blocking(request, compare, timeout_ns);
  } else if (request.operation < Operation::send) {
    engine_.run(request, compare, timeout_ns);
  } else {
    engine_.transfer(request, compare, timeout_ns);
  }
}

void DeviceCalls::run_blocking(Request request, bool compare, std::int64_t timeout_ns) {
  DeviceWork& work = *request.device_work;
  const bool is_collective = request.operation < Operation::send;
  const bool takes_pointers = !stream_ordered_ && transport_.has(COHORT_TAKES_CUDA_MEMORY);
  if (takes_pointers && is_collective) {
    request.block = engine_.agree(request, std::exchange(compare, false), timeout_ns);
  }
  if (!takes_pointers || (is_collective && !can_submit_directly(transport_, request))) {
    return stage_to_host(engine_, transport_, request, work.ready, compare, timeout_ns);
  }
  // The backend knows nothing of streams.
  poll_until(job_, [&] { return work.gpu.has_passed(work.ready); });
  if (!is_collective) return engine_.transfer(request, compare, timeout_ns);
  if (request.operation == Operation::broadcast && request.in.count() != 0 &&
      request.in.data() != request.out.data()) {
    if (work.copier == nullptr) work.copier = work.gpu.new_stream();
    copy_to_output(request, work.copier.get());
    work.gpu.synchronize(work.ready, work.copier.get());
  }
  submit_directly(transport_, request, nullptr, timeout_ns);
}

void* DeviceCalls::side_stream(const Recorder& channel) {
  const std::lock_guard lock(mutex_);
  Gpu::Owned& stream = side_streams_[&channel];
  if (stream == nullptr) stream = Gpu(transport_.capabilities().device).new_stream();
  return stream.get();
}

void DeviceCalls::enqueue(Recorder& channel, const Request& request, std::int64_t timeout_ns) {
  DeviceWork* work = request.device_work;
  void* stream = work != nullptr ? side_stream(channel) : request.options.stream;
  if (work != nullptr) work->gpu.order(work->ready, stream);
  const Backlog::Place place = backlog_->add(channel, request);
  if (request.operation >= Operation::send) {
    if (job_.settings.checks) engine_.compare_envelopes(request, timeout_ns);
    backlog_->launched(place, submit_directly(transport_, request, stream, timeout_ns));
  } else {
    LaunchOrder& order = launch_order();
    const std::lock_guard lock(order.mutex);
    if (order.backlog != nullptr && order.stream != stream)
      order.backlog->order(order.place, stream);
    copy_to_output(request, stream);
    void* handle = submit_directly(transport_, request, stream, timeout_ns);
    backlog_->launched(place, handle);
    if (handle != nullptr)
      std::tie(order.backlog, order.place, order.stream) = std::tuple(&*backlog_, place, stream);
  }
  if (work != nullptr) work->place = place;
}

void DeviceCalls::close() noexcept {
  if (!stream_ordered_) return;
  backlog_->close();
  LaunchOrder& order = launch_order();
  const std::lock_guard lock(order.mutex);
  if (order.backlog == &*backlog_) order.backlog = nullptr;
}

}  // namespace detail
}  // namespace cohort
