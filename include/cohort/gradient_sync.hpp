// Data parallelism for parameters that are known in advance. docs/training.md shows a whole loop.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "cohort/detail/replicas.hpp"
#include "cohort/world.hpp"

namespace cohort {

/// One tensor of a model.
struct Parameter {
  std::string name;  ///< For errors and traces.
  std::size_t count = 0;
  DataType type = DataType::float32;  ///< One of the floating-point types.
};

/// How the ranks' gradients are combined.
enum class Combine : std::uint8_t {
  average,
  sum,
  adasum,  ///< Horovod's adaptive sum, tensor by tensor, on any number of ranks. Host memory only.
};

/// The type to which float32 and float64 gradients are converted for the reduction.
enum class Compression : std::uint8_t { none, float16, bfloat16 };

/// How a `GradientSync` combines and packs the gradients. Every rank passes the same options.
struct GradientSyncOptions {
  Combine combine = Combine::average;
  Compression compression = Compression::none;

  /// The number of backward passes in one step. Their gradients add up, and only the last pass
  /// communicates.
  int passes_per_step = 1;

  /// Whether a rank may leave parameters out of a step. It costs one small call per step.
  bool find_unused = false;

  /// The most bytes in a bucket, unless a single parameter is larger. If unset: 25 MiB after a
  /// first bucket of 1 MiB, or on `horovod` the variable HOROVOD_FUSION_THRESHOLD.
  std::optional<std::size_t> bucket_bytes{};

  /// Provides each bucket's zeroed memory instead of `allocate`, for a framework that must own it.
  /// It gets the communicator that will reduce the bucket. The memory must outlive the
  /// `GradientSync`. It may be device memory, but then there is no compression, and the caller must
  /// zero gradients wherever `zero`, `finish` and `join` would do so in host memory.
  std::function<Buffer(const Communicator& comm, std::size_t count, DataType type)> allocator{};
};

/// Owns a model's gradients, packed into buckets that are reduced while the backward pass runs.
///
/// In each pass, write or add each gradient in `gradient(i)`, call `ready(i)`, and end with
/// `finish()`. Parameters are numbered as in the constructor's list, which is best in forward
/// order. Any thread may call. Misuse throws `Error`; a failed job throws as `Communicator` does.
class COHORT_API GradientSync {
 public:
  /// Collective. Throws `MismatchError` if the ranks differ in a parameter or an option.
  explicit GradientSync(std::vector<Parameter> parameters, const GradientSyncOptions& options = {},
                        const Communicator& comm = world(), const CallOptions& call = {});

  /// Moving keeps the gradients' addresses. An object that has been moved from throws `Error` on
  /// use.
  GradientSync(GradientSync&& other) noexcept;
  GradientSync& operator=(GradientSync&& other) noexcept;

  /// Not collective. Waits for the buckets that are being reduced.
  ~GradientSync();

  /// A view of a parameter's gradient, which is zero at first, is aligned to 64 bytes, and keeps
  /// its address while this object lives. Not collective.
  [[nodiscard]] Buffer buffer(std::size_t index) const;

  /// The same as a span. Throws `Error` unless it is host memory of type `T`.
  template <Element T = float>
  [[nodiscard]] std::span<T> gradient(std::size_t index) const {
    const Buffer found = host_buffer(index, data_type_of<T>);
    return {static_cast<T*>(found.data()), found.count()};
  }

  /// Marks a gradient as complete for this pass, which may start the reduction of its bucket. Do
  /// not touch the gradient until `finish()` returns. Each rank may mark its gradients in any
  /// order.
  void ready(std::size_t index, const CallOptions& options = {});

  /// Ends a pass. After the last pass of a step it is collective and returns true, and every
  /// gradient then holds the combination of all ranks' gradients. Gradients in device memory are
  /// complete for later work on `options.stream`.
  ///
  /// A parameter that was not ready in any pass of the step counts as zero under `find_unused`.
  /// Otherwise it is an `Error`, after which the pass can go on.
  bool finish(const CallOptions& options = {});

  /// Collective. Ends the step now, however few passes it has had.
  void flush(const CallOptions& options = {});

  /// Whether any rank had this parameter ready in the last step. If none had, its gradient is zero.
  [[nodiscard]] bool used(std::size_t index) const;

  /// Not collective. Zeroes all gradients, for a backward pass that adds to them. Call it between
  /// steps.
  void zero();

  /// Collective. Call it when this rank has run out of data; it needs `find_unused`. It adds zeros
  /// to each step that other ranks still make, and then calls `update` so that this rank's model
  /// stays equal to theirs. It returns once all ranks have joined. An average is still divided by
  /// the number of all ranks.
  void join(const std::function<void()>& update, const CallOptions& options = {});

 private:
  class State;
  friend void detail::start_remaining_buckets(GradientSync& sync, const CallOptions& options);

  [[nodiscard]] State& state() const;
  [[nodiscard]] Buffer host_buffer(std::size_t index, DataType type) const;

  std::unique_ptr<State> state_;
};

}  // namespace cohort
