// Tells the control plane that this rank is done with a communicator, and waits for the other
// members where that is needed.
#pragma once

#include <map>
#include <memory>
#include <mutex>

#include "health/watchdog.hpp"

namespace cohort::detail {

class Departure {
 public:
  Departure(Client& control, Watchdog& watchdog, const Settings& settings)
      : control_(control), watchdog_(watchdog), settings_(settings) {}

  /// Closes a group, and drops its backend instance. With `must_outlive_members` the instance is
  /// kept, if need be beyond this call, until all members have closed the group.
  void close_group(Close close, std::shared_ptr<void> instance, bool must_outlive_members);

  /// Closes the world, and waits for the other ranks to do so, at most for the timeout.
  void leave(Close close);

  /// Drops the instances that `close_group` still keeps.
  void drop_kept_instances();

 private:
  [[nodiscard]] bool has_server() const;

  Client& control_;
  Watchdog& watchdog_;
  const Settings& settings_;
  std::mutex mutex_;
  std::map<std::uint64_t, std::shared_ptr<void>> kept_;  ///< By the request of their `Close`.
};

}  // namespace cohort::detail
