#include "device/stream_executor.hpp"

#include <algorithm>
#include <optional>

#include "device/direct.hpp"
#include "device/polling.hpp"
#include "device/staging_buffers.hpp"

namespace cohort::detail {

StreamExecutor::StreamExecutor(const BackendInstance& instance, HostCompanion& companion,
                               Watchdog& watchdog, LaunchOrder& order, HostExecutor& host,
                               StagedExecutor& staged)
    : instance_(instance),
      companion_(companion),
      capabilities_(instance.capabilities()),
      topology_(instance.topology()),
      runtime_(
          instance.backend().facts.accelerator,
          DeviceRuntime::device_at(instance.backend().facts.accelerator, capabilities_.device)),
      host_(host),
      staged_(staged),
      backlog_(instance, companion, host, watchdog),
      order_(order) {}

Executor& StreamExecutor::fallback_for(const Request& request) {
  return request.is_on_device() ? static_cast<Executor&>(staged_) : host_;
}

bool StreamExecutor::is_direct(const Request& request) const {
  return request.is_on_device() && can_submit_directly(capabilities_, topology_.size(), request);
}

bool StreamExecutor::is_in_launch_order(const Request& request) const {
  return (request.traits().is_collective || capabilities_.takes_batches()) && is_direct(request);
}

bool StreamExecutor::may_capture(const Request& request) const {
  return capabilities_.has(COHORT_JOINS_GRAPHS) &&
         (request.traits().is_collective || capabilities_.takes_batches());
}

DeviceWork::Ptr StreamExecutor::accept(Request& request, bool is_blocking) {
  if (!is_direct(request)) return fallback_for(request).accept(request, is_blocking);
  const cohort_stream_facts stream = staged_.check_buffers(request, may_capture(request));
  // A backend may launch from a thread of its own, where a per-thread handle means another stream.
  const bool runs_on_callers_stream =
      is_blocking && stream.is_per_thread == 0 && stream.capture == 0;
  return runs_on_callers_stream ? nullptr : staged_.begin_work(request, stream.capture);
}

void StreamExecutor::accept_in_batch(Request& request) const {
  staged_.check_buffers(request, may_capture(request));
}

DeviceWork::Ptr StreamExecutor::copy_locally(Request& send, Request& recv) {
  return fallback_for(send).copy_locally(send, recv);
}

void StreamExecutor::run(const Request& request, const Execution& execution) {
  if (is_direct(request)) {
    const Request* const call = &request;
    return enqueue({&call, 1}, {&execution.recorder, 1}, execution);
  }
  backlog_.await_comparisons(*execution.recorder);
  if (request.operation == Operation::barrier && request.purpose == Purpose::plain)
    backlog_.await_collectives();
  if (request.traits().is_collective) return fallback_for(request).run(request, execution);

  const TransferEnd other = meet_other_end(companion_, request, nullptr);
  if (other.is_enqueued) return transfer_through_device(request, execution, other);
  Execution rest = execution;
  rest.compares = false;
  fallback_for(request).run(request, rest);
}

void StreamExecutor::enqueue(std::span<const Request* const> calls,
                             std::span<Recorder* const> queues, const Execution& execution) {
  auto* work = static_cast<StreamWork*>(execution.device_work);
  const bool is_ordered = calls.front()->traits().is_collective || capabilities_.takes_batches();
  std::unique_lock lock(order_.mutex, std::defer_lock);
  const Position unordered;
  if (is_ordered) {
    lock.lock();
    order_.count(member_, calls, positions_);
  }
  const Backlog::LaunchId launch = backlog_.add(
      calls, queues, is_ordered ? std::span<const Position>(positions_) : std::span(&unordered, 1));
  if (work != nullptr && work->capture.id != 0) {
    capture(calls, *queues.front(), *work, execution.timeout_ns);
    return backlog_.set_enqueued(launch, nullptr);
  }

  void* stream = calls.front()->options.stream;
  if (work != nullptr) {
    stream = side_stream(is_ordered ? nullptr : queues.front());
    runtime_.order(work->event, stream);
  }
  if (is_ordered) {
    order_.order_after_last(stream);
  } else {
    backlog_.order_stream(launch, stream);
  }
  for (const Request* call : calls) {
    if (needs_root_copy(*call)) enqueue_root_copy(runtime_, *call, stream);
  }
  void* handle = submit_directly(instance_, calls, stream, execution.timeout_ns, true);
  backlog_.set_enqueued(launch, handle);
  if (is_ordered && handle != nullptr) order_.set_last(backlog_, stream);
  if (work != nullptr) std::tie(work->backlog, work->launch) = std::tuple(&backlog_, launch);
}

// A graph cannot wait for work from outside it. So captured calls are ordered only among
// themselves, and the backend orders their replays with other calls.
void StreamExecutor::capture(std::span<const Request* const> calls, const Recorder& queue,
                             StreamWork& work, std::int64_t timeout_ns) {
  std::optional<ReplayWatch::Marker> marker;
  if (instance_.services().settings.checks && topology_.size() > 1)
    marker = backlog_.replays().marker_for(runtime_, queue, *calls.front(), queue.timeout());
  void* stream = work.capture.own_stream = order_.stream_for_capture(runtime_, work.capture.id);
  runtime_.order(work.event, stream);
  if (marker) marker->begin(runtime_, stream);
  for (const Request* call : calls) {
    if (needs_root_copy(*call)) enqueue_root_copy(runtime_, *call, stream);
  }
  submit_directly(instance_, calls, stream, timeout_ns, false);
  if (marker) marker->end(runtime_, stream);
  runtime_.record(work.event, stream);
}

// This end of a transfer is host memory, and the other end has been enqueued already.
void StreamExecutor::transfer_through_device(const Request& request, const Execution& execution,
                                             const TransferEnd& other) {
  const bool sends = request.operation == Operation::send;
  const bool is_ordered = capabilities_.takes_batches();
  const ConstBuffer message = as_bytes(sends ? request.in : request.out);
  StagingLease staging(runtime_);
  void* stream = staging->stream.get();
  const std::size_t chunk =
      is_ordered ? std::max<std::size_t>(message.count(), 1) : capabilities_.transfer_chunk_bytes();
  staging->reserve_on_device(chunk);

  Request part = request;
  const Request* const call = &part;
  for (std::size_t first = 0; first == 0 || first < message.count(); first += chunk) {
    const ConstBuffer on_host = clip(message, first, chunk);
    const Buffer on_device(staging->on_device.get(), on_host.count(), DataType::byte,
                           runtime_.device());
    part.in = sends ? on_device : on_device.slice(0, 0);
    part.out = sends ? on_device.slice(0, 0) : on_device;
    part.block = on_host.count();
    if (sends) staging->copy_through(on_host, on_device, instance_.failure());

    std::unique_lock lock(order_.mutex, std::defer_lock);
    if (is_ordered) {
      lock.lock();
      if (first == 0) order_.count(member_, {&call, 1}, positions_);
      if (first == 0 && execution.compares)
        require_same_position(request, positions_[0], other, topology_);
      order_.order_after_last(stream);
    }
    const Backlog::LaunchId launch = backlog_.add_unchecked(*execution.recorder);
    if (!is_ordered) backlog_.order_stream(launch, stream);
    void* handle = submit_directly(instance_, {&call, 1}, stream, execution.timeout_ns, true);
    backlog_.set_enqueued(launch, handle);
    if (is_ordered && handle != nullptr) order_.set_last(backlog_, stream);
    if (lock) lock.unlock();

    poll_until(instance_.failure(), [&] { return backlog_.is_done(launch); });
    if (sends) continue;
    staging->copy_through(on_device, as_bytes(request.out).slice(first, part.block),
                          instance_.failure());
  }
  staging->trim_on_device();
}

void* StreamExecutor::side_stream(const Recorder* queue) {
  const std::lock_guard lock(mutex_);
  DeviceRuntime::Owned& stream = side_streams_[queue];
  if (stream == nullptr) stream = runtime_.new_stream();
  return stream.get();
}

void StreamExecutor::close() noexcept {
  backlog_.close();
  const std::lock_guard lock(order_.mutex);
  order_.forget(member_, backlog_);
}

}  // namespace cohort::detail
