#include "workbench.hpp"

#include <dlfcn.h>

#include <cmath>
#include <numeric>
#include <stdexcept>
#include <utility>

namespace scenarios {

void check(cudaError_t result, const char* call) {
  if (result == cudaSuccess) return;
  throw std::runtime_error(std::string(call) + " failed: " + cudaGetErrorString(result));
}

void require(bool holds, const std::string& otherwise) {
  if (!holds) throw std::runtime_error(otherwise);
}

// Only the real runtime can load compiled kernels.
bool is_standin() { return ::dlsym(RTLD_DEFAULT, "__cudaRegisterFatBinary") == nullptr; }

Values input_of(int rank, int round) { return sum_of({rank}, round); }

Values sum_of(const std::vector<int>& ranks, int round, float factor) {
  const std::size_t count = ranks.size();
  const std::size_t total = std::accumulate(ranks.begin(), ranks.end(), std::size_t{0});
  return [=](std::size_t index) {
    const std::size_t common = 1 + (index % 251) + (7 * static_cast<std::size_t>(round));
    return factor * static_cast<float>((count * common) + (1000 * total));
  };
}

Values sum_of_all(int round, float factor) {
  std::vector<int> all(cohort::get_world_size());
  std::iota(all.begin(), all.end(), 0);
  return sum_of(all, round, factor);
}

Values average_of_all(int round) {
  return sum_of_all(round, 1 / static_cast<float>(cohort::get_world_size()));
}

Workbench::Workbench(bool is_quick)
    : large((is_quick ? 1U << 18U : 1U << 24U) + 3), pinned_count_((5 * large) + (1U << 20U)) {
  void* pages = nullptr;
  check(cudaHostAlloc(&pages, pinned_count_ * sizeof(float), cudaHostAllocDefault),
        "cudaHostAlloc");
  pinned_ = {pages, cudaFreeHost};
  // The stand-in delays a stream's work by itself.
  scratch_ = floats(is_standin() ? 1024 : 1U << 27U);
}

cohort::Buffer Workbench::floats(std::size_t count) {
  void* data = nullptr;
  check(cudaMalloc(&data, count * sizeof(float)), "cudaMalloc");
  on_device_.emplace_back(data, cudaFree);
  return {static_cast<float*>(data), count, gpu_};
}

float* Workbench::take_pinned(std::size_t count) {
  require(count <= pinned_count_ - pinned_taken_, "the scenario has used up its pinned memory");
  return static_cast<float*>(pinned_.get()) + std::exchange(pinned_taken_, pinned_taken_ + count);
}

void Workbench::write(cohort::Buffer to, const Values& values, cudaStream_t stream) {
  float* source = take_pinned(to.count());
  for (std::size_t i = 0; i < to.count(); ++i) source[i] = values(i);
  for (int i = 0; i < 8; ++i) {
    check(cudaMemsetAsync(scratch_.data(), 0, scratch_.size_bytes(), stream), "cudaMemsetAsync");
  }
  check(cudaMemcpyAsync(to.data(), source, to.size_bytes(), cudaMemcpyHostToDevice, stream),
        "cudaMemcpyAsync");
}

void Workbench::expect(std::string what, cohort::ConstBuffer found, Values values) {
  float* copy = take_pinned(found.count());
  check(cudaMemcpyAsync(copy, found.data(), found.size_bytes(), cudaMemcpyDeviceToHost, stream()),
        "cudaMemcpyAsync");
  expectations_.push_back({std::move(what), copy, found.count(), std::move(values)});
}

void Workbench::verify() {
  check(cudaStreamSynchronize(stream()), "cudaStreamSynchronize");
  // After a failure the stream ends with wrong values, and this throws the cause.
  cohort::barrier();
  for (const auto& [what, found, count, values] : expectations_) {
    for (std::size_t i = 0; i < count; ++i) {
      const float expected = values(i);
      // An average is rounded once for each rank.
      if (std::abs(found[i] - expected) <= 2e-6F * std::abs(expected)) continue;
      throw std::runtime_error(what + ": element " + std::to_string(i) + " of " +
                               std::to_string(count) + " is " + std::to_string(found[i]) +
                               ", not " + std::to_string(expected));
    }
  }
  expectations_.clear();
  pinned_taken_ = 0;
}

}  // namespace scenarios
