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

/// All but the link-local ones, which no other node could use as they stand. IPv4 comes first.
std::vector<Interface> list_interfaces();

/// Whether the text itself says loopback. A name that resolves to 127.0.1.1 here does not: on other
/// nodes it means this machine.
bool is_loopback(const std::string& host);

/// For a caller whom another node has refused.
inline constexpr const char* loopback_hint =
    " (a node that is given 127.0.0.1 as its own address listens only there)";

/// The address from which this machine would reach `host`. It sends nothing there.
std::optional<std::string> address_toward(const std::string& host);

/// What the `interface` setting, GLOO_SOCKET_IFNAME or NCCL_SOCKET_IFNAME picks, if one is set.
/// Among several it prefers the address `hint`, then that one's family. Throws an `Error` that
/// lists the interfaces if none fits.
std::optional<Interface> chosen_interface(const Settings& settings, const Environment& environment,
                                          const std::vector<Interface>& interfaces,
                                          const std::string& hint);

}  // namespace cohort::detail
