// An async call as Python holds it.
#pragma once

#include <atomic>
#include <cstdint>
#include <exception>
#include <memory>
#include <mutex>

#include "binding.hpp"
#include "cohort/types.hpp"
#include "cohort/work.hpp"

namespace cohort::python {

/// Unlike a `Work`, several threads may use it, every wait reports a failure, and dropping it does
/// not block: the call goes on, and its arrays are released some time after its end.
class Pending {
 public:
  /// `arrays` is whatever must live as long as the call.
  Pending(nb::object arrays, const CallOptions& options);
  Pending(const Pending&) = delete;
  Pending& operator=(const Pending&) = delete;
  ~Pending();

  /// For the function that starts the call.
  [[nodiscard]] Work& work() { return call_->work; }
  [[nodiscard]] int& sender() { return call_->sender; }

  void wait();
  [[nodiscard]] bool done();
  void order_stream(std::uintptr_t stream);
  /// Has `key` listed by `take_completed` once the call has ended.
  void announce_end(std::uint64_t key);

  struct Call {
    nb::object arrays;
    int sender = -1;
    std::atomic<bool> has_ended = false;  ///< If so, `work` is empty.
    std::mutex mutex{};  ///< Guards the rest. It is never awaited with the GIL held.
    Work work{};
    std::exception_ptr error{};

    /// For the only holder.
    [[nodiscard]] bool release_if_done();
  };

 private:
  template <class Action>
  void with_work(const Action& action);

  std::unique_ptr<Call> call_;
  CallOptions options_;
};

}  // namespace cohort::python
