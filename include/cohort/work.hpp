// The handle that async operations return.
#pragma once

#include <utility>

namespace cohort {
namespace detail {
class PendingCall;
struct WorkAccess;
}  // namespace detail

/// An operation in progress. Leave its buffers alone until `wait()` returns or `done()` is true.
class [[nodiscard, gnu::visibility("default")]] Work {
 public:
  /// Nothing to wait for.
  Work() noexcept = default;
  /// Takes over the operation, and leaves `other` with nothing to wait for.
  Work(Work&& other) noexcept : call_(std::exchange(other.call_, nullptr)) {}
  Work(const Work&) = delete;
  Work& operator=(const Work&) = delete;

  /// Waits for the operation that this handle held, as the destructor does.
  Work& operator=(Work&& other) noexcept;

  /// Waits. It cannot throw: a failure surfaces at the next call, or when the scope ends. If an
  /// exception is passing and no rank can go on, it fails the job instead.
  ~Work();

  /// Returns once the result is visible to the host. Throws the operation's error, once.
  void wait();

  /// Whether `wait()` would return or throw at once.
  [[nodiscard]] bool done() const;

  /// Makes later work on `stream`, a `cudaStream_t`, run after this operation. It blocks the host
  /// only where the host takes part in the operation. Throws as `wait()` does.
  void order_stream(void* stream);

 private:
  friend struct detail::WorkAccess;

  explicit Work(detail::PendingCall* call) noexcept : call_(call) {}

  detail::PendingCall* call_ = nullptr;
};

}  // namespace cohort
