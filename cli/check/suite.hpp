// The conformance suite: which cases each row of the table stands for.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "check/faults.hpp"
#include "check/memory.hpp"
#include "check/model.hpp"
#include "cohort/communicator.hpp"

namespace cohort::check {

/// The suite runs twice, because the round in which core compares the ranks' calls also carries
/// small payloads and acts as a barrier. It would hide those paths of the backend.
enum class Pass : std::uint8_t {
  direct,  ///< With `checks` off, and only the operations' rows.
  full,
};

/// What a row works with, on one rank. A wrong result never changes the calls that follow, so the
/// ranks stay in step.
struct Context {
  Communicator comm;
  Memory& memory;
  Pass pass;
  std::function<void(const std::string&)> fail;
  std::string verdict = "passed";  ///< The row's result if nothing fails.
  std::uint64_t seed = 0;
};

struct Row {
  std::string name;
  std::function<void(Context&)> run;
  bool has_direct_pass = false;
  std::optional<Fault> fault{};  ///< Set in place of `run`, for a row that needs a job of its own.
};

/// The rows, in order. `huge` adds the one for counts above 2^31.
[[nodiscard]] std::vector<Row> suite(bool huge);

}  // namespace cohort::check
