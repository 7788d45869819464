// Waits in libcohort without the GIL, in a way that Ctrl-C can end.
//
// Python runs its signal handlers on the main thread, and so not while that waits here. A handler
// in front of Python's therefore tells the thread of cohort/_watcher.py, which aborts the job if
// the main thread does not answer.
#pragma once

#include <functional>

#include "cohort/types.hpp"

namespace cohort::python {

/// Runs `action` without the GIL. A signal's Python exception takes the place of what it throws.
void without_gil(const std::function<void()>& action);

/// The same for the action that makes a call or waits for it, whose errors must name its line.
void without_gil(const CallOptions& call, const std::function<void()>& action);

/// Inside such an action: while it lives, the thread runs Python code and does not count as
/// waiting.
class BackInPython {
 public:
  BackInPython() noexcept;
  BackInPython(const BackInPython&) = delete;
  BackInPython& operator=(const BackInPython&) = delete;
  ~BackInPython();

 private:
  bool is_main_;
  bool was_waiting_ = false;
};

/// As `without_gil`, for a destructor, which must leave signals to its caller.
void quietly_without_gil(const std::function<void()>& action) noexcept;

}  // namespace cohort::python
