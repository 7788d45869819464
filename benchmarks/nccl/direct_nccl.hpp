// What the comparisons with NCCL share: a communicator that is called directly, and their data.
#pragma once

#include <nccl.h>

#include <algorithm>
#include <cohort/cohort.hpp>
#include <memory>
#include <stdexcept>
#include <vector>

#include "backends/cuda/runtime.hpp"

namespace versus {

using cohort::cuda::check;

/// An NCCL communicator of all ranks that cohort knows nothing of. Making one is collective.
class DirectNccl {
 public:
  explicit DirectNccl(bool blocking) {
    ncclUniqueId id{};
    if (cohort::is_main_process()) settle(ncclGetUniqueId(&id));
    cohort::broadcast(id.internal);
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = blocking ? 1 : 0;
    settle(
        ncclCommInitRankConfig(&comm_, cohort::get_world_size(), id, cohort::get_rank(), &config));
    settle(ncclInProgress);
  }
  DirectNccl(const DirectNccl&) = delete;
  DirectNccl& operator=(const DirectNccl&) = delete;
  ~DirectNccl() { ncclCommAbort(comm_); }

  /// Returns once the call is on the stream.
  void all_reduce(cohort::ConstBuffer in, cohort::Buffer out, cudaStream_t stream) {
    settle(ncclAllReduce(in.data(), out.data(), in.count(), ncclFloat32, ncclSum, comm_, stream));
  }

 private:
  void settle(ncclResult_t result) {
    while (result == ncclInProgress && ncclCommGetAsyncError(comm_, &result) == ncclSuccess) {
    }
    if (result != ncclSuccess) throw std::runtime_error(ncclGetErrorString(result));
  }

  ncclComm_t comm_ = nullptr;
};

inline std::shared_ptr<void> device_floats(std::size_t count) {
  void* data = nullptr;
  check(cudaMalloc(&data, count * sizeof(float)), "cudaMalloc");
  return {data, cudaFree};
}

inline void upload(cohort::Buffer to, float value) {
  const std::vector<float> values(to.count(), value);
  check(cudaMemcpy(to.data(), values.data(), to.size_bytes(), cudaMemcpyDefault), "cudaMemcpy");
  check(cudaDeviceSynchronize(), "cudaDeviceSynchronize");
}

/// Throws unless every element is the sum of rank + 1 over all ranks.
inline void verify(cohort::ConstBuffer out) {
  std::vector<float> values(out.count());
  check(cudaMemcpy(values.data(), out.data(), out.size_bytes(), cudaMemcpyDefault), "cudaMemcpy");
  const int ranks = cohort::get_world_size();
  const auto is_sum = [&](float value) {
    return 2 * value == static_cast<float>(ranks * (ranks + 1));
  };
  if (!std::all_of(values.begin(), values.end(), is_sum)) throw std::runtime_error("a wrong sum");
}

inline double quantile(std::vector<double> values, double fraction) {
  std::sort(values.begin(), values.end());
  return values[static_cast<std::size_t>(fraction * static_cast<double>(values.size() - 1))];
}

}  // namespace versus
