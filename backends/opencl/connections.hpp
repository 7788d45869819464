// Connects each rank of the job to each other one by TCP.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "backends/opencl/descriptor.hpp"
#include "cohort/host.hpp"

namespace cohort::opencl {

/// Two ranks have one connection for each of these, because the collectives and the transfers of a
/// batch must not wait for each other.
enum class Traffic : std::uint8_t { collectives, transfers };
inline constexpr std::size_t kinds_of_traffic = 2;

/// Non-blocking sockets, by peer and then by `Traffic`. A rank has none to itself.
using Connections = std::vector<std::array<Descriptor, kinds_of_traffic>>;

/// Collective. Each rank listens on `Host::address()` until its peers have connected, and admits
/// only those who know a secret that it has put in the job's store.
Connections connect_ranks(const Host& host);

}  // namespace cohort::opencl
