#include "host/envelope.hpp"

#include <fmt/format.h>

#include "cohort/error.hpp"

namespace cohort::detail {
namespace {

std::string_view file_name_of(const CallOptions& options) {
  const std::string_view path = options.file != nullptr ? options.file : "?";
  return path.substr(path.rfind('/') + 1);
}

}  // namespace

Envelope envelope_of(const Request& request) {
  Envelope envelope{request.signature.count,
                    request.options.line,
                    request.in.type(),
                    Envelope::Contents::file_name,
                    request.tag.has_value(),
                    {},
                    {}};
  file_name_of(request.options).copy(envelope.bytes.data(), envelope.room() - 1);
  return envelope;
}

std::string call_site_of(const Envelope& envelope) {
  return fmt::format("{}:{}", envelope.bytes.data(), envelope.line);
}

void refuse_other_kind(const Envelope& sent, const Request& recv, const Topology& topology) {
  const int sender = topology.members[recv.peer()];
  throw MismatchError(
      fmt::format("message #{} differs between ranks: rank {} sent it {} a tag at {}, rank {} "
                  "expects one {} a tag at {}:{}",
                  recv.signature.sequence, sender, sent.has_tag ? "with" : "without",
                  call_site_of(sent), topology.members[topology.rank],
                  sent.has_tag ? "without" : "with", file_name_of(recv.options), recv.options.line),
      sender);
}

void require_expected(const Envelope& sent, const Request& recv, const Topology& topology) {
  if (is_expected(sent, recv)) return;
  if (sent.has_tag) refuse_other_kind(sent, recv, topology);
  const int sender = topology.members[recv.peer()];
  throw MismatchError(
      fmt::format("message #{} differs between ranks: rank {} passed {} {} to send at {}, rank {} "
                  "passed {} {} to recv at {}:{}",
                  recv.signature.sequence, sender, sent.count, name_of(sent.type),
                  call_site_of(sent), topology.members[topology.rank], recv.signature.count,
                  name_of(recv.out.type()), file_name_of(recv.options), recv.options.line),
      sender);
}

}  // namespace cohort::detail
