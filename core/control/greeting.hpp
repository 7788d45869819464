// A rank's first exchange with the control plane's server, which ends in its admission.
#pragma once

#include <string>

#include "control/handshake.hpp"
#include "control/messages.hpp"
#include "os/fd.hpp"

namespace cohort::detail {

/// What a rank presents to the server.
struct Greeting {
  std::string token{};
  std::string rendezvous_id{};  ///< See `Admission`.
  Hello hello{};
};

/// Proves the token, and says hello. Returns false and sets `reason` if it is worth trying again,
/// and throws if the rank is refused for good. `server` names the other end in messages.
bool greet_server(const Fd& connection, const Greeting& greeting, const std::string& server,
                  const AwaitInput& await_input, std::string& reason);

/// The same on the server rank's own connection, which needs no proof. Throws unless it is
/// admitted.
void greet_own_server(const Fd& connection, const Hello& hello);

}  // namespace cohort::detail
