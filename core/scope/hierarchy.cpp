#include "scope/hierarchy.hpp"

#include <fmt/format.h>

#include <numeric>

#include "call/validation.hpp"
#include "cohort/dist_model.hpp"
#include "device/host_companion.hpp"
#include "host/host_executor.hpp"
#include "os/text.hpp"

namespace cohort::detail {
namespace {

// An all_reduce goes in chunks, and crosses the network as a ring. Each step of that ring carries
// this much: enough to hide a link's latency, and with few
// nodes so little that the chunk is still in the cache when it has crossed the network.
constexpr std::size_t step_bytes = 512 << 10;

// Below this, a call is quicker in one round among all ranks than in three stages.
constexpr std::size_t eager_bytes = 1 << 10;

// One connection, fed by one core, does not fill a fast link. So several ranks of a node each carry
// a slice on a rail of their own, as long as the slices are large.
constexpr std::size_t most_rails = 4;
constexpr std::size_t least_slice_bytes = 128 << 10;

// An instance of one of the two backends on some of the ranks. Its calls need no queue and no
// signature check, since they are steps of a call that has had both.
class Part {
 public:
  Part(const BackendInstance& whole, const Backend& backend, const std::string& name,
       std::vector<int> ranks, const Part* parent, std::vector<int> parent_ranks)
      : instance_(whole.services(), backend,
                  whole.topology().select(whole.topology().id + '/' + name, std::move(ranks),
                                          whole.services().placement),
                  can_be_parent(parent) ? &parent->instance_ : nullptr, std::move(parent_ranks)) {
    instance_.agree_on_capabilities();
    // A stream-ordered backend takes no host memory.
    if (instance_.capabilities().has(COHORT_STREAM_ORDERED)) companion_.emplace(instance_, nullptr);
    executor_.emplace(transport(), whole.services().settings.checks);
  }

  void run(const Call& cause, Request request) {
    validate(request, instance_.topology().rank, instance_.topology().size());
    executor_->run(request, {.timeout_ns = cause.raw().timeout_ns});
  }

  void broadcast(const Call& cause, Buffer data, int root) {
    run(cause,
        {.operation = Operation::broadcast, .options = {}, .in = data, .out = data, .root = root});
  }

  [[nodiscard]] const BackendInstance& instance() const { return instance_; }
  [[nodiscard]] const Transport& transport() const {
    return companion_ ? companion_->instance() : instance_;
  }

 private:
  // Only a part's members make it, so a backend that needs all ranks of a parent gets none.
  static bool can_be_parent(const Part* part) {
    return part != nullptr && part->instance_.lets_members_make_groups();
  }

  BackendInstance instance_;
  std::optional<HostCompanion> companion_;
  std::optional<HostExecutor> executor_;
};

// It has three kinds of parts: one among all ranks, one inside each node, and the rails between the
// nodes. Rail i joins local rank i of every node. There are no more rails than the smallest node
// has ranks, so nodes may differ in size. Core derives the other reductions from all_reduce, and
// the other collectives from exchanges among all ranks.
class Hierarchy final : public DistModel {
 public:
  explicit Hierarchy(const Host& host)
      : whole_(*static_cast<const BackendInstance*>(host.raw().context)),
        topology_(whole_.topology()),
        by_node_(topology_.node_count) {
    for (int rank = 0; rank < topology_.size(); ++rank)
      by_node_[topology_.nodes[rank]].push_back(rank);
    const Backend& inner = whole_.backend().parts[0];
    const Backend& outer = whole_.backend().parts[1];

    std::vector<int> all(topology_.size());
    std::iota(all.begin(), all.end(), 0);
    const auto* parent = static_cast<const Hierarchy*>(host.parent());
    all_.emplace(whole_, outer, "all", all, parent != nullptr ? &*parent->all_ : nullptr,
                 std::vector(host.parent_ranks().begin(), host.parent_ranks().end()));
    node_.emplace(whole_, inner, fmt::format("node{}", node()), by_node_[node()], nullptr,
                  std::vector<int>());
    for (const auto& ranks : by_node_) rail_count_ = std::min(rail_count_, ranks.size());
    if (local_rank() >= rail_count_) return;
    std::vector<int> rail;
    rail.reserve(by_node_.size());
    for (const auto& ranks : by_node_) rail.push_back(ranks[local_rank()]);
    rail_.emplace(whole_, outer, fmt::format("rail{}", local_rank()), rail, &*all_, rail);
  }

  [[nodiscard]] int get_rank() const override { return topology_.rank; }
  [[nodiscard]] int get_local_rank() const override { return topology_.local_rank; }
  [[nodiscard]] int get_world_size() const override { return topology_.size(); }
  [[nodiscard]] bool reduces(DataType /*type*/, Op op) const override { return op != Op::avg; }

  void capabilities(cohort_capabilities& capabilities) const override {
    const cohort_capabilities& outer = all_->transport().capabilities();
    constexpr auto forwarded = 1U << COHORT_SEND | 1U << COHORT_RECV | 1U << COHORT_EXCHANGE;
    capabilities.operations &= outer.operations | ~std::uint64_t{forwarded};
    capabilities.flags = outer.flags & (COHORT_CLOSES_TOGETHER | Capabilities::slow_calls);
    capabilities.max_bytes = outer.max_bytes;
    capabilities.reduce_piece_bytes = step_bytes * rail_count_ * by_node_.size();
    capabilities.eager_bytes = std::min<std::size_t>(eager_bytes, outer.eager_bytes);
  }

