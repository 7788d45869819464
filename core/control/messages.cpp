#include "control/messages.hpp"

#include "os/records.hpp"

namespace cohort::detail {

std::string encode_message(const Message& message) { return encode_record(message); }

std::optional<Message> decode_message(std::string_view bytes) {
  return decode_record<Message>(bytes);
}

}  // namespace cohort::detail
