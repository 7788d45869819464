// Answers core's calls: starting and ending a communicator, enqueueing, and requests.
#include "backends/opencl/opencl_model.hpp"

#include <numeric>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include "backends/opencl/platform.hpp"
#include "backends/opencl/svm_accelerator.hpp"

namespace cohort::opencl {
namespace {

using Request = std::shared_ptr<EnqueuedBatch>;

const EnqueuedBatch& batch_of(void* request) { return **static_cast<Request*>(request); }

int start_device(const Host& host) {
  SvmAccelerator& accelerator = SvmAccelerator::instance();
  accelerator.start(host.setting("opencl_platform"));
  return host.device_among(accelerator.count());
}

Members members_of_world(const Host& host) {
  Members members{host, 0, std::vector<int>(host.world_size())};
  std::iota(members.world_ranks.begin(), members.world_ranks.end(), 0);
  return members;
}

Members members_of_group(const Host& host, const Members& parent) {
  if (host.rank() == 0) {
    std::random_device random;
    host.store_set("id", std::to_string(std::uniform_int_distribution<std::uint64_t>(1)(random)));
  }
  Members members{host, std::stoull(host.store_get("id")), {}};
  for (const int rank : host.parent_ranks())
    members.world_ranks.push_back(parent.world_ranks[rank]);
  return members;
}

}  // namespace

BackendFacts OpenclModel::probe() {
  const SvmAccelerator& accelerator = SvmAccelerator::instance();
  if (!accelerator.has_started()) require_registered_driver();
  return {.version = "OpenCL 2.0 API",
          .flags = accelerator.has_started() ? unsigned{COHORT_FORK_UNSAFE} : 0U,
          .settings = "opencl_platform",
          .accelerator = &accelerator.table()};
}

OpenclModel::OpenclModel(const Host& host)
    : OpenclModel(host, static_cast<const OpenclModel*>(host.parent())) {}

OpenclModel::OpenclModel(const Host& host, const OpenclModel* parent)
    : device_(parent != nullptr ? parent->device_ : start_device(host)),
      context_(SvmAccelerator::instance().context_of(device_)),
      members_(parent != nullptr ? members_of_group(host, parent->members_)
                                 : members_of_world(host)),
      progress_(parent != nullptr ? parent->progress_
                                  : std::make_shared<ProgressThread>(connect_ranks(host))) {}

// Work is left only if `finalize` was skipped, and so the job has failed.
OpenclModel::~OpenclModel() {
  if (progress_->has_work_of(members_)) abort();
  progress_->wait_for_work_of(members_);
}

void OpenclModel::capabilities(cohort_capabilities& capabilities) const {
  capabilities.flags = COHORT_TAKES_DEVICE_MEMORY | COHORT_STREAM_ORDERED | COHORT_SCALES_SUMS;
  // The connections close with the world.
  if (members_.id == 0) capabilities.flags |= COHORT_CLOSES_TOGETHER;
  capabilities.device = device_;
}

void OpenclModel::submit_batch(std::span<const Call> calls) {
  progress_->throw_if_failed();
  std::vector<SavedCall> saved;
  saved.reserve(calls.size());
  for (const Call& call : calls) saved.emplace_back(call, get_world_size());
  latest_ = std::make_shared<EnqueuedBatch>(std::move(saved), members_, context_,
                                            context_.queue_of(calls.front().stream()));
  progress_->submit(latest_);
}

void OpenclModel::barrier(const Call& /*call*/) {
  throw std::logic_error("core never gives a barrier to a stream-ordered backend");
}

std::shared_ptr<void> OpenclModel::allocate_device(std::size_t bytes) {
  if (bytes == 0) return nullptr;
  return {context_.allocate(MemoryKind::shared_virtual, bytes),
          [&context = context_](void* data) { context.free(data); }};
}

void* OpenclModel::request_for(const Call& /*call*/) { return new Request(std::move(latest_)); }

bool OpenclModel::request_test(void* request) {
  const EnqueuedBatch& batch = batch_of(request);
  if (!is_complete(batch.done())) return false;
  if (!batch.has_succeeded()) progress_->throw_if_failed();
  return true;
}

void OpenclModel::request_order(void* request, void* stream) {
  order_after(batch_of(request).done(), context_.queue_of(stream));
}

void OpenclModel::request_free(void* request) noexcept { delete static_cast<Request*>(request); }

void OpenclModel::finalize() {
  progress_->wait_for_work_of(members_);
  progress_->throw_if_failed();
}

void OpenclModel::abort() noexcept { progress_->fail("the call was aborted"); }

}  // namespace cohort::opencl
