// Sends and receives between two ranks.
#pragma once

#include <array>

#include "host/executor.hpp"
#include "plugin/transport.hpp"

namespace cohort::detail {

/// Goes ahead of each message, so that the receiver can refuse one that it does not expect.
struct Envelope {
  std::uint64_t count;
  DataType type;
  std::array<char, 55> call_site;
};

Envelope envelope_of(const Request& request);

/// Throws `MismatchError` unless `recv` expects the message that has this envelope.
void require_expected(const Envelope& sent, const Request& recv, const Topology& topology);

/// Carries out a send or recv, whose buffer the transport takes as it is.
void run_transfer(const Transport& transport, const Request& request, const Execution& execution);

}  // namespace cohort::detail
