// This machine's network addresses, and the choice among them.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "settings/settings.hpp"

namespace cohort::detail {

/// One address of an interface that is up.
struct Interface {
  std::string name;
  std::string address;  ///< Numeric.
};

/// Leaves out link-local addresses, which no other node could use unchanged. IPv4 comes first.
std::vector<Interface> list_interfaces();

/// Whether `host` is "localhost" or a numeric loopback address. Another name that resolves to
/// 127.0.1.1 here does not count, since on other nodes it means this machine.
bool is_loopback(const std::string& host);

/// To be appended to the message that another node has refused a connection.
inline constexpr const char* loopback_hint =
    " (a node that is given 127.0.0.1 as its own address listens only there)";

/// What the `interface` setting, GLOO_SOCKET_IFNAME or NCCL_SOCKET_IFNAME picks, if one is set.
/// Among several it prefers the address `hint`, then that address's family. Throws an `Error` that
/// lists the interfaces if none fits.
std::optional<Interface> chosen_interface(const Settings& settings, const Environment& environment,
                                          const std::vector<Interface>& interfaces,
                                          const std::string& hint);

/// The numeric address that this rank's backend should use: loopback in a job on `one_node`, else
/// that of `chosen_interface`, else `toward_master`. The last is this end of the connection to rank
/// 0 or, on rank 0's node, the address at which another node reached it.
std::string data_address(const Settings& settings, const Environment& environment, bool one_node,
                         const std::string& toward_master);

}  // namespace cohort::detail
