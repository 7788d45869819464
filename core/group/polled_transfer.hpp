// One send or recv on a backend that can advance it without waiting, so that one thread can serve
// many of them.
#pragma once

#include <exception>
#include <optional>

#include "group/call_queue.hpp"
#include "group/job.hpp"
#include "group/recorded_call.hpp"
#include "host/transfer.hpp"

namespace cohort::detail {

/// Whoever advances it must have its queue's turn.
class PolledTransfer {
 public:
  /// Borrows all of them. The request is valid, and its buffer is host memory.
  PolledTransfer(Job& job, const BackendInstance& instance, Request& request, CallQueue& queue)
      : job_(job), instance_(instance), request_(request), queue_(queue) {}

  /// Does a bounded amount of work, and returns whether there was any. The first call begins the
  /// transfer. An error fails the job, and ends the transfer.
  bool advance() noexcept {
    try {
      return advance_or_throw();
    } catch (...) {
      end_with_error();
      return true;
    }
  }

  [[nodiscard]] bool has_ended() const noexcept { return has_ended_; }
  /// The size of what the backend has at present, which at first is only the envelope.
  [[nodiscard]] std::size_t pending_bytes() const noexcept {
    return transfer_ && transfer_->call() != nullptr ? transfer_->call()->block_count : 0;
  }
  /// What the call should throw, if it has ended.
  [[nodiscard]] const std::exception_ptr& error() const noexcept { return error_; }

 private:
  bool advance_or_throw();
  void end_with_error() noexcept;

  Job& job_;
  const BackendInstance& instance_;
  Request& request_;
  CallQueue& queue_;
  std::optional<RecordedCall> recorded_;
  std::optional<Transfer> transfer_;
  std::uint64_t moved_ = 0;  ///< The backend's progress with the transfer's present call.
  bool has_ended_ = false;
  std::exception_ptr error_;
};

}  // namespace cohort::detail
