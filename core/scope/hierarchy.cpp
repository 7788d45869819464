#include "scope/hierarchy.hpp"

#include <fmt/format.h>

#include <numeric>

#include "cohort/dist_model.hpp"
#include "host/engine.hpp"
#include "os/text.hpp"

namespace cohort::detail {
namespace {

// A piece gives each step of a lane's ring this much: enough to hide a link's latency, and with few
// nodes so little that the piece is still in the cache when it has crossed the network.
constexpr std::size_t step_bytes = 512 << 10;

// Below this, a call is quicker in one round among all ranks than in three stages.
constexpr std::size_t eager_bytes = 1 << 10;

// One connection, fed by one core, does not fill a fast link. So several ranks of a node each carry
// a slice, as long as the slices are large.
constexpr std::size_t most_lanes = 4;
constexpr std::size_t least_slice_bytes = 128 << 10;

// A communicator of some of the ranks, without a queue or a check of its own.
class Part {
 public:
  Part(const Transport& whole, const Backend& backend, const std::string& name,
       const std::vector<int>& ranks, const Transport* parent, std::vector<int> parent_ranks)
      : transport_(whole.job(), backend, select(whole, name, ranks), parent,
                   std::move(parent_ranks)) {
    transport_.settle();
    engine_.emplace(transport_);
  }

  void run(const Call& cause, Request request) {
    validate(request, transport_.topology().rank, transport_.topology().size());
    engine_->run(request, false, cause.raw().timeout_ns);
  }

  void broadcast(const Call& cause, Buffer data, int root) {
    run(cause,
        {.operation = Operation::broadcast, .options = {}, .in = data, .out = data, .root = root});
  }

  [[nodiscard]] const Transport& transport() const { return transport_; }

 private:
  static Topology select(const Transport& whole, const std::string& name, std::vector<int> ranks) {
    for (int& rank : ranks) rank = whole.topology().members[rank];
    return {whole.topology().id + '/' + name, std::move(ranks), whole.job().rank,
            whole.job().nodes};
  }

  Transport transport_;
  std::optional<Engine> engine_;
};

// Lane i joins local rank i of every node. There are no more lanes than the smallest node has
// ranks, so nodes may differ in size. Core derives the other reductions from all_reduce, and the
// other transfers from exchanges among all ranks.
class Hierarchy final : public DistModel {
 public:
  explicit Hierarchy(const Host& host)
      : whole_(*static_cast<const Transport*>(host.raw().context)),
        topology_(whole_.topology()),
        by_node_(topology_.node_count) {
    for (int rank = 0; rank < topology_.size(); ++rank)
      by_node_[topology_.nodes[rank]].push_back(rank);
    const Backend& inner = whole_.backend().parts[0];
    const Backend& outer = whole_.backend().parts[1];

    std::vector<int> all(topology_.size());
    std::iota(all.begin(), all.end(), 0);
    const auto* parent = static_cast<const Hierarchy*>(host.parent());
    all_.emplace(whole_, outer, "all", all,
                 parent != nullptr ? &parent->all_->transport() : nullptr,
                 std::vector(host.parent_ranks().begin(), host.parent_ranks().end()));
    node_.emplace(whole_, inner, fmt::format("node{}", node()), by_node_[node()], nullptr,
                  std::vector<int>());
    for (const auto& ranks : by_node_) lane_count_ = std::min(lane_count_, ranks.size());
    if (local_rank() >= lane_count_) return;
    std::vector<int> lane;
    lane.reserve(by_node_.size());
    for (const auto& ranks : by_node_) lane.push_back(ranks[local_rank()]);
    lane_.emplace(whole_, outer, fmt::format("lane{}", local_rank()), lane, &all_->transport(),
                  lane);
  }

  [[nodiscard]] int get_rank() const override { return topology_.rank; }
  [[nodiscard]] int get_local_rank() const override { return topology_.local_rank; }
  [[nodiscard]] int get_world_size() const override { return topology_.size(); }
  [[nodiscard]] bool reduces(DataType /*type*/, Op op) const override { return op != Op::avg; }

