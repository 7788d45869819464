#include "scope/hierarchy_parts.hpp"

#include <fmt/format.h>

#include <numeric>

#include "call/validation.hpp"

namespace cohort::detail {
namespace {

// One connection, fed by one core, does not fill a fast link. So several ranks of a node each carry
// a slice on a rail of their own, as long as the slices are large.
constexpr int most_rails = 4;
constexpr std::size_t least_slice_bytes = 128 << 10;

// Only a part's members make it, so a backend that needs all ranks of a parent gets none.
const BackendInstance* usable_parent(const HierarchyPart* part) {
  return part != nullptr && part->instance().lets_members_make_groups() ? &part->instance()
                                                                        : nullptr;
}

}  // namespace

HierarchyPart::HierarchyPart(const BackendInstance& whole, const Backend& backend,
                             const std::string& name, std::vector<int> ranks,
                             const HierarchyPart* parent, std::vector<int> parent_ranks)
    : instance_(whole.services(), backend,
                whole.topology().select(whole.topology().id + '/' + name, std::move(ranks),
                                        whole.services().placement),
                usable_parent(parent), std::move(parent_ranks)) {
  instance_.agree_on_capabilities();
  // A stream-ordered backend takes no host memory.
  if (instance_.capabilities().has(COHORT_STREAM_ORDERED)) companion_.emplace(instance_, nullptr);
  executor_.emplace(transport(), whole.services().settings.checks);
}

void HierarchyPart::run(const Call& cause, Request request) {
  validate(request, instance_.topology().rank, instance_.topology().size());
  executor_->run(request, {.timeout_ns = cause.raw().timeout_ns});
}

void HierarchyPart::broadcast(const Call& cause, const Buffer& data, int root) {
  run(cause, {Operation::broadcast, {}, data, data, {}, root});
}

void HierarchyPart::forward(const Call& call) {
  const Topology& topology = instance_.topology();
  const auto counts = [&](const std::uint64_t* first) {
    return first != nullptr ? Counts(first, topology.size()) : Counts();
  };
  Request request{.operation = static_cast<Operation>(call.raw().operation),
                  .options = {},
                  .in = call.input(),
                  .out = call.output(),
                  .root = call.root(),
                  .in_counts = counts(call.raw().input_counts),
                  .out_counts = counts(call.raw().output_counts)};
  validate(request, topology.rank, topology.size());
  executor_->move(request, call.block_count(), call.raw().timeout_ns);
}

void HierarchyPart::exchange_by_transfers(const Call& call, int peer) const {
  const auto transfer = [&](Operation operation, const ConstBuffer& in, const Buffer& out) {
    cohort_call step = make_call(operation, in, out, in.count() + out.count());
    (operation == Operation::send ? step.destination : step.source) = peer;
    step.timeout_ns = call.raw().timeout_ns;
    transport().submit(step);
  };
  // A receive must know its length, whereas an exchange may bring less than it has room for.
  const auto send = [&] {
    const std::size_t length = call.input().count();
    transfer(Operation::send, {&length, sizeof length, DataType::byte}, {});
    transfer(Operation::send, call.input(), {});
  };
  // A send may wait for its receive, so the two ranks take turns. The higher one starts, because
  // in the eager round a rank beyond a power of two gets an answer only to what it has sent.
  const bool sends_first = instance_.topology().rank > peer;
  if (call.destination() >= 0 && sends_first) send();
  if (call.source() >= 0) {
    std::size_t length = 0;
    transfer(Operation::recv, {}, {&length, sizeof length, DataType::byte});
    transfer(Operation::recv, {}, clip(call.output(), 0, length));
  }
  if (call.destination() >= 0 && !sends_first) send();
}

HierarchyParts::HierarchyParts(const BackendInstance& whole, const HierarchyParts* parent,
                               std::vector<int> parent_ranks)
    : topology_(whole.topology()), by_node_(topology_.node_count), rail_count_(most_rails) {
  for (int rank = 0; rank < topology_.size(); ++rank)
    by_node_[topology_.nodes[rank]].push_back(rank);
  const Backend& inner = whole.backend().parts[0];
  const Backend& outer = whole.backend().parts[1];

  std::vector<int> everyone(topology_.size());
  std::iota(everyone.begin(), everyone.end(), 0);
  all_.emplace(whole, outer, "all", everyone, parent != nullptr ? &parent->all() : nullptr,
               std::move(parent_ranks));
  node_.emplace(whole, inner, fmt::format("node{}", own_node()), by_node_[own_node()], nullptr,
                std::vector<int>());
  for (const auto& ranks : by_node_)
    rail_count_ = std::min(rail_count_, static_cast<int>(ranks.size()));
  if (topology_.local_rank >= rail_count_) return;
  std::vector<int> carriers;
  carriers.reserve(by_node_.size());
  for (const auto& ranks : by_node_) carriers.push_back(ranks[topology_.local_rank]);
  rail_.emplace(whole, outer, fmt::format("rail{}", topology_.local_rank), carriers, &*all_,
                carriers);
}

int HierarchyParts::local_rank_of(int rank) const {
  const std::vector<int>& ranks = by_node_[topology_.nodes[rank]];
  return static_cast<int>(std::ranges::find(ranks, rank) - ranks.begin());
}

int HierarchyParts::rails_for(std::size_t bytes) const {
  return static_cast<int>(std::clamp<std::size_t>(bytes / least_slice_bytes, 1, rail_count_));
}

}  // namespace cohort::detail
