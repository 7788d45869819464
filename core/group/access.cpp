// The two members of Communicator that `Access` uses. They are defined in a lower layer than the
// rest of the class, so that a scope can hold the handle of its world.
#include "group/access.hpp"

namespace cohort {

Communicator::Communicator(std::shared_ptr<detail::Group> group) noexcept
    : group_(std::move(group)) {}

detail::Group& Communicator::group() const {
  if (group_ == nullptr) throw Error("this communicator has been moved from");
  if (group_->is_closed()) detail::throw_scope_ended();
  return *group_;
}

}  // namespace cohort
