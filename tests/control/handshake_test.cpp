// The proof of the token, without sockets.
#include "control/handshake.hpp"

#include <gmock/gmock.h>

#include "os/records.hpp"

namespace cohort::detail {
namespace {

using namespace std::string_literals;
using testing::HasSubstr;
using State = Handshake::State;

struct TwoEnds {
  TwoEnds(const std::string& callers, const std::string& answerers, const std::string& nonce = "b")
      : caller(Handshake::as_caller(callers, {}, "a")),
        answerer(Handshake::as_answerer(answerers, {{}}, nonce)) {}

  // Returns the messages, which go to the answerer and the caller in turn.
  std::vector<std::string> talk() {
    std::vector<std::string> said;
    for (std::optional next = caller.knock(); next;) {
      said.push_back(*next);
      Handshake& end = said.size() % 2 == 1 ? answerer : caller;
      next = end.state() == State::pending ? end.receive(*next) : std::nullopt;
    }
    return said;
  }

  Handshake caller;
  Handshake answerer;
};

TEST(Handshakes, EndsWithOneTokenProveItToEachOther) {
  for (const std::string& token : {""s, "secret"s, std::string(5000, 'x') + '\0' + "y"}) {
    TwoEnds ends(token, token);
    EXPECT_EQ(ends.talk().size(), 4U);
    EXPECT_EQ(ends.caller.state(), State::proven);
    EXPECT_EQ(ends.answerer.state(), State::proven);
  }
}

TEST(Handshakes, TheProofIsTheStandardHmac) {
  // From Python: hmac.new(b"secret", b"cohort caller " + knock + challenge, "sha256"), in
  // version 6.
  TwoEnds ends("secret", "secret");
  const std::string code = ends.talk().at(2).substr(9);
  EXPECT_EQ(code.substr(0, 8), "\xaf\xbf\x91\x65\xcd\x65\xc4\xcf"s);
}

TEST(Handshakes, ACallerWithAnotherTokenGetsNoProofToGuessFrom) {
  TwoEnds ends("guess", "secret");
  const auto last = decode_record<HandshakeMessage>(ends.talk().back());
  EXPECT_TRUE(std::holds_alternative<Refusal>(last.value()));
  EXPECT_EQ(ends.answerer.state(), State::refused);
  EXPECT_THAT(ends.caller.refusal().reason, HasSubstr("COHORT_TOKEN"));
  EXPECT_FALSE(ends.caller.refusal().retry);
}

TEST(Handshakes, ARecordedProofIsOfNoUseAgain) {
  const std::vector<std::string> recorded = TwoEnds("secret", "secret").talk();
  TwoEnds later("", "secret", "another nonce");
  later.answerer.receive(recorded[0]);
  later.answerer.receive(recorded[2]);
  EXPECT_EQ(later.answerer.state(), State::refused);
}

TEST(Handshakes, ACallersOwnProofDoesNotPassForTheAnswerers) {
  TwoEnds ends("secret", "");
  const auto proof = ends.caller.receive(ends.answerer.receive(ends.caller.knock()).value());
  ends.caller.receive(proof.value());
  EXPECT_EQ(ends.caller.state(), State::refused);
}

TEST(Handshakes, AnotherServiceIsWorthAnotherTry) {
  TwoEnds ends("", "");
  ends.answerer = Handshake::as_answerer("", {{Service::Kind::membership}}, "b");
  ends.talk();
  EXPECT_TRUE(ends.caller.refusal().retry);
  EXPECT_THAT(ends.caller.refusal().reason, HasSubstr("min_ranks is not set here"));
}

TEST(Handshakes, TheMessagesThatTellReleasesApartKeepTheirBytes) {
  EXPECT_THAT(encode_record(HandshakeMessage(Knock{.version = 7})),
              ::testing::StartsWith("\0\7\0\0\0"s));
  EXPECT_EQ(encode_record(HandshakeMessage(Refusal{true, "no"})), "\1\1\2\0\0\0\0\0\0\0no"s);
  TwoEnds ends("", "");
  EXPECT_THAT(ends.answerer.receive("\0\3\0\0\0the fields of another release"s).value(),
              HasSubstr("speaks version 3; run the same release everywhere"));
}

}  // namespace
}  // namespace cohort::detail
