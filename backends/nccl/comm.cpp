#include "backends/nccl/comm.hpp"

#include <chrono>
#include <system_error>

#include "backends/cuda/runtime.hpp"

namespace cohort::nccl {

using namespace std::chrono_literals;

void check(ncclResult_t result, const char* call) {
  if (result == ncclSuccess || result == ncclInProgress) return;
  std::string text = std::string(call) + " failed: " + ncclGetErrorString(result);
  if (const char* detail = ncclGetLastError(nullptr); detail != nullptr && *detail != '\0') {
    text += std::string(" (NCCL's last warning: ") + detail + ')';
  }
  throw std::runtime_error(text);
}

Comm::~Comm() {
  if (abort_thread_.joinable()) abort_thread_.join();
  abort_and_wait();
}

void Comm::connect(const std::string& key, int rank, int size) {
  const auto lock = lock_for_call();
  if (comm_ != nullptr) return;
  ncclUniqueId id{};
  if (rank == 0) {
    check(ncclGetUniqueId(&id), "ncclGetUniqueId");
    host_.store_set(key, {id.internal, sizeof id.internal});
  } else {
    host_.store_get(key).copy(id.internal, sizeof id.internal);
  }
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  check(ncclCommInitRankConfig(&comm_, size, id, rank, &config), "ncclCommInitRankConfig");
  // Some releases of NCCL return success while the communicator is still starting.
  wait_for(ncclInProgress, "ncclCommInitRankConfig");
}

void Comm::poll() {
  // If another thread holds the lock, it is in an NCCL call and sees any error itself.
  const std::unique_lock lock(mutex_, std::try_to_lock);
  throw_if_aborted();
  if (!lock || comm_ == nullptr) return;
  ncclResult_t state = ncclSuccess;
  check(ncclCommGetAsyncError(comm_, &state), "ncclCommGetAsyncError");
  check(state, "an enqueued NCCL call");
}

void Comm::close(std::shared_ptr<void> token) {
  const auto lock = lock_for_call();
  if (comm_ == nullptr) return;
  wait_for(ncclCommFinalize(comm_), "ncclCommFinalize");
  std::thread([comm = comm_, device = device_, token = std::move(token)] {
    static_cast<void>(cudaSetDevice(device));
    if (const ncclResult_t result = ncclCommDestroy(comm);
        result != ncclSuccess && result != ncclInProgress) {
      static_cast<void>(ncclCommAbort(comm));
    }
  }).detach();
  comm_ = nullptr;
}

void Comm::abort() noexcept {
  if (aborted_.exchange(true)) return;
  // ncclCommAbort frees memory, and so waits for all work on the GPU. That may include stuck
  // kernels of other communicators, so each communicator is aborted on a thread of its own.
  try {
    abort_thread_ = std::thread([this] { abort_and_wait(); });
  } catch (const std::system_error&) {
    abort_and_wait();
  }
}

std::unique_lock<std::mutex> Comm::lock_for_call() {
  std::unique_lock lock(mutex_);
  throw_if_aborted();
  cuda::use_device(device_);
  return lock;
}

void Comm::throw_if_aborted() const {
  if (aborted_) throw std::runtime_error("the NCCL communicator was aborted");
}

void Comm::wait_for(ncclResult_t result, const char* call) {
  // Launching a kernel takes microseconds, so this yields at first. A communicator's first call
  // also connects, and waits for the other ranks, so after 1 ms this sleeps.
  const auto sleep_from = std::chrono::steady_clock::now() + 1ms;
  while (result == ncclInProgress) {
    check(ncclCommGetAsyncError(comm_, &result), "ncclCommGetAsyncError");
    if (result != ncclInProgress) break;
    throw_if_aborted();
    if (std::chrono::steady_clock::now() < sleep_from) {
      std::this_thread::yield();
    } else {
      host_.check_job();
      std::this_thread::sleep_for(100us);
    }
  }
  check(result, call);
}

void Comm::abort_and_wait() noexcept {
  const std::lock_guard lock(mutex_);
  if (comm_ == nullptr) return;
  static_cast<void>(cudaSetDevice(device_));
  static_cast<void>(ncclCommAbort(std::exchange(comm_, nullptr)));
}

}  // namespace cohort::nccl
