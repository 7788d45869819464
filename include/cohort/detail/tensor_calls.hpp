// The functions of libcohort with which the header-only libtorch adapter moves tensors. They are
// not for applications.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "cohort/communicator.hpp"

namespace cohort::detail {

/// The arguments of a collective on flat buffers, as `Communicator`'s methods take them.
struct TensorCall {
  Operation operation;
  ConstBuffer in;
  Buffer out;

  /// What the buffers do not show, such as "shape [2, 3]". It must be the same on all ranks, and is
  /// compared as part of the call's signature, so it costs no message.
  std::string_view description;

  Reduction reduction{};
  int root = -1;
  Counts in_counts{};
  Counts out_counts{};
};

/// Collective and blocking. Throws as `Communicator`'s methods do.
COHORT_API void call_on_tensors(const TensorCall& call, const Communicator& comm,
                                const CallOptions& options);

/// Collective. `broadcast_parameters`, where the ranks compare one description for each buffer. A
/// `MismatchError` names `caller` and shows the first description that differs. Programs that
/// were built with the adapter of release 1.0 call it.
COHORT_API void broadcast_described(const std::vector<Buffer>& buffers,
                                    const std::vector<std::string>& descriptions,
                                    std::string_view caller, int root, const Communicator& comm,
                                    const CallOptions& options);

/// Collective. `broadcast_parameters` for ranks that know that their lists are the same. They
/// compare only each call's signature, which includes `description`.
COHORT_API void broadcast_packed(const std::vector<Buffer>& buffers, std::string_view description,
                                 int root, const Communicator& comm, const CallOptions& options);

/// Makes later work on the stream `later` wait for the work that is on `earlier` now. The host does
/// not wait. Not collective. Throws `Error`.
COHORT_API void order_streams(Device device, void* earlier, void* later);

/// Warns, once in each process, that autograd does not record this plain collective.
COHORT_API void warn_of_lost_gradient(std::string_view operation, const Communicator& comm,
                                      const CallOptions& options);

/// Logs a warning on rank 0 of `comm` only. Use it for a warning that all ranks would give.
COHORT_API void warn_on_first_rank(std::string_view text, const Communicator& comm);

}  // namespace cohort::detail
