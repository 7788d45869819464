// Creates, polls and ends non-blocking NCCL communicators, as each release from 2.18 on needs it.
#include "backends/nccl/family.hpp"

#include <cstdlib>
#include <stdexcept>
#include <string>
#include <thread>
#include <utility>

#include "backends/cuda/runtime.hpp"
#include "backends/nccl/teardown.hpp"

namespace cohort::nccl {
namespace {

using namespace std::chrono_literals;

ncclUniqueId shared_id(const Host& host) {
  ncclUniqueId id{};
  if (host.rank() == 0) {
    check(ncclGetUniqueId(&id), "ncclGetUniqueId");
    host.store_set("id", {id.internal, sizeof id.internal});
  } else {
    host.store_get("id").copy(id.internal, sizeof id.internal);
  }
  return id;
}

// NCCL's variable wins over the configuration. NCCL may set it from a file when it starts.
bool splits_share(const ncclConfig_t& config) {
  const char* variable = std::getenv("NCCL_COMM_SPLIT_SHARE_RESOURCES");
  if (variable == nullptr) return config.splitShare == 1;
  char* end = nullptr;
  const long long value = std::strtoll(variable, &end, 0);
  return (end == variable ? config.splitShare : value) == 1;
}

// `handle` has been taken out of `comm`.
void destroy_finalized(ncclComm_t handle, Comm& comm, int device) noexcept {
  const cuda::RelaxedCapture relaxed;
  static_cast<void>(cudaSetDevice(device));
  // After a failure it is unknown what has been freed, so there is nothing more to try.
  static_cast<void>(ncclCommDestroy(handle));
  comm.registered.clear();
}

}  // namespace

Membership Family::connect(const Host& host, int device, ncclConfig_t config) {
  const ncclUniqueId id = shared_id(host);
  const auto family = std::make_shared<Family>(device);
  try {
    const auto lock = family->lock_for_call();
    std::shared_ptr<Comm> root = family->add_comm();
    check(ncclCommInitRankConfig(&root->handle, host.world_size(), id, host.rank(), &config),
          "ncclCommInitRankConfig");
    family->finish(&host, *root, ncclInProgress, "ncclCommInitRankConfig");
    family->shares_with_children_ = splits_share(config);
    return {family, std::move(root)};
  } catch (...) {
    family->abort();
    // The abort may wait for ranks that learn of the failure only from this exception.
    wait_for_teardowns(1s, [] {});
    throw;
  }
}

Membership Family::split(const Host& host, Comm& parent) {
  const auto lock = lock_for_call();
  destroy_unused_relatives(&host);
  // Until the split has succeeded the child stays here in any case, so that an abort finds it.
  std::shared_ptr<Comm> child = add_comm();
  // The groups of one split have no rank in common, so their first ranks tell them apart.
  run_split(host, parent, host.parent_ranks().front(), *child);
  int size = 0;
  check(ncclCommCount(child->handle, &size), "ncclCommCount");
  if (size != host.world_size()) {
    throw std::runtime_error("ncclCommSplit has made a group of " + std::to_string(size) +
                             " ranks instead of " + std::to_string(host.world_size()) +
                             "; all ranks must make their groups in one order");
  }
  if (shares_with_children_) {
    ++users_;
    return {shared_from_this(), std::move(child)};
  }
  const auto family = std::make_shared<Family>(device_);
  std::shared_ptr<Comm> root = family->add_comm();
  root->handle = child->handle;
  comms_.pop_back();
  return {family, std::move(root)};
}

void Family::skip_split(const Host& host, Comm& parent) {
  const auto lock = lock_for_call();
  destroy_unused_relatives(&host);
  // NCCL's thread stores a null handle here, which it may do after a failed wait has returned.
  const std::shared_ptr<Comm> nothing = add_comm();
  run_split(host, parent, NCCL_SPLIT_NOCOLOR, *nothing);
  comms_.pop_back();
}

// ncclCommSplit reports success at once. It is the parent that is then in progress, and that
// reports a failure. The child's handle is null until the end, and inherits the configuration.
void Family::run_split(const Host& host, Comm& parent, int color, Comm& child) {
  check(ncclCommSplit(parent.handle, color, host.rank(), &child.handle, nullptr), "ncclCommSplit");
  finish(&host, parent, ncclInProgress, "ncclCommSplit");
}

Membership Family::share(const std::shared_ptr<Comm>& comm) {
  ++comm->users;
  ++users_;
  return {shared_from_this(), comm};
}

std::shared_ptr<Comm> Family::add_comm() {
  auto comm = std::make_shared<Comm>();
  comm->graphs = std::make_shared<LiveGraphs>(graphs_);
  return comms_.emplace_back(std::move(comm));
}

void Family::poll(const Comm& comm) {
  // If another thread holds the lock, it is in an NCCL call and sees any error itself.
  std::unique_lock lock(mutex_, std::try_to_lock);
  throw_if_aborted();
  if (!lock || comm.handle == nullptr) return;
  ncclResult_t state = ncclSuccess;
  const ncclResult_t result = ncclCommGetAsyncError(comm.handle, &state);
  // A failed call sets that state too, and this thread may get to report it before the caller does.
  if (state != ncclSuccess && state != ncclInProgress && !comm.failed_call.empty())
    throw std::runtime_error(comm.failed_call);
  lock.unlock();
  check(result, "ncclCommGetAsyncError");
  check(state, "an enqueued NCCL call");
}

// NCCL selects the GPU for most of its work, but not for a call of one rank, nor when it looks at
// the default stream.
std::unique_lock<std::mutex> Family::lock_for_call() {
  std::unique_lock lock(mutex_);
  throw_if_aborted();
  cuda::use_device(device_);
  return lock;
}

void Family::throw_if_aborted() const {
  if (is_aborted_) throw std::runtime_error("the NCCL communicator was aborted");
}

void Family::finish(const Host* host, Comm& comm, ncclResult_t result, const char* call,
                    Deadline deadline) {
  if (result == ncclInProgress) {
    try {
      result = wait_while_in_progress(host, comm, deadline);
    } catch (...) {
      abandon_call(comm);
      throw;
    }
  }
  check(result, call);
  // NCCL runs a non-blocking call on a thread, which works on thread-local state of the caller.
  // Before 2.26.2, polling neither joins that thread nor clears that state, and this thread's next
  // call may crash. The calls below do both. Even a call that reported success may need them.
  if (version_ >= NCCL_VERSION(2, 26, 2)) return;
  if (version_ >= NCCL_VERSION(2, 19, 0)) {
    int size = 0;
    check(ncclCommCount(comm.handle, &size), call);
  } else {
    check(ncclGroupStart(), call);
    check(ncclGroupEnd(), call);
  }
}

// Launching a kernel takes microseconds, so this spins and then yields. A first call also connects,
// and waits for the other ranks, so after 1 ms this sleeps.
ncclResult_t Family::wait_while_in_progress(const Host* host, const Comm& comm,
                                            Deadline deadline) const {
  const auto state = [&] {
    ncclResult_t result = ncclSuccess;
    check(ncclCommGetAsyncError(comm.handle, &result), "ncclCommGetAsyncError");
    return result;
  };
  for (int spins = 0; spins < 8; ++spins) {
    if (const ncclResult_t result = state(); result != ncclInProgress) return result;
  }
  const auto sleep_from = std::chrono::steady_clock::now() + 1ms;
  while (true) {
    if (const auto now = std::chrono::steady_clock::now(); now < sleep_from) {
      std::this_thread::yield();
    } else {
      if (host != nullptr) host->check_job();
      if (deadline && now > *deadline) throw std::runtime_error("NCCL has timed out");
      std::this_thread::sleep_for(100us);
    }
    if (const ncclResult_t result = state(); result != ncclInProgress) return result;
    throw_if_aborted();
  }
}

// Only an abort stops a call in progress. Before 2.27 that call uses this thread's state, so this
// thread must abort it, unless graphs would then hold it up.
void Family::abandon_call(Comm& comm) noexcept {
  in_progress_ = &comm;
  abort();
  if (version_ < NCCL_VERSION(2, 27, 0) && !comm.graphs->any())
    static_cast<void>(ncclCommAbort(std::exchange(comm.handle, nullptr)));
}

void Family::close(const Host& host, Comm& comm) {
  --comm.users;
  if (--users_ > 0) return;
  if (graphs_->any())
    return start_teardown(graphs_, [family = shared_from_this()] { family->end_after_graphs(); });
  ncclComm_t root = nullptr;
  try {
    const auto lock = lock_for_call();
    root = end_all(&host);
  } catch (...) {
    abort();
    throw;
  }
  // This waits until the node's other ranks have ended the family too, which may be much later.
  start_teardown(graphs_, [root, comm = comms_.front(), device = device_] {
    destroy_finalized(root, *comm, device);
  });
}

void Family::end_after_graphs() noexcept {
  if (!outlive(*graphs_)) return;
  try {
    auto lock = lock_for_call();
    ncclComm_t root = end_all(nullptr);
    lock.unlock();
    destroy_finalized(root, *comms_.front(), device_);
  } catch (const std::exception&) {
    abort();
  }
}

void Family::finalize(const Host* host, Comm& comm) {
  Deadline deadline;
  if (host != nullptr) deadline = std::chrono::steady_clock::now() + host->timeout();
  finish(host, comm, ncclCommFinalize(comm.handle), "ncclCommFinalize", deadline);
}

// Ending a relative waits for the kernels of the whole family, and must not overlap its calls. So a
// dropped group is left until the next split or the family's end, which wait for those anyway. The
// root goes last, because the connections that relatives have made live as long as it does.
void Family::destroy_unused_relatives(const Host* host) {
  for (auto at = comms_.begin() + 1; at != comms_.end();) {
    Comm& comm = **at;
    if (comm.users > 0 || comm.graphs->any()) {
      ++at;
      continue;
    }
    finalize(host, comm);
    destroy_finalized(std::exchange(comm.handle, nullptr), comm, device_);
    at = comms_.erase(at);
  }
}

ncclComm_t Family::end_all(const Host* host) {
  destroy_unused_relatives(host);
  finalize(host, *comms_.front());
  has_ended_ = true;
  return std::exchange(comms_.front()->handle, nullptr);
}

void Family::drop(Comm& comm) noexcept {
  --comm.users;
  if (--users_ == 0) abort();
}

// ncclCommAbort frees memory, and so waits for all work on the GPU. That may include stuck kernels
// of other families, so each family is aborted on a thread of its own.
void Family::abort() noexcept {
  if (is_aborted_.exchange(true)) return;
  start_teardown(graphs_, [family = shared_from_this()] { family->abort_all(); });
}

// The first abort ends the kernels of the whole family. A call in progress must be stopped before
// anything that it uses is freed, and a split stores its child's handle only then.
void Family::abort_all() noexcept {
  // Once the lock has been free, no other thread touches a handle again.
  if (const std::lock_guard lock(mutex_); has_ended_) return;
  const cuda::RelaxedCapture relaxed;
  static_cast<void>(cudaSetDevice(device_));
  const auto abort_one = [](Comm& comm) {
    if (comm.handle != nullptr)
      static_cast<void>(ncclCommAbort(std::exchange(comm.handle, nullptr)));
    comm.registered.clear();
  };
  if (in_progress_ != nullptr) abort_one(*in_progress_);
  for (auto at = comms_.rbegin(); at != comms_.rend(); ++at) abort_one(**at);
}

}  // namespace cohort::nccl
