#include "control/messages.hpp"

#include <utility>

#include "cohort/codec.hpp"

namespace cohort::detail {
namespace {

template <class T>
concept Record = requires(T& value) { value.fields(); };

template <class T>
concept RecordList = Record<typename T::value_type>;

template <class T>
void write(Encoder& out, T& value) {
  if constexpr (Record<T>) {
    std::apply([&](auto&... field) { (write(out, field), ...); }, value.fields());
  } else if constexpr (RecordList<T>) {
    out.put(std::uint64_t{value.size()});
    for (auto& item : value) write(out, item);
  } else {
    out.put(value);
  }
}

template <class T>
void read(Decoder& in, T& value) {
  if constexpr (Record<T>) {
    std::apply([&](auto&... field) { (read(in, field), ...); }, value.fields());
  } else if constexpr (RecordList<T>) {
    for (auto count = in.get_count(1); count != 0; --count) read(in, value.emplace_back());
  } else {
    value = in.get<T>();
  }
}

template <std::size_t... Index>
std::optional<Message> blank_message(std::size_t type, std::index_sequence<Index...> /*all*/) {
  std::optional<Message> message;
  ((type == Index ? void(message.emplace(std::in_place_index<Index>)) : void()), ...);
  return message;
}

}  // namespace

std::string encode_message(Message message) {
  Encoder out;
  out.put(static_cast<std::uint8_t>(message.index()));
  std::visit([&](auto& body) { write(out, body); }, message);
  return out.take();
}

std::optional<Message> decode_message(std::string_view bytes) {
  try {
    Decoder in(bytes);
    auto message = blank_message(in.get<std::uint8_t>(),
                                 std::make_index_sequence<std::variant_size_v<Message>>());
    if (!message) return std::nullopt;
    if (auto* hello = std::get_if<Hello>(&*message)) {
      hello->version = Decoder(in).get<std::uint32_t>();
      if (hello->version != protocol_version) return message;
    }
    std::visit([&](auto& body) { read(in, body); }, *message);
    in.finish();
    return message;
  } catch (const Error&) {
    return std::nullopt;
  }
}

}  // namespace cohort::detail
