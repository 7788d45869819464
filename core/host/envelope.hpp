// What goes ahead of each message, so that the receiver can refuse one that it does not expect.
#pragma once

#include <array>
#include <string>

#include "call/request.hpp"
#include "call/topology.hpp"

namespace cohort::detail {

/// With the eight bytes that shm puts before it, it fills one cache line.
struct Envelope {
  enum class Contents : std::uint8_t {
    nothing,
    file_name,  ///< The sender's source file, without folders, and cut short if need be.
    message     ///< The whole message, so that no more follows.
  };

  std::uint64_t count;
  std::int32_t line;
  DataType type;
  Contents contents;
  bool has_tag;  ///< If so, the tag takes the end of `bytes`.
  char unused;
  std::array<char, 40> bytes;

  /// How many of `bytes` are for the contents.
  [[nodiscard]] std::size_t room() const { return bytes.size() - (has_tag ? sizeof(int) : 0); }
};
static_assert(sizeof(Envelope) == 56);

/// The file that the last envelope from one rank to another has named. Both ends keep it, so that
/// further envelopes from that file have room for a small message.
struct SenderFile {
  const char* path = nullptr;           ///< For the sender.
  decltype(Envelope::bytes) name = {};  ///< For the receiver.
};

/// An envelope that names the file.
Envelope envelope_of(const Request& request);

/// "file:line", for an envelope that names the file.
std::string call_site_of(const Envelope& envelope);

[[nodiscard]] inline bool is_expected(const Envelope& sent, const Request& recv) {
  return sent.count == recv.signature.count && sent.type == recv.out.type() && !sent.has_tag;
}

/// Throws the `MismatchError` for a message that has a tag and a receive that has none, or the
/// other way round. The envelope names the file.
[[noreturn]] void refuse_other_kind(const Envelope& sent, const Request& recv,
                                    const Topology& topology);

/// Throws `MismatchError` unless `is_expected`. The envelope names the file.
void require_expected(const Envelope& sent, const Request& recv, const Topology& topology);

}  // namespace cohort::detail
