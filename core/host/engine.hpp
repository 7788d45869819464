// Carries out validated requests on host memory over one transport.
#pragma once

#include <vector>

#include "call/request.hpp"
#include "host/reductions.hpp"
#include "host/transfers.hpp"
#include "host/wire.hpp"

namespace cohort::detail {

/// Its calls throw `Disagreement`, `BackendFailure`, or the job's failure.
class Engine {
 public:
  explicit Engine(Transport& transport)
      : transport_(transport), wire_(transport), reductions_(wire_), transfers_(wire_) {}

  /// One collective at a time. With `compare`, the ranks compare the request's signature.
  void run(const Request& request, bool compare, std::int64_t timeout_ns);

  /// A send or recv. It may run beside a collective, and beside those with other ranks.
  void transfer(const Request& request, bool compare, std::int64_t timeout_ns) const;

  // The checks of `run` and `transfer` alone, for a call that the backend gets as it is.

  /// Returns the elements in the largest block of any rank.
  std::size_t agree(const Request& request, bool compare, std::int64_t timeout_ns);
  void compare_envelopes(const Request& request, std::int64_t timeout_ns) const;

  [[nodiscard]] Support support(Operation operation) const;
  [[nodiscard]] Support support(DataType type, Op op) const;

 private:
  std::size_t largest_block(const Request& request);
  void move(const Request& request, ConstBuffer in, Buffer out, std::int64_t timeout_ns) const;

  Transport& transport_;
  Wire wire_;
  Reductions reductions_;
  Transfers transfers_;
  std::vector<std::size_t> announced_;
};

}  // namespace cohort::detail
