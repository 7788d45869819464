// Carries exceptions between C++ and Python.
#pragma once

#include <exception>
#include <functional>

#include "binding.hpp"
#include "cohort/error.hpp"
#include "cohort/types.hpp"

namespace cohort::python {

/// While the error of a call is being handled: throws it again, with the call's line if it lacks
/// that. A traceback cannot show where an async call was made.
[[noreturn]] void rethrow_with_call_site(const Error& error, const CallOptions& call);

/// For one call into libcohort that calls back into Python. libcohort decides by an exception's
/// type and reports its text, so it gets a C++ exception in place of Python's. If that comes out
/// again, the caller gets the original, with its traceback.
class PythonCallbacks {
 public:
  /// Takes the GIL, and runs `callback`.
  void call(const std::function<void()>& callback);

  /// Runs `entry`, which enters libcohort and releases the GIL itself.
  void around(const std::function<void()>& entry);

 private:
  std::exception_ptr original_;
  std::exception_ptr substitute_;
};

}  // namespace cohort::python
