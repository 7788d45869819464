// A communicator as Python holds it.
#pragma once

#include <memory>
#include <tuple>
#include <utility>

#include "binding.hpp"
#include "cohort/communicator.hpp"
#include "interrupts.hpp"

namespace cohort::python {

/// Dropping the last handle of a group ends it, which may wait for the other members.
class Handle {
 public:
  explicit Handle(Communicator comm) : comm_(std::make_unique<Communicator>(std::move(comm))) {}
  Handle(Handle&&) noexcept = default;
  Handle& operator=(Handle&&) = delete;
  ~Handle() {
    // At exit the group is left to the scope, whose end reports the process's status instead.
    if (Py_IsInitialized() == 0) std::ignore = comm_.release();
    if (comm_ != nullptr) quietly_without_gil([this] { comm_.reset(); });
  }

  const Communicator& operator*() const { return *comm_; }
  const Communicator* operator->() const { return comm_.get(); }

 private:
  std::unique_ptr<Communicator> comm_;
};

}  // namespace cohort::python
