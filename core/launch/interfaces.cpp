#include "launch/interfaces.hpp"

#include <arpa/inet.h>
#include <fmt/format.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <memory>

#include "cohort/error.hpp"
#include "os/system.hpp"
#include "os/text.hpp"

namespace cohort::detail {
namespace {

bool is_ipv6(const std::string& address) { return address.find(':') != std::string::npos; }

// `list` has names or addresses. The first that exists here wins, so that one list can serve nodes
// whose interfaces differ.
std::vector<Interface> first_listed(const std::string& list,
                                    const std::vector<Interface>& interfaces) {
  std::vector<Interface> found;
  for (const std::string& entry : split(list, ',')) {
    const std::string name = cleaned(entry);
    for (const Interface& interface : interfaces) {
      if (interface.name == name || interface.address == name) found.push_back(interface);
    }
    if (!found.empty()) break;
  }
  return found;
}

// The filter lists prefixes of names. A leading "=" asks for whole names, and "^" inverts it.
std::vector<Interface> matching_nccl_filter(std::string_view filter,
                                            const std::vector<Interface>& interfaces) {
  const bool exclude = filter.starts_with('^');
  if (exclude) filter.remove_prefix(1);
  const bool exact = filter.starts_with('=');
  if (exact) filter.remove_prefix(1);
  const std::vector<std::string> names = split(filter, ',');
  std::vector<Interface> found;
  for (const Interface& interface : interfaces) {
    const bool listed = std::ranges::any_of(names, [&](const std::string& name) {
      return exact ? interface.name == name : interface.name.starts_with(name);
    });
    if (listed != exclude) found.push_back(interface);
  }
  return found;
}

}  // namespace

std::vector<Interface> list_interfaces() {
  ifaddrs* first = nullptr;
  if (::getifaddrs(&first) != 0) throw_errno("cannot list the network interfaces");
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(first, ::freeifaddrs);
  std::vector<Interface> interfaces;
  for (const int family : {AF_INET, AF_INET6}) {
    const socklen_t size = family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
    for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
      const sockaddr* address = entry->ifa_addr;
      if (address == nullptr || address->sa_family != family) continue;
      std::array<char, NI_MAXHOST> text{};
      if ((entry->ifa_flags & IFF_UP) != 0 &&
          ::getnameinfo(address, size, text.data(), text.size(), nullptr, 0, NI_NUMERICHOST) == 0 &&
          !std::string_view(text.data()).starts_with("fe80:")) {
        interfaces.push_back({entry->ifa_name, text.data()});
      }
    }
  }
  return interfaces;
}

bool is_loopback(const std::string& host) {
  in_addr four{};
  in6_addr six{};
  if (::inet_pton(AF_INET, host.c_str(), &four) == 1) return ntohl(four.s_addr) >> 24 == 127;
  if (::inet_pton(AF_INET6, host.c_str(), &six) == 1) return IN6_IS_ADDR_LOOPBACK(&six);
  return host == "localhost";
}

std::optional<Interface> chosen_interface(const Settings& settings, const Environment& environment,
                                          const std::vector<Interface>& interfaces,
                                          const std::string& hint) {
  const auto gloo = lookup(environment, "GLOO_SOCKET_IFNAME");
  const auto nccl = lookup(environment, "NCCL_SOCKET_IFNAME");
  const auto& names = settings.interface ? settings.interface : gloo;
  if (!names && !nccl) return std::nullopt;
  const auto found =
      names ? first_listed(*names, interfaces) : matching_nccl_filter(*nccl, interfaces);
  if (found.empty()) {
    const char* variable = gloo ? "GLOO_SOCKET_IFNAME" : "NCCL_SOCKET_IFNAME";
    std::vector<std::string> known;
    known.reserve(interfaces.size());
    for (const auto& [name, address] : interfaces) known.push_back(name + " (" + address + ")");
    throw Error(fmt::format("{} is {}, but no such interface is up on {}, which has {}",
                            settings.interface ? "the interface setting" : variable,
                            quote(names ? *names : *nccl), host_name(), join(known, ", ")));
  }
  const auto merit = [&](const Interface& interface) {
    return std::tuple(!is_loopback(interface.address), interface.address == hint,
                      is_ipv6(interface.address) == is_ipv6(hint));
  };
  return std::ranges::max(found, {}, merit);
}

std::string data_address(const Settings& settings, const Environment& environment, bool one_node,
                         const std::string& toward_master) {
  // A misspelt name is an error on one node too. NCCL's filter is often set for a whole site, and
  // need not fit a machine that works alone.
  const bool is_named = settings.interface || lookup(environment, "GLOO_SOCKET_IFNAME");
  if (is_named || (!one_node && lookup(environment, "NCCL_SOCKET_IFNAME"))) {
    const auto chosen = chosen_interface(settings, environment, list_interfaces(), toward_master);
    if (!one_node) return chosen->address;
  }
  return one_node || toward_master.empty() ? "127.0.0.1" : toward_master;
}

}  // namespace cohort::detail
