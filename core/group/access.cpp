#include "group/access.hpp"

// It is defined here, below the rest of the class, so that a scope can make its world's handle.
cohort::Communicator::Communicator(std::shared_ptr<detail::Group> group) noexcept
    : group_(std::move(group)) {}
