// A list of descriptors that a forked child must close. Its copies of this process's sockets would
// otherwise keep them open, and hide this process's death from its peers.
#pragma once

#include <unistd.h>

#include <atomic>
#include <utility>
#include <vector>

#include "os/fd.hpp"

namespace cohort::detail {

/// It has no lock, so the child can read it whatever another thread was doing at the fork.
class PrivateDescriptors {
 public:
  /// It holds only descriptors whose numbers are below `limit`.
  explicit PrivateDescriptors(std::size_t limit) : is_listed_(limit) {}

  void add(const Fd& fd) { set(fd, true); }
  void remove(const Fd& fd) { set(fd, false); }

  void close_in_child() noexcept {
    for (std::size_t fd = 0; fd < is_listed_.size(); ++fd) {
      if (is_listed_[fd].exchange(false)) ::close(static_cast<int>(fd));
    }
  }

 private:
  void set(const Fd& fd, bool is_listed) {
    if (fd && std::cmp_less(fd.get(), is_listed_.size())) is_listed_[fd.get()] = is_listed;
  }

  std::vector<std::atomic<bool>> is_listed_;
};

}  // namespace cohort::detail
