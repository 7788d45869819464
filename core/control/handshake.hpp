// How the two ends of a new connection prove to each other that they have the job's token, without
// sending it. The caller knocks with a random number, and the answerer challenges it with another.
// Each then sends the HMAC-SHA-256 of both numbers under the token. The caller does so first, so a
// stranger who connects gets nothing to try guesses against.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <tuple>
#include <variant>
#include <vector>

#include "control/messages.hpp"
#include "os/deadline.hpp"

namespace cohort::detail {

/// The longest frame of a handshake.
inline constexpr std::size_t handshake_limit = 64 << 10;

/// What a connection is for. Several may listen at one address, one after another.
struct Service {
  enum class Kind : std::uint8_t {
    server,      ///< The control plane's server.
    membership,  ///< A process of an elastic job.
    nodes,       ///< The rendezvous of `cohort run`.
  };

  Kind kind = Kind::server;
  std::string id{};  ///< Tells this listener from an earlier one of its kind at the same address.

  auto fields() { return std::tie(kind, id); }
  friend bool operator==(const Service&, const Service&) = default;
};

/// The first message. Its type byte, the offset of `version`, and all of `Refusal` never change, so
/// that any two releases can tell each other apart.
struct Knock {
  std::uint32_t version = protocol_version;
  Service service{};
  std::string nonce{};
  auto fields() { return std::tie(version, service, nonce); }
};

struct Challenge {
  std::string nonce{};
  auto fields() { return std::tie(nonce); }
};

struct Proof {
  std::string code{};
  auto fields() { return std::tie(code); }
};

using HandshakeMessage = std::variant<Knock, Refusal, Challenge, Proof>;

/// One end of a handshake. It has no socket: it takes and returns the bodies of frames.
class Handshake {
 public:
  enum class State : std::uint8_t {
    pending,
    proven,
    refused,  ///< By either end. `refusal` says why.
    garbled,  ///< The other end does not speak this protocol.
  };

  /// `nonce` must be random, and is used only once.
  static Handshake as_caller(std::string token, Service service, std::string nonce);
  static Handshake as_answerer(std::string token, std::vector<Service> offered, std::string nonce);

  /// What a caller sends first.
  [[nodiscard]] std::string knock() const;

  /// While it is pending: takes the other end's next message, and returns the reply, if any.
  std::optional<std::string> receive(std::string_view body);

  [[nodiscard]] State state() const { return state_; }
  [[nodiscard]] const Refusal& refusal() const { return refusal_; }
  /// What the caller has asked for.
  [[nodiscard]] const Service& service() const { return knock_.service; }

 private:
  Handshake() = default;

  std::optional<HandshakeMessage> answer(const Knock& knock);
  std::optional<HandshakeMessage> answer(const Refusal& refusal);
  std::optional<HandshakeMessage> answer(const Challenge& challenge);
  std::optional<HandshakeMessage> answer(const Proof& proof);
  std::optional<HandshakeMessage> refuse(Refusal refusal);
  std::optional<HandshakeMessage> give_up();
  [[nodiscard]] std::string code_of(std::string_view role) const;

  bool is_caller_ = false;
  std::string token_;
  std::vector<Service> offered_;
  Knock knock_;
  Challenge challenge_;
  bool has_both_nonces_ = false;
  State state_ = State::pending;
  Refusal refusal_;
};

/// Waits until a connection can be read. Returns false to give up.
using AwaitInput = std::function<bool()>;

/// These run a handshake on a connection. It is still pending if the other end hung up or was given
/// up.
Handshake call_with_token(int fd, std::string token, Service service,
                          const AwaitInput& await_input);
Handshake answer_with_token(int fd, std::string token, std::vector<Service> offered,
                            Deadline deadline);

}  // namespace cohort::detail
