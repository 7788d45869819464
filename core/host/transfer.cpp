#include "host/transfer.hpp"

#include <fmt/format.h>

#include <cstdio>

#include "call/buffers.hpp"
#include "cohort/error.hpp"

namespace cohort::detail {

Envelope envelope_of(const Request& request) {
  Envelope envelope{request.signature.count, request.in.type(), {}};
  const std::string_view path = request.options.file != nullptr ? request.options.file : "?";
  // Not fmt::format_to_n: clang 18 and later cannot link it against a libfmt that g++ built.
  std::snprintf(envelope.call_site.data(), envelope.call_site.size(), "%s:%d",
                path.data() + (path.rfind('/') + 1), request.options.line);
  return envelope;
}

void require_expected(const Envelope& sent, const Request& recv, const Topology& topology) {
  if (sent.count == recv.signature.count && sent.type == recv.out.type()) return;
  const int sender = topology.members[recv.peer()];
  throw MismatchError(
      fmt::format("message #{} differs between ranks: rank {} passed {} {} to send at {}, rank {} "
                  "passed {} {} to recv at {}",
                  recv.signature.sequence, sender, sent.count, name_of(sent.type),
                  sent.call_site.data(), topology.members[topology.rank], recv.signature.count,
                  name_of(recv.out.type()), envelope_of(recv).call_site.data()),
      sender);
}

void run_transfer(const Transport& transport, const Request& request, const Execution& execution) {
  const bool sends = request.operation == Operation::send;
  const auto submit = [&](const ConstBuffer& in, const Buffer& out) {
    cohort_call call = make_call(request.operation, in, out, in.count() + out.count());
    (sends ? call.destination : call.source) = request.peer();
    call.stream = request.options.stream;
    call.timeout_ns = execution.timeout_ns;
    transport.submit(call);
  };
  if (execution.compares) {
    Envelope envelope = sends ? envelope_of(request) : Envelope{};
    const Buffer bytes(&envelope, sizeof envelope, DataType::byte);
    submit(sends ? bytes : Buffer(), sends ? Buffer() : bytes);
    if (!sends) require_expected(envelope, request, transport.topology());
  }
  const ConstBuffer in = as_bytes(request.in);
  const Buffer out = as_bytes(request.out);
  const std::size_t chunk = transport.capabilities().transfer_chunk_bytes();
  for (std::size_t first = 0; first < in.count() + out.count(); first += chunk) {
    submit(clip(in, first, chunk), clip(out, first, chunk));
  }
}

}  // namespace cohort::detail
