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
  if (aborter_.joinable()) aborter_.join();
  discard();
}

void Comm::connect(const std::string& key, int rank, int size) {
  const auto lock = enter();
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
  // Some releases return success while they are still starting.
  settle(ncclInProgress, "ncclCommInitRankConfig");
}

void Comm::poll() {
  // A thread that is inside sees the error itself.
  const std::unique_lock lock(mutex_, std::try_to_lock);
  throw_if_aborted();
  if (!lock || comm_ == nullptr) return;
  ncclResult_t state = ncclSuccess;
  check(ncclCommGetAsyncError(comm_, &state), "ncclCommGetAsyncError");
  check(state, "an enqueued NCCL call");
}

void Comm::close(std::shared_ptr<void> token) {
  const auto lock = enter();
  if (comm_ == nullptr) return;
  settle(ncclCommFinalize(comm_), "ncclCommFinalize");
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
  // ncclCommAbort frees memory, and so waits for the whole GPU. Kernels of other communicators may
  // be stuck there, so all must be aborted side by side.
  try {
    aborter_ = std::thread([this] { discard(); });
  } catch (const std::system_error&) {
    discard();
  }
}

std::unique_lock<std::mutex> Comm::enter() {
  std::unique_lock lock(mutex_);
  throw_if_aborted();
  cuda::use_device(device_);
  return lock;
}

void Comm::throw_if_aborted() const {
  if (aborted_) throw std::runtime_error("the NCCL communicator was aborted");
}

void Comm::settle(ncclResult_t result, const char* call) {
  // A launch takes microseconds, but a first call connects, and waits for the other ranks.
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

void Comm::discard() noexcept {
  const std::lock_guard lock(mutex_);
  if (comm_ == nullptr) return;
  static_cast<void>(cudaSetDevice(device_));
  static_cast<void>(ncclCommAbort(std::exchange(comm_, nullptr)));
}

}  // namespace cohort::nccl
