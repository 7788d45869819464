// What the host executor runs on: anything that takes calls in the form of the plugin table.
#pragma once

#include <stdexcept>

#include "call/topology.hpp"
#include "cohort/buffer.hpp"
#include "cohort/plugin.h"
#include "plugin/capabilities.hpp"

namespace cohort::detail {

/// The ranks' signatures differ. The control plane's server then works out how.
class SignatureMismatch : public std::exception {};

/// A backend reported an error.
class BackendFailure : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

class Transport {
 public:
  Transport(const Transport&) = delete;
  Transport& operator=(const Transport&) = delete;

  /// Throws `SignatureMismatch` or `BackendFailure`.
  virtual void submit(const cohort_call& call) const = 0;

  [[nodiscard]] const Topology& topology() const { return topology_; }
  /// What all members can do.
  [[nodiscard]] const Capabilities& capabilities() const { return capabilities_; }

 protected:
  explicit Transport(Topology topology) : topology_(std::move(topology)) {}
  ~Transport() = default;

  Topology topology_;
  Capabilities capabilities_{};
};

/// A call with no operation, buffers or peers. It is never written. It is not const, so that the
/// compiler copies it, which is several times as quick as the string instruction that clears
/// memory.
extern cohort_call blank_call;

/// `operation` is an `Operation` or a `cohort_operation`. `block` is `cohort_call::block_count`.
template <class Enum>
cohort_call make_call(Enum operation, const ConstBuffer& in, const Buffer& out, std::size_t block) {
  const auto describe = [](cohort_buffer& view, const ConstBuffer& buffer) {
    view.data = const_cast<void*>(buffer.data());
    view.count = buffer.count();
    view.type = static_cast<int>(buffer.type());
    view.memory = static_cast<int>(buffer.device().kind);
    view.device = buffer.device().index;
  };
  cohort_call call = blank_call;
  call.operation = static_cast<int>(operation);
  describe(call.input, in);
  describe(call.output, out);
  call.block_count = block;
  return call;
}

/// A call that sends and receives bytes at once. An empty side is left out.
inline cohort_call make_exchange(const ConstBuffer& in, int destination, const Buffer& out,
                                 int source) {
  cohort_call call = make_call(COHORT_EXCHANGE, in, out, 0);
  if (in.count() != 0) call.destination = destination;
  if (out.count() != 0) call.source = source;
  return call;
}

}  // namespace cohort::detail
