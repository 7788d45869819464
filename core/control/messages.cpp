#include "control/messages.hpp"

#include "os/records.hpp"

namespace cohort::detail {

std::string encode_message(const Message& message) { return encode_record(message); }

std::optional<Message> decode_message(std::string_view bytes) {
  // The rest of a `Hello` is laid out as its version says, so the version is read first.
  using HelloStart = std::pair<std::uint8_t, std::uint32_t>;
  const auto start = decode_record<HelloStart>(bytes.substr(0, 1 + sizeof protocol_version));
  if (start && start->first == 0 && start->second != protocol_version)
    return Hello{.version = start->second};
  return decode_record<Message>(bytes);
}

}  // namespace cohort::detail
