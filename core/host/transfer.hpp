// A send or recv as the series of calls that a backend gets for it: the envelope, if the ranks
// compare their arguments or the message has a tag, and then the message in chunks.
#pragma once

#include "host/envelope.hpp"
#include "host/executor.hpp"
#include "plugin/transport.hpp"

namespace cohort::detail {

class Transfer {
 public:
  /// Borrows the transport and the request, whose buffer the transport takes as it is.
  Transfer(const Transport& transport, const Request& request, const Execution& execution);
  Transfer(const Transfer&) = delete;
  Transfer& operator=(const Transfer&) = delete;

  /// The call that the backend has to complete next, or null at the end.
  [[nodiscard]] const cohort_call* call() const noexcept {
    return call_.block_count != 0 ? &call_ : nullptr;
  }
  /// Moves on from a call that is complete. Throws `MismatchError` for an unexpected message.
  void next();

 private:
  void write_envelope();
  void read_envelope();
  void point_call_at(const ConstBuffer& bytes) noexcept;

  const Transport& transport_;
  const Request& request_;
  SenderFile* sender_file_;
  bool sends_;
  bool is_at_envelope_;
  ConstBuffer rest_;  ///< The bytes of the message that no call has covered yet.
  Envelope envelope_;
  cohort_call call_ = blank_call;
};

/// Makes all calls of a transfer, each of which blocks.
inline void run_transfer(const Transport& transport, const Request& request,
                         const Execution& execution) {
  for (Transfer transfer(transport, request, execution); transfer.call() != nullptr;
       transfer.next())
    transport.submit(*transfer.call());
}

}  // namespace cohort::detail
