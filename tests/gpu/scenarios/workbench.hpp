// The streams and data of a scenario on one rank. It writes and reads device memory by copies on a
// stream, so it needs no kernel, and it waits for the GPU only when asked to verify.
#pragma once

#include <cuda_runtime_api.h>

#include <cohort/cohort.hpp>
#include <cstddef>
#include <functional>
#include <memory>
#include <string>
#include <vector>

namespace scenarios {

/// Throws `std::runtime_error` unless `result` is cudaSuccess.
void check(cudaError_t result, const char* call);

/// Throws `std::runtime_error` with the text unless `holds`.
void require(bool holds, const std::string& otherwise);

/// Whether the CUDA runtime in this process is the stand-in.
bool is_standin();

/// The elements of a buffer, by index.
using Values = std::function<float(std::size_t)>;

/// Whole numbers that differ by rank, round and index, and whose sums are exact.
Values input_of(int rank, int round);
/// The sum of `input_of` over some ranks, or over all, times `factor`.
Values sum_of(const std::vector<int>& ranks, int round, float factor = 1);
Values sum_of_all(int round, float factor = 1);
Values average_of_all(int round);

class Workbench {
 public:
  /// Selects the rank's GPU. `is_quick` asks for small buffers.
  explicit Workbench(bool is_quick);

  const int rank = cohort::get_rank();
  const int ranks = cohort::get_world_size();
  const int next = (rank + 1) % ranks;
  const int previous = (rank + ranks - 1) % ranks;
  /// The elements of a large buffer: 64 MiB, or 1 MiB in a quick run.
  const std::size_t large;

  [[nodiscard]] cudaStream_t stream() const { return static_cast<cudaStream_t>(stream_.get()); }
  /// The arguments make errors name the caller's line.
  [[nodiscard]] cohort::CallOptions on_stream(const char* file = __builtin_FILE(),
                                              int line = __builtin_LINE()) const {
    return {.stream = stream(), .file = file, .line = line};
  }

  /// Device memory of float32, which lives as long as this object.
  [[nodiscard]] cohort::Buffer floats(std::size_t count);

  /// Enqueues a copy of the values, behind work that keeps the stream busy. A call that does not
  /// follow the stream therefore reads what was there before.
  void write(cohort::Buffer to, const Values& values, cudaStream_t stream);
  void write(cohort::Buffer to, const Values& values) { write(to, values, stream()); }

  /// Enqueues a copy to the host on `stream()`, which `verify` compares with the values.
  void expect(std::string what, cohort::ConstBuffer found, Values values);

  /// Waits for `stream()`, which must follow all writes. Throws at the first wrong element.
  void verify();

 private:
  struct Expectation {
    std::string what;
    const float* found;
    std::size_t count;
    Values values;
  };

  float* take_pinned(std::size_t count);

  cohort::Device gpu_ = cohort::select_device();
  std::shared_ptr<void> stream_ = cohort::make_stream();
  // Allocating may wait for the GPU and so hide a race, so all pinned memory is made at once.
  std::shared_ptr<void> pinned_;
  std::size_t pinned_count_;
  std::size_t pinned_taken_ = 0;
  std::vector<std::shared_ptr<void>> on_device_;
  cohort::Buffer scratch_;
  std::vector<Expectation> expectations_;
};

}  // namespace scenarios
