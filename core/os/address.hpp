// A host as people write it.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace cohort::detail {

struct HostAndPort {
  std::string host;  ///< An IPv6 address has no brackets.
  std::optional<int> port;
};

/// HOST or HOST:PORT, with or without tcp:// before it. The port may be 0. It asks no resolver, but
/// throws an `Error` that names `source` for text that none could ever resolve.
HostAndPort parse_address(std::string_view source, std::string_view text);

}  // namespace cohort::detail
