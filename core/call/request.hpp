// One call on its way from the public API to a backend.
#pragma once

#include <functional>
#include <span>
#include <string>

#include "cohort/buffer.hpp"
#include "cohort/plugin.h"
#include "health/recorder.hpp"

namespace cohort::detail {

class DeviceWork;

struct Request {
  Operation operation;
  CallOptions options;
  ConstBuffer in{};
  Buffer out{};
  Reduction reduction{};
  int root = -1;  ///< Also the peer of a send or recv.
  /// Per rank, where an uneven call splits that buffer.
  Counts in_counts{};
  Counts out_counts{};
  Purpose purpose = Purpose::plain;
  std::span<const Buffer> list{};  ///< For Purpose::list, in place of `in` and `out`.
  std::span<const int> ranks{};    ///< For Purpose::new_group.
  /// What the buffers hold, for the ranks to compare. For Purpose::value it is the mangled name of
  /// a C++ type; otherwise it is empty or in words, such as a tensor's shape.
  std::string_view value_type{};
  /// Runs after the operation as part of the same call, so in order and under its deadline.
  const std::function<void()>* then = nullptr;

  // Filled in by `validate`.

  cohort_signature signature{};
  /// The elements in the largest block; for all_to_all_v, only of this rank's.
  std::size_t block = 0;

  bool is_queued = false;  ///< Set by `Lane`, unless the caller's thread runs it at once.

  /// Set by `DeviceCalls`, unless the call goes straight onto the caller's stream.
  DeviceWork* device_work = nullptr;
};

constexpr bool is_reduction(Operation operation) {
  return operation == Operation::all_reduce || operation == Operation::reduce ||
         operation == Operation::reduce_scatter || operation == Operation::reduce_scatter_v;
}

/// Throws an `Error` for bad arguments. Otherwise it empties the buffers that this rank does not
/// use, and works out the signature.
void validate(Request& request, int rank, int size);

/// Refuses a send_recv whose halves overlap, or that is with this rank on one side only.
void validate_pair(const Request& send, const Request& recv, int rank);

/// Why a type and operator cannot be reduced, or null.
const char* objection_to(DataType type, Op op);

/// "[3, 0, 2]"
std::string name_counts(Counts counts);

/// The arguments that the signature holds only as a digest, in words.
std::string describe_details(const Request& request);

}  // namespace cohort::detail
