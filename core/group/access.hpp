// The way from a Communicator to its Group, and back, for code inside libcohort.
#pragma once

#include "cohort/communicator.hpp"
#include "group/group.hpp"

namespace cohort::detail {

struct Access {
  /// Throws if the communicator's scope has ended.
  static Group& group(const Communicator& comm) { return comm.group(); }
  static Communicator handle(std::shared_ptr<Group> group) {
    return Communicator(std::move(group));
  }
};

}  // namespace cohort::detail
