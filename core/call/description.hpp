// Puts calls into words, for errors, warnings and the flight recorder.
#pragma once

#include <string>

#include "call/request.hpp"
#include "cohort/error.hpp"

namespace cohort::detail {

/// The public function that made the call: "all_reduce", "broadcast_value".
std::string name_function(Operation operation, Purpose purpose);

/// The arguments that a signature holds in full: "1000 float32 (sum)".
std::string describe_arguments(const cohort_signature& signature);

/// The arguments that it holds only as a digest: "counts [3, 0, 2]".
std::string describe_digested(const Request& request);

/// "[3, 0, 2]"
std::string name_counts(Counts counts);

/// "the tag 7"
std::string name_tag(int tag);

/// "train.cpp:40"
std::string name_call_site(const char* file, int line);
std::string name_call_site(const CallOptions& options);

/// The error for a call that is refused before any traffic: "all_reduce at train.cpp:40: ...".
Error refusal(const Request& request, std::string_view problem);

}  // namespace cohort::detail
