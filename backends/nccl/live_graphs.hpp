// Counts the CUDA graphs that hold calls of a communicator. NCCL's finalize, destroy and abort all
// wait until those graphs are destroyed.
#pragma once

#include <cuda_runtime_api.h>

#include <atomic>
#include <memory>
#include <utility>

#include "backends/cuda/runtime.hpp"

namespace cohort::nccl {

/// A count that any thread may read. A graph and the executable graphs made from it count as one.
/// Create it with `std::make_shared`.
class LiveGraphs : public std::enable_shared_from_this<LiveGraphs> {
 public:
  /// Each graph is also counted in `total`, if there is one.
  explicit LiveGraphs(std::shared_ptr<LiveGraphs> total = nullptr) noexcept
      : total_(std::move(total)) {}

  /// Counts the graph that `stream` is capturing, if any. One thread at a time may call it.
  void add_capture_of(cudaStream_t stream) {
    cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    unsigned long long id = 0;
    cudaGraph_t graph = nullptr;
#if CUDART_VERSION >= 12000
    cuda::check(cudaStreamGetCaptureInfo(stream, &status, &id, &graph), "cudaStreamGetCaptureInfo");
#else
    cuda::check(cudaStreamGetCaptureInfo_v2(stream, &status, &id, &graph),
                "cudaStreamGetCaptureInfo");
#endif
    if (status != cudaStreamCaptureStatusActive || (has_had_any_ && id == last_capture_)) return;

    auto owner = std::make_unique<std::shared_ptr<LiveGraphs>>(shared_from_this());
    cudaUserObject_t object = nullptr;
    cuda::check(
        cudaUserObjectCreate(&object, owner.get(), on_graph_end, 1, cudaUserObjectNoDestructorSync),
        "cudaUserObjectCreate");
    [[maybe_unused]] const void* const owned_by_cuda = owner.release();
    change_by(1);
    const cudaError_t result = cudaGraphRetainUserObject(graph, object, 1, cudaGraphUserObjectMove);
    if (result != cudaSuccess) static_cast<void>(cudaUserObjectRelease(object, 1));
    cuda::check(result, "cudaGraphRetainUserObject");
    last_capture_ = id;
  }

  /// CUDA reports a graph's end from a thread of its own, so this turns false a moment after it.
  [[nodiscard]] bool any() const noexcept { return count_ != 0; }
  /// Whether a graph has ever been counted.
  [[nodiscard]] bool has_had_any() const noexcept { return has_had_any_; }

 private:
  static void on_graph_end(void* data) {
    const std::unique_ptr<std::shared_ptr<LiveGraphs>> owner(
        static_cast<std::shared_ptr<LiveGraphs>*>(data));
    (*owner)->change_by(-1);
  }

  void change_by(int change) noexcept {
    has_had_any_ = true;
    count_ += change;
    if (total_) total_->change_by(change);
  }

  std::shared_ptr<LiveGraphs> total_;
  std::atomic<int> count_ = 0;
  std::atomic<bool> has_had_any_ = false;
  unsigned long long last_capture_ = 0;
};

}  // namespace cohort::nccl
