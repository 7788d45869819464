#include "group/compound_calls.hpp"

#include <unistd.h>

#include <numeric>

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

std::vector<std::string> all_gather_bytes(Group& group, const std::string& bytes,
                                          std::string_view type, Purpose purpose,
                                          const CallOptions& options) {
  const std::size_t size = bytes.size();
  std::vector<std::size_t> sizes(group.topology().size());
  std::string joined;
  const Group::FollowUp gather_contents = [&] {
    joined.resize(std::reduce(sizes.begin(), sizes.end()));
    group.run_follow_up({.operation = Operation::all_gather_v,
                         .options = options,
                         .in = bytes,
                         .out = joined,
                         .out_counts = sizes});
  };
  group.call({.operation = Operation::all_gather,
              .options = options,
              .in = {&size, 1},
              .out = sizes,
              .purpose = purpose,
              .value_type = type},
             &gather_contents);

  std::vector<std::string> all;
  all.reserve(sizes.size());
  std::size_t first = 0;
  for (const std::size_t count : sizes)
    all.push_back(joined.substr(std::exchange(first, first + count), count));
  return all;
}

void broadcast_bytes(Group& group, std::string& bytes, std::string_view type, int root,
                     const CallOptions& options) {
  std::size_t size = bytes.size();
  const Group::FollowUp broadcast_contents = [&] {
    bytes.resize(size);
    group.run_follow_up({Operation::broadcast, options, bytes, bytes, {}, root});
  };
  const Buffer count(&size, 1);
  group.call({.operation = Operation::broadcast,
              .options = options,
              .in = count,
              .out = count,
              .root = root,
              .purpose = Purpose::value,
              .value_type = type},
             &broadcast_contents);
}

}  // namespace cohort::detail
