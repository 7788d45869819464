#include "group/values.hpp"

#include <numeric>

namespace cohort::detail {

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
