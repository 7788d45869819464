// One GPU, reached through the CUDA module. Everything here throws `Error`.
#pragma once

#include <cstddef>
#include <memory>

#include "cohort/types.hpp"

struct cohort_cuda;

namespace cohort::detail {

/// Whether anything in this process has started CUDA, which does not survive a fork.
bool cuda_has_started();

/// A cheap handle. Each call makes the GPU current on the calling thread.
class Gpu {
 public:
  struct Destroy {
    int resource = 0;
    void operator()(void* handle) const noexcept;
  };
  /// Owns memory, a stream or an event. Freeing memory waits for all work on the GPU.
  using Owned = std::unique_ptr<void, Destroy>;

  /// Loads the module.
  explicit Gpu(int index);
  /// Starts CUDA, and takes the GPU of a local rank.
  static Gpu select(int local_rank);

  [[nodiscard]] Device device() const { return Device::cuda(index_); }

  [[nodiscard]] Owned new_memory(std::size_t bytes) const;
  [[nodiscard]] Owned new_pinned_memory(std::size_t bytes) const;
  [[nodiscard]] Owned new_stream() const;
  [[nodiscard]] Owned new_event() const;

  /// Enqueues a copy between device or pinned memory.
  void copy(void* to, const void* from, std::size_t bytes, void* stream) const;
  void record(const Owned& event, void* stream) const;
  /// Makes the stream wait for the event.
  void order(const Owned& event, void* stream) const;
  [[nodiscard]] bool has_passed(const Owned& event) const;
  /// Waits, with no deadline, for the work that is on a stream now.
  void synchronize(const Owned& event, void* stream) const;

  /// These refuse memory that is not this GPU's, and a stream that is capturing a graph.
  void check_memory(const void* data) const;
  void check_stream(void* stream) const;

 private:
  [[nodiscard]] Owned create(int resource, std::size_t bytes) const;

  const cohort_cuda* cuda_;
  int index_;
};

}  // namespace cohort::detail
