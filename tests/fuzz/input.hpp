// A fuzzer's bytes, as a source of events and of messages that are built field by field so as to
// get past the decoder.
#pragma once

#include <array>
#include <chrono>
#include <cstdint>
#include <string>
#include <string_view>
#include <tuple>
#include <variant>

class Input {
 public:
  explicit Input(std::string_view bytes) : bytes_(bytes) {}

  [[nodiscard]] bool empty() const { return bytes_.empty(); }

  std::string_view take(std::size_t size) {
    const std::string_view taken = bytes_.substr(0, size);
    bytes_.remove_prefix(taken.size());
    return taken;
  }

  std::uint8_t byte() { return empty() ? 0 : take(1).front(); }

  // Small numbers and few words, so that one message often refers to what another has made.
  template <class T>
  void fill(T& value) {
    if constexpr (requires { value.fields(); }) {
      std::apply([&](auto&... field) { (fill(field), ...); }, value.fields());
    } else if constexpr (std::is_same_v<T, std::string>) {
      constexpr std::array words{"world", "token", "", "world/1", "world/1/key"};
      value = words[byte() % words.size()];
    } else if constexpr (requires { value.emplace_back(); }) {
      for (int count = byte() % 4; count > 0; --count) fill(value.emplace_back());
    } else if constexpr (requires { value.time_since_epoch(); }) {
      value = T(std::chrono::milliseconds(100) * byte());
    } else {
      const int drawn = byte();
      value = static_cast<T>(drawn < 248 ? drawn % 5
                                         : (drawn - 252) * (drawn % 2 == 0 ? 1 : 500'000'000));
    }
  }

  template <class Message, std::size_t Index = 0>
  Message message(std::size_t type) {
    if constexpr (Index + 1 < std::variant_size_v<Message>) {
      if (type % std::variant_size_v<Message> != Index) return message<Message, Index + 1>(type);
    }
    std::variant_alternative_t<Index, Message> body;
    fill(body);
    return body;
  }

 private:
  std::string_view bytes_;
};
