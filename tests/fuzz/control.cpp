// The input is a series of events at the control plane's server: connections that come and go, time
// that passes, and messages, which are raw bytes or are built field by field.
#include <array>
#include <set>

#include "control/hub.hpp"
#include "fuzz.hpp"
#include "input.hpp"

using namespace cohort::detail;

namespace {

constexpr int world_size = 3;

struct Checker final : Hub::Output {
  std::set<ConnectionId> open;
  std::set<ConnectionId> said_hello;
  int failures = 0;

  void send(const std::vector<ConnectionId>& to, const std::string& body) override {
    const auto message = decode_message(body);
    require(message.has_value(), "the server sends only what a rank can read");
    const bool is_for_anyone = std::holds_alternative<Refusal>(*message);
    for (const auto connection : to) {
      require(is_for_anyone || said_hello.contains(connection),
              "a connection without a hello learns nothing");
    }
  }
  void drop(ConnectionId connection) override { open.erase(connection); }
  void failed(const Failure& /*failure*/) override {
    require(++failures == 1, "a job fails once");
    require(!said_hello.empty(), "a connection without a hello cannot fail the job");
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
  Hub hub({.world_size = world_size}, checker);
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
      if (message && std::holds_alternative<Hello>(*message)) checker.said_hello.insert(connection);
      hub.received(connection, body, now);
    };
    switch (const int event = choice / static_cast<int>(slots.size())) {
      case 0:
        deliver(encode_message(Hello{.rank = slot, .world_size = world_size}));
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
        deliver(encode_message(events.message<Message>(event)));
    }
  }
}
