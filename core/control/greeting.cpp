#include "control/greeting.hpp"

#include <fmt/format.h>
#include <poll.h>

#include "os/frames.hpp"
#include "os/socket.hpp"

namespace cohort::detail {
namespace {

constexpr std::chrono::seconds time_for_hello{3};

// Returns the server's answer, or none if it gives none.
std::optional<Message> say_hello(const Fd& connection, const Hello& hello,
                                 const AwaitInput& await_input) {
  send_frame(connection.get(), encode_message(hello), deadline_in(time_for_hello));
  if (!await_input()) return std::nullopt;
  const auto body = receive_frame(connection.get(), frame_limit, deadline_in(time_for_hello));
  return body ? decode_message(*body) : std::nullopt;
}

bool is_admission(const std::optional<Message>& answer, const Hello& hello,
                  const std::string& server, std::string& reason) {
  reason = "it accepted the connection but did not answer";
  if (!answer) return false;
  if (const auto* failed = std::get_if<Failed>(&*answer)) failed->failure.raise();
  if (const auto* refusal = std::get_if<Refusal>(&*answer)) {
    reason = refusal->reason;
    if (!refusal->retry)
      throw Error(fmt::format("rank {} was refused at {}: {}", hello.rank, server, reason));
  }
  return std::holds_alternative<Admitted>(*answer);
}

}  // namespace

bool greet_server(const Fd& connection, const Greeting& greeting, const std::string& server,
                  const AwaitInput& await_input, std::string& reason) {
  const Handshake handshake =
      call_with_token(connection.get(), greeting.token,
                      {Service::Kind::server, greeting.rendezvous_id}, await_input);
  if (handshake.state() == Handshake::State::garbled) {
    reason = fmt::format("what listens on {} is not a cohort job", server);
    // An address that came with a rendezvous id may be stale, and the server rank will replace it.
    if (greeting.rendezvous_id.empty())
      throw Error(reason + "; choose another port with COHORT_MASTER_PORT");
    return false;
  }
  std::optional<Message> answer;
  if (handshake.state() == Handshake::State::refused) answer = handshake.refusal();
  if (handshake.state() == Handshake::State::proven)
    answer = say_hello(connection, greeting.hello, await_input);
  return is_admission(answer, greeting.hello, server, reason);
}

void greet_own_server(const Fd& connection, const Hello& hello) {
  const auto await_input = [&] {
    return wait_for(connection.get(), POLLIN, deadline_in(forever)) != 0;
  };
  std::string reason;
  if (!is_admission(say_hello(connection, hello, await_input), hello, "its own server", reason))
    throw Error(reason);
}

}  // namespace cohort::detail
