// The input is a series of events at the control plane's server: connections that come and go, time
// that passes, and messages, which are raw bytes or are built field by field so as to get past the
// decoder.
#include <array>
#include <set>

#include "control/hub.hpp"
#include "fuzz.hpp"

using namespace cohort::detail;

namespace {

constexpr int world_size = 3;
constexpr const char* token = "token";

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
      constexpr std::array words{"world", token, "", "world/1", "world/1/key"};
      value = words[byte() % words.size()];
    } else if constexpr (requires { value.emplace_back(); }) {
      for (int count = byte() % 4; count > 0; --count) fill(value.emplace_back());
    } else {
      const int drawn = byte();
      value = static_cast<T>(drawn < 248 ? drawn % 5
                                         : (drawn - 252) * (drawn % 2 == 0 ? 1 : 500'000'000));
    }
  }

  template <std::size_t Index = 0>
  Message message(std::size_t type) {
    if constexpr (Index + 1 < std::variant_size_v<Message>) {
      if (type != Index) return message<Index + 1>(type);
    }
    std::variant_alternative_t<Index, Message> body;
    fill(body);
    return body;
  }

 private:
  std::string_view bytes_;
};

struct Checker final : Hub::Output {
  std::set<ConnectionId> open;
  std::set<ConnectionId> gave_token;
  int failures = 0;

  void send(const std::vector<ConnectionId>& to, const std::string& body) override {
    const auto message = decode_message(body);
    require(message.has_value(), "the server sends only what a rank can read");
    const bool is_for_anyone = std::holds_alternative<Refusal>(*message);
    for (const auto connection : to) {
      require(is_for_anyone || gave_token.contains(connection),
              "a connection without the token learns nothing");
    }
  }
  void drop(ConnectionId connection) override { open.erase(connection); }
  void failed(const Failure& /*failure*/) override {
    require(++failures == 1, "a job fails once");
    require(!gave_token.empty(), "a connection without the token cannot fail the job");
  }
  void finished() override {}
};

}  // namespace

void fuzz(std::string_view input) {
  if (const auto message = decode_message(input)) {
    const std::string again = encode_message(*message);
    require(encode_message(decode_message(again).value()) == again, "a message survives its codec");
  }

  Checker checker;
  Hub hub({.world_size = world_size, .token = token}, checker);
  Deadline now;
  std::array<ConnectionId, 5> slots{};
  ConnectionId last = 0;
  for (Input events(input); !events.empty();) {
    const int choice = events.byte();
    const int slot = choice % slots.size();
    ConnectionId& connection = slots[slot];
    if (!checker.open.contains(connection)) {
      checker.open.insert(connection = ++last);
      hub.connected(connection, "10.0.0.1", false, now);
    }
    const auto deliver = [&](std::string_view body) {
      const auto message = decode_message(body);
      const Hello* hello = message ? std::get_if<Hello>(&*message) : nullptr;
      if (hello != nullptr && hello->token == token) checker.gave_token.insert(connection);
      hub.received(connection, body, now);
    };
    switch (const int event = choice / static_cast<int>(slots.size())) {
      case 0:
        deliver(encode_message(Hello{.token = token, .rank = slot, .world_size = world_size}));
        break;
      case 1:
        deliver(events.take(events.byte()));
        break;
      case 2:
        hub.tick(now += std::chrono::milliseconds(100) * events.byte());
        break;
      case 3:
        checker.open.erase(connection);
        hub.disconnected(connection);
        break;
      case 4:
        hub.set_silences({{connection, std::chrono::seconds(events.byte())}});
        break;
      default:
        deliver(encode_message(events.message(event % std::variant_size_v<Message>)));
    }
  }
}
