// Finds the line of the application's Python code that has led to a call.
#pragma once

#include <cstdint>
#include <optional>

#include "cohort/types.hpp"

namespace cohort::python {

/// The options of a call that the running Python code makes. It needs the GIL.
CallOptions options_here(std::optional<double> timeout = {}, std::uintptr_t stream = 0);

}  // namespace cohort::python
