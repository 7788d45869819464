// The one message from a stub, which the MPI launcher has started, to its worker. It has all that
// the worker needs to start MPI instead of the stub.
#pragma once

#include <optional>

#include "os/deadline.hpp"
#include "os/environment.hpp"
#include "os/fd.hpp"

namespace cohort::detail {

/// Hydra, the launcher of MPICH and Intel MPI, gives each rank an open socket. This variable holds
/// its descriptor.
inline constexpr const char* pmi_socket_variable = "PMI_FD";

struct StubMessage {
  Environment environment;
  Fd pmi_socket;  ///< Empty unless the launcher has given one.
};

/// Sends the variables, and a copy of the socket that they name, if any. Does nothing if the worker
/// has gone.
void send_stub_message(const Fd& worker, const Environment& environment);

/// None if the stub has gone or the deadline has passed.
std::optional<StubMessage> receive_stub_message(const Fd& stub, Deadline deadline);

}  // namespace cohort::detail
