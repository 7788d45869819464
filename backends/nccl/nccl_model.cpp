// The nccl backend's instances: how each gets its communicator, enqueues calls, and ends.
#include "backends/nccl/nccl_model.hpp"

#include <algorithm>
#include <chrono>
#include <stdexcept>
#include <string>
#include <vector>

#include "backends/cuda/runtime.hpp"
#include "backends/nccl/links.hpp"
#include "backends/nccl/memory.hpp"
#include "backends/nccl/operations.hpp"
#include "backends/nccl/placement.hpp"
#include "backends/nccl/settings.hpp"
#include "backends/nccl/teardown.hpp"

namespace cohort::nccl {
namespace {

void warn_of_graphs(const Host& host, Unfinished left) {
  if (left == Unfinished::nothing) return;
  const std::string cause =
      left == Unfinished::held_by_own_graphs
          ? "a CUDA graph with calls of this scope is still alive"
          : "NCCL is slow to end, perhaps because another rank keeps a CUDA graph alive";
  host.log(COHORT_LOG_WARNING, cause +
                                   "; NCCL keeps its memory until that graph is destroyed, so "
                                   "destroy graphs before the scope ends");
}

// A group that only its members make has no parent either, but comes while its world lives.
std::shared_ptr<void> mark_world_if_first() {
  static std::mutex mutex;
  static std::weak_ptr<void> world;
  const std::lock_guard lock(mutex);
  if (!world.expired()) return nullptr;
  auto mark = std::make_shared<char>();
  world = mark;
  return mark;
}

}  // namespace

NcclModel::NcclModel(const Host& host) : host_(host) {
  if (host.parent() == nullptr) {
    world_mark_ = mark_world_if_first();
    connect();
  } else {
    join_group(*static_cast<const NcclModel*>(host.parent()));
  }
}

void NcclModel::connect() {
  const Settings settings(host_);
  const int device = host_.device_among(cuda::count_devices());
  cuda::check(cudaSetDevice(device), "cudaSetDevice");
  check_placement(host_, device);
  groups_share_ = settings.groups_share();
  membership_ = Family::connect(host_, device, settings.config());
}

// A group that repeats its parent can use the same communicator, because core keeps the calls of
// all instances in one order. It has all of the parent's ranks, so none of them skips it.
void NcclModel::join_group(const NcclModel& parent) {
  groups_share_ = parent.groups_share_;
  const bool repeats_parent =
      get_world_size() == parent.get_world_size() && std::ranges::is_sorted(host_.parent_ranks());
  const auto& [family, comm] = parent.membership_;
  membership_ = groups_share_ && repeats_parent ? family->share(comm) : family->split(host_, *comm);
}

void NcclModel::skip_group() { membership_.family->skip_split(host_, *membership_.comm); }

NcclModel::~NcclModel() {
  if (!is_finalized_) membership_.family->drop(*membership_.comm);
  // Core ends the process if an abort hangs here.
  if (world_mark_)
    warn_of_graphs(host_, wait_for_teardowns(std::chrono::nanoseconds::max(), [] {}));
  for (cudaEvent_t event : spare_events_) static_cast<void>(cudaEventDestroy(event));
}

cohort_plugin NcclModel::make_table() noexcept {
  static constexpr auto model_of = [](void* instance) -> NcclModel& {
    return static_cast<NcclModel&>(detail::model_of(instance));
  };
  cohort_plugin table = make_plugin<NcclModel>("nccl");
  table.submit = [](void* instance, const cohort_call* call, void** request, cohort_text* error) {
    return detail::guarded(error, [&] {
      NcclModel& model = model_of(instance);
      if (request == nullptr) model.count_capture(call->stream);
      model.enqueue(Call(*call));
      if (request != nullptr) *request = model.request_for(Call(*call));
    });
  };
  table.submit_batch = [](void* instance, const cohort_call* const* calls, std::size_t count,
                          void** request, cohort_text* error) {
    const int status = detail::guarded(error, [&] {
      if (request == nullptr) model_of(instance).count_capture(calls[0]->stream);
    });
    if (status != COHORT_PLUGIN_OK) return status;
    return detail::submit_batch(instance, calls, count, request, error);
  };
  return table;
}

void NcclModel::capabilities(cohort_capabilities& capabilities) const {
  capabilities.flags =
      COHORT_TAKES_CUDA_MEMORY | COHORT_STREAM_ORDERED | COHORT_SCALES_SUMS | COHORT_JOINS_GRAPHS;
  capabilities.device = membership_.family->device();
}

bool NcclModel::reduces(DataType type, Op op) const { return has_reduction(type, op); }

void NcclModel::count_capture(void* stream) const {
  cuda::use_device(membership_.family->device());
  membership_.comm->graphs->add_capture_of(static_cast<cudaStream_t>(stream));
}

void NcclModel::submit_batch(std::span<const Call> calls) {
  const std::vector<int> new_peers = membership_.comm->links.add(calls);
  if (new_peers.empty()) return launch(calls, {});
  // A group connects for its transfers first, but runs its collectives first. A peer that makes
  // the calls one by one could not follow both orders.
  std::vector<Call> collectives;
  std::vector<Call> transfers;
  for (const Call& call : calls) (is_transfer(call) ? transfers : collectives).push_back(call);
  if (!collectives.empty()) launch(collectives, {});
  launch(transfers, new_peers);
}

// NCCL may launch from a thread of its own, so core never passes cudaStreamPerThread here.
void NcclModel::launch(std::span<const Call> calls, std::span<const int> new_peers) {
  auto* const stream = static_cast<cudaStream_t>(calls.front().stream());
  const bool as_group = calls.size() > 1 || !is_one_nccl_call(calls.front());
  membership_.family->enqueue(host_, *membership_.comm, as_group, [&](ncclComm_t comm) {
    const Target target{comm, stream, get_rank(), get_world_size()};
    for (const int peer : new_peers) connect_both_ways(peer, target);
    ncclResult_t result = ncclSuccess;
    for (const Call& call : calls) result = issue(call, target);
    return result;
  });
}

std::shared_ptr<void> NcclModel::allocate_device(std::size_t bytes) {
  return allocate_registered(membership_, bytes);
}

void NcclModel::poll() { membership_.family->poll(*membership_.comm); }

void* NcclModel::request_for(const Call& call) {
  cudaEvent_t event = nullptr;
  if (const std::lock_guard lock(events_mutex_); !spare_events_.empty()) {
    event = spare_events_.back();
    spare_events_.pop_back();
  }
  if (event == nullptr) event = cuda::create_event();
  const cudaError_t recorded = cudaEventRecord(event, static_cast<cudaStream_t>(call.stream()));
  if (recorded != cudaSuccess) request_free(event);
  cuda::check(recorded, "cudaEventRecord");
  return event;
}

bool NcclModel::request_test(void* request) {
  cuda::use_device(membership_.family->device());
  return cuda::is_complete(static_cast<cudaEvent_t>(request));
}

void NcclModel::request_order(void* request, void* stream) {
  cuda::use_device(membership_.family->device());
  cuda::order_after(static_cast<cudaStream_t>(stream), static_cast<cudaEvent_t>(request));
}

void NcclModel::request_free(void* request) noexcept {
  const std::lock_guard lock(events_mutex_);
  spare_events_.push_back(static_cast<cudaEvent_t>(request));
}

void NcclModel::finalize() {
  is_finalized_ = true;
  membership_.family->close(host_, *membership_.comm);
  if (!world_mark_) return;
  // The world is finalized last and on all ranks together, so it can wait for every teardown.
  const Unfinished left = wait_for_teardowns(host_.timeout(), [&] { host_.check_job(); });
  if (left == Unfinished::timed_out) throw std::runtime_error("ncclCommDestroy timed out");
  warn_of_graphs(host_, left);
}

void NcclModel::abort() noexcept { membership_.family->abort(); }

}  // namespace cohort::nccl
