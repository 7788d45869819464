#include "control/handshake.hpp"

#include <fmt/format.h>
#include <nettle/hmac.h>
#include <nettle/memops.h>
#include <nettle/version.h>
#include <poll.h>

#include <algorithm>
#include <utility>

#include "os/frames.hpp"
#include "os/records.hpp"
#include "os/socket.hpp"
#include "os/system.hpp"

namespace cohort::detail {
namespace {

// A message that has begun to arrive is short, so its rest follows at once.
constexpr std::chrono::seconds time_for_one_message{3};

std::string hmac_sha256(std::string_view key, std::string_view text) {
  const auto bytes = [](std::string_view view) {
    return reinterpret_cast<const std::uint8_t*>(view.data());
  };
  hmac_sha256_ctx context{};
  hmac_sha256_set_key(&context, key.size(), bytes(key));
  hmac_sha256_update(&context, text.size(), bytes(text));
  std::string code(SHA256_DIGEST_SIZE, '\0');
#if NETTLE_VERSION_MAJOR < 4
  hmac_sha256_digest(&context, code.size(), reinterpret_cast<std::uint8_t*>(code.data()));
#else
  hmac_sha256_digest(&context, reinterpret_cast<std::uint8_t*>(code.data()));
#endif
  return code;
}

std::optional<HandshakeMessage> decode_handshake(std::string_view bytes) {
  // The rest of a `Knock` is laid out as its version says, so the version is read first.
  using KnockStart = std::pair<std::uint8_t, std::uint32_t>;
  const auto start = decode_record<KnockStart>(bytes.substr(0, 1 + sizeof protocol_version));
  if (start && start->first == 0 && start->second != protocol_version)
    return Knock{.version = start->second};
  return decode_record<HandshakeMessage>(bytes);
}

const char* name_other_service(const Service& offered, const Service& wanted) {
  using enum Service::Kind;
  if (offered.kind == wanted.kind) return "the address is left over from an earlier job";
  if (offered.kind == nodes) return "the nodes there have yet to meet";
  if (wanted.kind == nodes) return "a job is running there";
  return offered.kind == membership ? "the job there is elastic, but min_ranks is not set here"
                                    : "the job there is not elastic, but min_ranks is set here";
}

void run_handshake(int fd, Handshake& handshake, const AwaitInput& await_input) {
  while (handshake.state() == Handshake::State::pending && await_input()) {
    FrameReader reader(handshake_limit);
    const auto body = reader.await(fd, deadline_in(time_for_one_message));
    if (!body && !reader.next_length()) return;
    if (const auto reply = handshake.receive(body.value_or("")))
      send_frame(fd, *reply, deadline_in(time_for_one_message));
  }
}

}  // namespace

Handshake Handshake::as_caller(std::string token, Service service, std::string nonce) {
  Handshake handshake;
  handshake.is_caller_ = true;
  handshake.token_ = std::move(token);
  handshake.knock_ = {.service = std::move(service), .nonce = std::move(nonce)};
  return handshake;
}

Handshake Handshake::as_answerer(std::string token, std::vector<Service> offered,
                                 std::string nonce) {
  Handshake handshake;
  handshake.token_ = std::move(token);
  handshake.offered_ = std::move(offered);
  handshake.challenge_.nonce = std::move(nonce);
  return handshake;
}

std::string Handshake::knock() const { return encode_record(HandshakeMessage(knock_)); }

std::optional<std::string> Handshake::receive(std::string_view body) {
  const auto message = decode_handshake(body);
  const auto reply =
      message ? std::visit([this](const auto& each) { return answer(each); }, *message) : give_up();
  return reply ? std::optional(encode_record(*reply)) : std::nullopt;
}

std::optional<HandshakeMessage> Handshake::answer(const Knock& knock) {
  if (is_caller_ || std::exchange(has_both_nonces_, true)) return give_up();
  if (knock.version != protocol_version) {
    return refuse(
        {false, fmt::format("the job speaks version {} of cohort's protocol and this rank "
                            "speaks version {}; run the same release everywhere",
                            protocol_version, knock.version)});
  }
  if (std::ranges::count(offered_, knock.service) == 0)
    return refuse({true, name_other_service(offered_.front(), knock.service)});
  knock_ = knock;
  return challenge_;
}

std::optional<HandshakeMessage> Handshake::answer(const Refusal& refusal) {
  if (!is_caller_) return give_up();
  refuse(refusal);
  return std::nullopt;
}

std::optional<HandshakeMessage> Handshake::answer(const Challenge& challenge) {
  if (!is_caller_ || std::exchange(has_both_nonces_, true)) return give_up();
  challenge_ = challenge;
  return Proof{code_of("caller")};
}

std::optional<HandshakeMessage> Handshake::answer(const Proof& proof) {
  if (!has_both_nonces_) return give_up();
  const std::string expected = code_of(is_caller_ ? "answerer" : "caller");
  if (proof.code.size() != expected.size() ||
      memeql_sec(proof.code.data(), expected.data(), expected.size()) == 0) {
    return refuse(
        {false, "another job is listening there, or COHORT_TOKEN differs between the ranks"});
  }
  state_ = State::proven;
  return is_caller_ ? std::nullopt : std::optional<HandshakeMessage>(Proof{code_of("answerer")});
}

std::optional<HandshakeMessage> Handshake::refuse(Refusal refusal) {
  state_ = State::refused;
  return refusal_ = std::move(refusal);
}

std::optional<HandshakeMessage> Handshake::give_up() {
  state_ = State::garbled;
  return std::nullopt;
}

// The role keeps one end's proof from serving as the other's.
std::string Handshake::code_of(std::string_view role) const {
  return hmac_sha256(token_,
                     fmt::format("cohort {} {}{}", role, knock(), encode_record(challenge_)));
}

Handshake call_with_token(int fd, std::string token, Service service,
                          const AwaitInput& await_input) {
  Handshake handshake = Handshake::as_caller(std::move(token), std::move(service), random_token());
  send_frame(fd, handshake.knock(), deadline_in(time_for_one_message));
  run_handshake(fd, handshake, await_input);
  return handshake;
}

Handshake answer_with_token(int fd, std::string token, std::vector<Service> offered,
                            Deadline deadline) {
  Handshake handshake =
      Handshake::as_answerer(std::move(token), std::move(offered), random_token());
  run_handshake(fd, handshake, [&] { return wait_for(fd, POLLIN, deadline) != 0; });
  return handshake;
}

}  // namespace cohort::detail
