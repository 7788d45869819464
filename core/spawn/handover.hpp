// What a stub hands to its worker, so that the worker can start MPI in the stub's place.
#pragma once

#include <optional>

#include "os/deadline.hpp"
#include "os/environment.hpp"
#include "os/fd.hpp"

namespace cohort::detail {

/// Hydra, the launcher of MPICH and Intel MPI, gives each rank an open socket, numbered here.
inline constexpr const char* pmi_socket_variable = "PMI_FD";

struct Handover {
  Environment environment;
  Fd pmi_socket;  ///< Empty unless the launcher has given one.
};

/// Sends the variables, and a copy of the socket that they name, if any. Does nothing if the worker
/// has gone.
void send_handover(const Fd& worker, const Environment& environment);

/// None if the stub has gone or the deadline has passed.
std::optional<Handover> receive_handover(const Fd& stub, Deadline deadline);

}  // namespace cohort::detail
