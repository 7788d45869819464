#include "group/compound_calls.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include <array>
#include <cstring>
#include <numeric>

#include "call/description.hpp"
#include "device/polling.hpp"
#include "device/staging_buffers.hpp"
#include "group/budget.hpp"
#include "os/text.hpp"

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

// One chunk of zeros crosses to the device, which then doubles it.
void zero_on_device(const DeviceRuntime& runtime, std::byte* data, std::size_t bytes,
                    const FailureLatch& failure) {
  if (bytes == 0) return;
  StagingLease staging(runtime);
  void* stream = staging->stream.get();
  std::size_t done = std::min(bytes, staging_chunk_bytes);
  std::memset(staging->pinned.get(), 0, done);
  runtime.copy_to_device(data, staging->pinned.get(), done, stream);
  for (; done < bytes; done *= 2)
    runtime.copy_on_device(data + done, data, std::min(done, bytes - done), stream);
  runtime.record(staging->event(0), stream);
  poll_until(failure, [&] { return runtime.has_passed(staging->event(0)); });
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
    if (shortage.empty()) memory = group.host_instance().allocate(bytes);
  };
  Request request = all_gather_of(own, demands, options);
  request.value_type = "host memory";
  group.call(Request(request), &obtain);
  if (!shortage.empty()) throw refusal(request, shortage);
  held += bytes;
  return {memory.get(), [memory, bytes, process](void* /*data*/) {
            if (holder == process) held -= bytes;
          }};
}

std::shared_ptr<void> allocate_device(Group& group, std::size_t bytes, const CallOptions& options) {
  using Problem = std::array<char, 256>;
  const DeviceRuntime runtime = group.job().select_device();
  const Request request{.operation = Operation::barrier,
                        .options = options,
                        .purpose = Purpose::allocate,
                        .value_type = "device memory"};
  std::vector<Problem> problems(group.topology().size());
  std::shared_ptr<void> memory;
  const Group::FollowUp obtain = [&] {
    Problem own{};
    try {
      auto from_backend = group.instance().allocate_device(bytes);
      if (from_backend) {
        memory = std::move(*from_backend);
      } else if (bytes != 0) {
        memory = runtime.new_memory(bytes);
      }
      zero_on_device(runtime, static_cast<std::byte*>(memory.get()), bytes, group.job().failure);
    } catch (const std::runtime_error&) {
      fmt::format("{} bytes: {}", bytes, text_of(std::current_exception()))
          .copy(own.data(), own.size() - 1);
    }
    group.job().failure.check();
    group.run_follow_up(all_gather_of(own, problems, options));
  };
  group.call(Request(request), &obtain);
  for (std::size_t rank = 0; rank < problems.size(); ++rank) {
    if (problems[rank][0] == '\0') continue;
    throw refusal(request, fmt::format("the device of rank {} cannot provide {}",
                                       group.topology().members[rank], problems[rank].data()));
  }
  return memory;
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
