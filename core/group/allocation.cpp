#include "group/allocation.hpp"

#include <unistd.h>

#include "call/description.hpp"
#include "group/budget.hpp"

namespace cohort::detail {
namespace {

template <class T>
Request all_gather_of(const T& own, std::vector<T>& all, const CallOptions& options) {
  return {.operation = Operation::all_gather,
          .options = options,
          .in = {&own, sizeof own, DataType::byte},
          .out = {all.data(), all.size() * sizeof own, DataType::byte},
          .purpose = Purpose::allocate};
}

}  // namespace

std::shared_ptr<void> allocate(Group& group, std::size_t bytes, const CallOptions& options) {
  // The bytes that this process has allocated and not freed. A forked worker starts again from 0,
  // or each would count its parent's.
  static std::atomic<std::uint64_t> held = 0;
  static std::atomic<pid_t> holder = 0;
  const pid_t process = ::getpid();
  if (holder.exchange(process) != process) held = 0;

  const Topology& topology = group.topology();
  const MemoryDemand own{bytes, held};
  std::vector<MemoryDemand> demands(topology.size());
  std::string shortage;
  std::shared_ptr<void> memory;
  // All ranks decide from the same figures, so they all allocate or all refuse.
  const Group::FollowUp obtain = [&] {
    if (needs_bounds(demands)) {
      const auto own_bounds = memory_bounds();
      std::vector<std::array<MemoryBound, 2>> bounds(demands.size());
      group.run_follow_up(all_gather_of(own_bounds, bounds, options));
      shortage = find_shortage(demands, bounds, topology.nodes, topology.members);
    }
    if (shortage.empty()) memory = group.instance().allocate(bytes);
  };
  group.call(all_gather_of(own, demands, options), &obtain);
  if (!shortage.empty()) throw refusal(all_gather_of(own, demands, options), shortage);
  held += bytes;
  return {memory.get(), [memory, bytes, process](void* /*data*/) {
            if (holder == process) held -= bytes;
          }};
}

}  // namespace cohort::detail
