// The input is what a stranger sends to either end of a handshake: raw bytes, or messages that are
// built field by field.
#include "control/handshake.hpp"

#include "fuzz.hpp"
#include "input.hpp"
#include "os/records.hpp"

using namespace cohort::detail;

void fuzz(std::string_view input) {
  const std::string token = "unknown to the fuzzer";
  for (Handshake end :
       {Handshake::as_caller(token, {}, "nonce"),
        Handshake::as_answerer(token, {{}, {Service::Kind::membership}}, "nonce")}) {
    for (Input events(input); !events.empty() && end.state() == Handshake::State::pending;) {
      const int choice = events.byte();
      const std::string body = choice < 64 ? std::string(events.take(events.byte()))
                               : choice < 128
                                   ? Handshake::as_caller("", {}, "x").knock()
                                   : encode_record(events.message<HandshakeMessage>(choice));
      const std::string reply = end.receive(body).value_or("");
      require(reply.find(token) == std::string::npos, "the token is never sent");
    }
    require(end.state() != Handshake::State::proven, "nothing is proven without the token");
  }
}
