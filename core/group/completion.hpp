// What a Work refers to.
#pragma once

#include "cohort/work.hpp"

namespace cohort::detail {

class Job;

class Completion {
 public:
  /// The one handle to this, which calls `release` in the end.
  Work handle() noexcept { return Work(this); }

  /// Returns when the operation has finished, or throws its error.
  virtual void wait() = 0;
  virtual bool done() = 0;
  virtual void order_stream(void* /*stream*/) { wait(); }

  /// The job that the operation belongs to.
  virtual Job& job() noexcept = 0;

  /// The handle is finished with this. `wait` has been called.
  virtual void release() noexcept = 0;

 protected:
  ~Completion() = default;
};

}  // namespace cohort::detail
