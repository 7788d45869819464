// The handle that async operations return.
#pragma once

#include <exception>
#include <functional>
#include <utility>

namespace cohort {
namespace detail {
class PendingCall;
struct Access;
}  // namespace detail

/// An operation in progress. It borrows the operation's buffers, so do not touch or free them until
/// `wait()` returns or `done()` is true. None of its methods is collective.
class [[nodiscard, gnu::visibility("default")]] Work {
 public:
  /// An empty handle, which has nothing to wait for.
  Work() noexcept = default;
  /// Takes over the operation, and leaves `other` with nothing to wait for.
  Work(Work&& other) noexcept : call_(std::exchange(other.call_, nullptr)) {}
  Work(const Work&) = delete;
  Work& operator=(const Work&) = delete;

  /// Waits for the operation that this handle held, as the destructor does.
  Work& operator=(Work&& other) noexcept;

  /// Waits for the operation. It cannot throw, so the next call or the end of the job reports a
  /// failure. During stack unwinding, if no rank can make progress, it fails the job and returns.
  ~Work();

  /// Returns once the result is visible to the host. If the operation has failed, the first call
  /// throws its error. An operation that was captured into a graph has no result yet; for it, this
  /// only makes the capturing stream wait.
  void wait();

  /// Whether `wait()` would return or throw at once.
  [[nodiscard]] bool done() const;

  /// Makes later work on `stream`, such as a `cudaStream_t`, run after this operation. It blocks
  /// only if the operation needs the CPU, as one that passes through host memory does. Throws as
  /// `wait()` does.
  void order_stream(void* stream);

  /// Has `callback` called once, with null or with the error that `wait()` would throw, when the
  /// operation has ended or, on a device, when `order_stream` would no longer block. If that is so
  /// already, it is called here. Otherwise any thread may call it, before a wait returns.
  ///
  /// It holds up the communicator, so keep it short. It may start async calls, but a blocking call
  /// or a wait there throws `Error`. An exception that leaves it fails the job, and so does
  /// destroying a pending `Work` in it, this one included.
  void on_completion(std::function<void(std::exception_ptr error)> callback);

 private:
  friend struct detail::Access;

  explicit Work(detail::PendingCall* call) noexcept : call_(call) {}

  detail::PendingCall* call_ = nullptr;
};

}  // namespace cohort
