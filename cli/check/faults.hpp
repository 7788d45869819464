// The rows of the conformance suite that make a job fail, each of which spawns a job of its own.
#pragma once

#include <cstdint>
#include <string>

#include "cohort/options.hpp"

namespace cohort::check {

/// What the last rank does while the others wait for it in an all_reduce.
enum class Fault : std::uint8_t {
  absence,  ///< It never makes the call, which must time out.
  death,    ///< It is killed.
};

struct FaultVerdict {
  bool has_failed = false;
  std::string text;
};

/// Follows each other rank through the error, the end of its device work and the end of its scope.
/// `options` must spawn at least two ranks, all on this node. Whatever the backend's calls do, the
/// ranks are gone after the timeout, the abort timeout and a few seconds.
[[nodiscard]] FaultVerdict check_fault(Fault fault, const std::string& backend, Options options,
                                       bool on_device);

}  // namespace cohort::check
