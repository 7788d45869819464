// Turns the ranks' records into a timeline and a summary.
#pragma once

#include <iosfwd>
#include <string>
#include <vector>

#include "tracing/tracer.hpp"

namespace cohort::detail {

/// Writes Chrome's trace format, with one process per rank. The part of a collective before its
/// last rank arrived is a slice of its own, with an arrow from that rank.
void write_timeline(std::ostream& out, const std::vector<TraceRecord>& records);

/// A table of calls, bytes and time per operation, and the rank that the others waited for most.
std::string summarise(const std::vector<TraceRecord>& records);

}  // namespace cohort::detail