  void all_reduce(const Call& call) override {
    const Buffer out = call.output();
    const std::size_t rails =
        std::clamp<std::size_t>(out.size_bytes() / least_slice_bytes, 1, rail_count_);
    const std::size_t slice = (out.count() + rails - 1) / rails;
    counts_.clear();
    for (std::size_t i = 0; i < by_node_[node()].size(); ++i)
      counts_.push_back(clip(out, i * slice, slice).count());
    const Buffer ours = clip(out, local_rank() * slice, slice);

    // A reduce_scatter moves less, but would leave a large node's arithmetic to a few of its ranks.
    if (counts_.size() <= 2 * rails) {
      node_->run(call,
                 {Operation::reduce_scatter_v, {}, call.input(), ours, call.op(), -1, counts_});
    } else {
      node_->run(call, {Operation::all_reduce, {}, call.input(), out, call.op()});
    }
    if (ours.count() != 0) rail_->run(call, {Operation::all_reduce, {}, ours, ours, call.op()});
    node_->run(call, {Operation::all_gather_v, {}, ours, out, {}, -1, {}, counts_});
  }

  void broadcast(const Call& call) override {
    const int source = topology_.nodes[call.root()];
    const std::vector<int>& ranks = by_node_[source];
    const auto local_root =
        static_cast<int>(std::find(ranks.begin(), ranks.end(), call.root()) - ranks.begin());
    if (node() == source) node_->broadcast(call, call.output(), local_root);
    if (local_rank() == 0) rail_->broadcast(call, call.output(), source);
    if (node() != source) node_->broadcast(call, call.output(), 0);
  }

  // The blocks travel sorted by node, and are put in rank order at the end.
  void all_gather(const Call& call) override {
    const std::size_t block = call.block_count();
    const std::size_t chunk = std::max<std::size_t>(scratch_limit / topology_.size(), 1);
    for (std::size_t first = 0; first < block; first += chunk) {
      const ConstBuffer part = clip(call.input(), first, chunk);
      const Buffer sorted = scratch_.get(part.count() * topology_.size());
      counts_.clear();
      for (const auto& ranks : by_node_) counts_.push_back(part.count() * ranks.size());
      const Buffer ours =
          sorted.slice(std::accumulate(counts_.begin(), counts_.begin() + node(), std::size_t{0}),
                       counts_[node()]);
      node_->run(call, {Operation::gather, {}, part, ours, {}, 0});
      if (local_rank() == 0)
        rail_->run(call, {Operation::all_gather_v, {}, ours, sorted, {}, -1, {}, counts_});
      node_->broadcast(call, sorted, 0);
      std::size_t place = 0;
      for (const auto& ranks : by_node_) {
        for (const int rank : ranks) {
          copy(sorted.slice(part.count() * place++, part.count()),
               call.output().slice((block * rank) + first, 0));
        }
      }
    }
  }

  void barrier(const Call& call) override { all_->run(call, {Operation::barrier, {}}); }
  void send(const Call& call) override { all_->transport().submit(call.raw()); }
  void recv(const Call& call) override { all_->transport().submit(call.raw()); }
  void exchange(const Call& call) override { all_->transport().submit(call.raw()); }
  std::shared_ptr<void> allocate(std::size_t bytes) override {
    return node_->instance().allocate(bytes);
  }

  // Each part is aborted and finalized as an instance of its own.
  void finalize() override {}

 private:
  [[nodiscard]] int node() const { return topology_.nodes[topology_.rank]; }
  [[nodiscard]] std::size_t local_rank() const { return topology_.local_rank; }

  const BackendInstance& whole_;
  const Topology& topology_;
  std::vector<std::vector<int>> by_node_;
  std::optional<Part> all_;
  std::optional<Part> node_;
  std::optional<Part> rail_;
  std::size_t rail_count_ = most_rails;
  Scratch scratch_;
  std::vector<std::size_t> counts_;
};

}  // namespace

// A backend that limits the ranks on a node needs a device for each, so it is no host backend.
bool can_compose(const Backend& inner, const Backend& outer) {
  return inner.has(COHORT_ONE_NODE) && !outer.has(COHORT_ONE_NODE) &&
         !outer.has(COHORT_OWN_WORLD) && outer.facts.local_rank_limit == 0 &&
         outer.facts.accelerator == nullptr;
}

Backend compose(Backend inner, Backend outer) {
  Backend both{inner.name + '+' + outer.name, "", make_plugin<Hierarchy>("composed")};
  if (!can_compose(inner, outer)) {
    throw Error(
        fmt::format("the backend {} cannot be composed: its first part must be for one node, "
                    "and its second a host backend that starts from the control plane, as in "
                    "\"shm+gloo\"",
                    quote(both.name)));
  }
  copy_text(fmt::format("{} and {}", inner.facts.version.text, outer.facts.version.text),
            both.facts.version);
  both.parts = {std::move(inner), std::move(outer)};
  return both;
}

}  // namespace cohort::detail
