#include "os/address.hpp"

#include <arpa/inet.h>
#include <fmt/format.h>

#include "cohort/error.hpp"
#include "os/text.hpp"

namespace cohort::detail {
namespace {

bool is_ipv6_address(const std::string& host) {
  in6_addr parsed{};
  return ::inet_pton(AF_INET6, host.substr(0, host.find('%')).c_str(), &parsed) == 1;
}

bool is_name_or_ipv4_address(const std::string& host) {
  constexpr std::size_t longest = 254;
  if (host.find_first_not_of("0123456789.") == host.npos) {
    in_addr parsed{};
    return host == "0" || (host.find('.') != host.npos && ::inet_aton(host.c_str(), &parsed) != 0);
  }
  return host.size() <= longest && host[0] != '.' && host.find("..") == host.npos &&
         lowercase(host).find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789-_.") == host.npos;
}

}  // namespace

HostAndPort parse_address(std::string_view source, std::string_view text) {
  constexpr std::string_view scheme = "tcp://";
  std::string host = cleaned(text);
  if (lowercase(host).starts_with(scheme)) host.erase(0, scheme.size());
  if (host.ends_with('/')) host.pop_back();
  if (is_ipv6_address(host)) return {host, std::nullopt};

  std::optional<std::string> port;
  if (const auto colon = host.rfind(':'); colon != host.npos && !host.ends_with(']')) {
    port = host.substr(colon + 1);
    host.resize(colon);
  }
  const bool has_brackets = host.starts_with('[') && host.ends_with(']');
  if (has_brackets) host = host.substr(1, host.size() - 2);
  const bool has_other_scheme = port && port->starts_with("//");
  if (has_other_scheme ||
      !(is_name_or_ipv4_address(host) || (has_brackets && is_ipv6_address(host)))) {
    throw Error(
        fmt::format("{} is {}, but must be the name or address of one host", source, quote(text)));
  }
  if (!port) return {host, std::nullopt};
  return {host, parse_bounded(fmt::format("the port in {}", source), *port, 0, 65535)};
}

}  // namespace cohort::detail
