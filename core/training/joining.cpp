#include "training/joining.hpp"

#include <algorithm>
#include <array>

#include "control/store_client.hpp"
#include "group/access.hpp"

namespace cohort::detail {
namespace {

// The server erases a group's keys when the group ends.
std::string join_key(const Communicator& comm) {
  return Access::group(comm).topology().id + "/last-to-join";
}

bool store_names_this_rank(const Communicator& comm) {
  const StoreClient store(Access::group(comm).job().control);
  return store.try_get(join_key(comm), server_answer_timeout) == std::to_string(comm.get_rank());
}

}  // namespace

void announce_join(const Communicator& group) {
  if (group.get_world_size() == 1) return;
  StoreClient(Access::group(group).job().control)
      .set(join_key(group), std::to_string(group.get_rank()));
}

int find_last_to_join(const Communicator& group, const std::vector<int>& candidates,
                      const CallOptions& options) {
  if (candidates.size() == 1) return candidates.front();
  const bool is_candidate = std::ranges::binary_search(candidates, group.get_rank());
  // A rank's read follows its own write, but may overtake another rank's, and then both find
  // themselves. By the second attempt all the writes have arrived.
  for (int attempt = 0; attempt < 2; ++attempt) {
    const int found = is_candidate && store_names_this_rank(group) ? 1 : 0;
    std::array count_and_rank{found, found * group.get_rank()};
    group.all_reduce(count_and_rank, Op::sum, options);
    if (count_and_rank[0] == 1) return count_and_rank[1];
    if (count_and_rank[0] == 0) break;
  }
  return candidates.back();
}

void advise_join_if_left_early(const FailureLatch& failure) {
  if (!failure.is_set() || failure.get().kind != Failure::Kind::left_early) return;
  throw PeerError(
      failure.get().message + "\n  if the ranks' data is uneven, end each rank's loop with join()",
      failure.get().rank);
}

}  // namespace cohort::detail
