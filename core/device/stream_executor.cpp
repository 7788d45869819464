#include "device/stream_executor.hpp"

#include <fmt/format.h>

#include "cohort/codec.hpp"
#include "control/store_client.hpp"
#include "device/direct.hpp"
#include "host/transfer.hpp"

namespace cohort::detail {
namespace {

// cudaStreamPerThread. It means another stream on every thread, such as those that NCCL launches
// from.
bool is_per_thread(void* stream) { return reinterpret_cast<std::uintptr_t>(stream) == 2; }

// The last collective that this process has enqueued, on any communicator. The next one is ordered
// after it, since NCCL can deadlock unless each GPU runs collectives one after another.
struct LastCollective {
  std::mutex mutex;
  Backlog* backlog = nullptr;
  Backlog::CallId call;
  void* stream = nullptr;
};

LastCollective& last_collective() {
  static auto* const last = new LastCollective;
  return *last;
}

}  // namespace

Executor& StreamExecutor::fallback_for(const Request& request) {
  return request.is_on_device() ? static_cast<Executor&>(staged_) : host_;
}

bool StreamExecutor::only_enqueues(const Request& request) const {
  return request.is_on_device() && can_submit_directly(capabilities_, ranks_, request);
}

DeviceWork::Ptr StreamExecutor::accept(Request& request, bool is_blocking) {
  const bool runs_on_callers_stream =
      is_blocking && only_enqueues(request) && !is_per_thread(request.options.stream);
  if (!runs_on_callers_stream) return fallback_for(request).accept(request, is_blocking);
  staged_.check_buffers(request);
  return nullptr;
}

DeviceWork::Ptr StreamExecutor::copy_locally(Request& send, Request& recv) {
  return fallback_for(send).copy_locally(send, recv);
}

void StreamExecutor::run(const Request& request, const Execution& execution) {
  if (only_enqueues(request)) return enqueue(request, execution);
  if (request.traits().is_collective) {
    backlog_.compare_now(*execution.recorder, request);
  } else if (execution.compares) {
    compare_envelopes(request);
  }
  Execution rest = execution;
  rest.compares = false;
  fallback_for(request).run(request, rest);
}

void StreamExecutor::enqueue(const Request& request, const Execution& execution) {
  auto* work = static_cast<GpuWork*>(execution.device_work);
  void* stream = work != nullptr ? side_stream(execution.recorder) : request.options.stream;
  if (work != nullptr) work->gpu.order(work->event, stream);
  const Backlog::CallId call = backlog_.add(*execution.recorder, request);
  if (request.traits().is_collective) {
    LastCollective& last = last_collective();
    const std::lock_guard lock(last.mutex);
    if (last.backlog != nullptr && last.stream != stream)
      last.backlog->order_stream(last.call, stream);
    if (needs_root_copy(request)) enqueue_root_copy(request, stream);
    void* handle = submit_directly(instance_, request, stream, execution.timeout_ns);
    backlog_.set_enqueued(call, handle);
    if (handle != nullptr)
      std::tie(last.backlog, last.call, last.stream) = std::tuple(&backlog_, call, stream);
  } else {
    if (execution.compares) compare_envelopes(request);
    backlog_.set_enqueued(call, submit_directly(instance_, request, stream, execution.timeout_ns));
  }
  if (work != nullptr) std::tie(work->backlog, work->call) = std::tuple(&backlog_, call);
}

void StreamExecutor::compare_envelopes(const Request& request) const {
  const Topology& topology = instance_.topology();
  const StoreClient store(instance_.services().control);
  const bool sends = request.operation == Operation::send;
  const std::string key =
      fmt::format("{}/envelope/{}/{}/{}", topology.id, sends ? topology.rank : request.peer(),
                  sends ? request.peer() : topology.rank, request.signature.sequence);
  if (sends) return store.set(key, encode(envelope_of(request)));
  const auto sent = decode<Envelope>(store.get(key));
  store.erase(key);
  require_expected(sent, request, topology);
}

void* StreamExecutor::side_stream(const Recorder* queue) {
  const std::lock_guard lock(mutex_);
  Gpu::Owned& stream = side_streams_[queue];
  if (stream == nullptr) stream = Gpu(capabilities_.device).new_stream();
  return stream.get();
}

void StreamExecutor::close() noexcept {
  backlog_.close();
  LastCollective& last = last_collective();
  const std::lock_guard lock(last.mutex);
  if (last.backlog == &backlog_) last.backlog = nullptr;
}

}  // namespace cohort::detail
