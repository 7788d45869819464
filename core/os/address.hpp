// Parses a network address as a user writes it.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace cohort::detail {

struct HostAndPort {
  std::string host;  ///< An IPv6 address has no brackets.
  std::optional<int> port;
};

/// Takes HOST or HOST:PORT, with or without tcp:// before it. The port may be 0. It looks up no
/// name, but throws an `Error` that names `source` if the text cannot be a hostname or an address.
HostAndPort parse_address(std::string_view source, std::string_view text);

}  // namespace cohort::detail