  void capabilities(cohort_capabilities& capabilities) const override {
    const cohort_capabilities& outer = all_->transport().capabilities();
    constexpr auto forwarded = 1U << COHORT_SEND | 1U << COHORT_RECV | 1U << COHORT_EXCHANGE;
    capabilities.operations &= outer.operations | ~std::uint64_t{forwarded};
    capabilities.flags = outer.flags & COHORT_CLOSES_TOGETHER;
    capabilities.max_bytes = outer.max_bytes;
    capabilities.reduce_piece_bytes = step_bytes * lane_count_ * by_node_.size();
    capabilities.eager_bytes = std::min<std::size_t>(eager_bytes, outer.eager_bytes);
  }

  void all_reduce(const Call& call) override {
    const Buffer out = call.output();
    const std::size_t lanes =
        std::clamp<std::size_t>(out.size_bytes() / least_slice_bytes, 1, lane_count_);
    const std::size_t slice = (out.count() + lanes - 1) / lanes;
    counts_.clear();
    for (std::size_t i = 0; i < by_node_[node()].size(); ++i)
      counts_.push_back(clip(out, i * slice, slice).count());
    const Buffer ours = clip(out, local_rank() * slice, slice);

    // A reduce_scatter moves less, but would leave a large node's arithmetic to a few of its ranks.
    if (counts_.size() <= 2 * lanes) {
      node_->run(call,
                 {Operation::reduce_scatter_v, {}, call.input(), ours, call.op(), -1, counts_});
    } else {
      node_->run(call, {Operation::all_reduce, {}, call.input(), out, call.op()});
    }
    if (ours.count() != 0) lane_->run(call, {Operation::all_reduce, {}, ours, ours, call.op()});
    node_->run(call, {Operation::all_gather_v, {}, ours, out, {}, -1, {}, counts_});
  }

  void broadcast(const Call& call) override {
    const int source = topology_.nodes[call.root()];
    const std::vector<int>& ranks = by_node_[source];
    const auto local_root =
        static_cast<int>(std::find(ranks.begin(), ranks.end(), call.root()) - ranks.begin());
    if (node() == source) node_->broadcast(call, call.output(), local_root);
    if (local_rank() == 0) lane_->broadcast(call, call.output(), source);
    if (node() != source) node_->broadcast(call, call.output(), 0);
  }

  // The blocks travel sorted by node, and are put in rank order at the end.
  void all_gather(const Call& call) override {
    const std::size_t block = call.block_count();
    const std::size_t piece = std::max<std::size_t>(scratch_limit / topology_.size(), 1);
    for (std::size_t first = 0; first < block; first += piece) {
      const ConstBuffer part = clip(call.input(), first, piece);
      const Buffer sorted = scratch_.get(part.count() * topology_.size());
      counts_.clear();
      for (const auto& ranks : by_node_) counts_.push_back(part.count() * ranks.size());
      const Buffer ours =
          sorted.slice(std::accumulate(counts_.begin(), counts_.begin() + node(), std::size_t{0}),
                       counts_[node()]);
      node_->run(call, {Operation::gather, {}, part, ours, {}, 0});
      if (local_rank() == 0)
        lane_->run(call, {Operation::all_gather_v, {}, ours, sorted, {}, -1, {}, counts_});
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
    return node_->transport().allocate(bytes);
  }

  // Each part is aborted and finalized by its own transport.
  void finalize() override {}

 private:
  [[nodiscard]] int node() const { return topology_.nodes[topology_.rank]; }
  [[nodiscard]] std::size_t local_rank() const { return topology_.local_rank; }

  const Transport& whole_;
  const Topology& topology_;
  std::vector<std::vector<int>> by_node_;
  std::optional<Part> all_;
  std::optional<Part> node_;
  std::optional<Part> lane_;
  std::size_t lane_count_ = most_lanes;
  Scratch scratch_;
  std::vector<std::size_t> counts_;
};

}  // namespace

// A backend that limits the ranks on a node does so for want of devices.
bool can_compose(const Backend& inner, const Backend& outer) {
  return inner.has(COHORT_ONE_NODE) && !outer.has(COHORT_ONE_NODE) &&
         !outer.has(COHORT_OWN_WORLD) && outer.facts.local_rank_limit == 0;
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
