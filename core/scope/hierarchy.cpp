#include "scope/hierarchy.hpp"

#include <fmt/format.h>

#include "cohort/dist_model.hpp"
#include "os/text.hpp"
#include "scope/hierarchy_parts.hpp"
#include "scope/hierarchy_reductions.hpp"
#include "scope/rail_chunk.hpp"

namespace cohort::detail {
namespace {

// An all_reduce goes in chunks, and crosses the network as a ring. Each step of that ring carries
// this much: enough to hide a link's latency, and with few nodes so little that the chunk is still
// in the cache when it has crossed the network.
constexpr std::size_t step_bytes = 512 << 10;

// Below this, a call is quicker in one round among all ranks than in three stages.
constexpr std::size_t eager_bytes = 1 << 10;

// Data that several ranks of a node need, or that they reduce, crosses the network once for the
// node, on the rails. In a gather, a scatter or an all_to_all, each block has one source and one
// destination, so it goes straight there.
class Hierarchy final : public DistModel {
 public:
  explicit Hierarchy(const Host& host)
      : parts_(*static_cast<const BackendInstance*>(host.raw().context),
               host.parent() != nullptr ? &static_cast<Hierarchy*>(host.parent())->parts_ : nullptr,
               std::vector(host.parent_ranks().begin(), host.parent_ranks().end())),
        reductions_(parts_, scratch_) {}

  [[nodiscard]] int get_rank() const override { return parts_.topology().rank; }
  [[nodiscard]] int get_local_rank() const override { return parts_.topology().local_rank; }
  [[nodiscard]] int get_world_size() const override { return parts_.topology().size(); }
  [[nodiscard]] bool reduces(DataType type, Op op) const override {
    return op != Op::avg || (type == DataType::float16 && outer().has(COHORT_EXCHANGE));
  }

  void capabilities(cohort_capabilities& capabilities) const override {
    constexpr auto submitted = 1U << COHORT_SEND | 1U << COHORT_RECV | 1U << COHORT_EXCHANGE;
    capabilities.operations &= outer().operations | ~std::uint64_t{submitted};
    capabilities.flags = outer().flags & (COHORT_CLOSES_TOGETHER | Capabilities::slow_calls);
    capabilities.max_bytes = max_bytes();
    capabilities.reduce_piece_bytes = chunk_bytes();
    capabilities.eager_bytes = std::min<std::size_t>(eager_bytes, outer().eager_bytes);
  }

  void all_reduce(const Call& call) override { reductions_.all_reduce(call); }
  void reduce(const Call& call) override { reductions_.reduce(call); }
  void reduce_scatter(const Call& call) override { reductions_.reduce_scatter(call); }
  void reduce_scatter_v(const Call& call) override { reductions_.reduce_scatter(call); }

  // A root that is a carrier uses its own rail, so the data leaves before the root's node copies
  // it.
  void broadcast(const Call& call) override {
    const int root_node = parts_.topology().nodes[call.root()];
    const int local_root = parts_.local_rank_of(call.root());
    const int carrier = local_root < parts_.rail_count() ? local_root : 0;
    const bool node_goes_first = parts_.own_node() == root_node && carrier != local_root;
    for (std::size_t first = 0; first < call.output().count(); first += chunk_bytes()) {
      const Buffer data = clip(call.output(), first, chunk_bytes());
      if (node_goes_first) parts_.node().broadcast(call, data, local_root);
      if (get_local_rank() == carrier) parts_.rail().broadcast(call, data, root_node);
      if (!node_goes_first) parts_.node().broadcast(call, data, carrier);
    }
  }

  void all_gather(const Call& call) override {
    const BlockChunks chunks = rail_chunks_of(call, call.raw().output_counts, get_world_size());
    for (std::size_t index = 0; index < chunks.size(); ++index) {
      const RailChunk chunk(parts_, chunks, index, scratch_, DataType::byte);
      chunk.gather_to_carriers(call, chunks.in_block(call.input(), index, get_rank()));
      if (chunk.carried().count() != 0)
        gather_in_place(parts_.rail(), call, chunk.local(), chunk.carried(), chunk.local_counts());
      gather_in_place(parts_.node(), call, chunk.carried(), chunk.whole(), chunk.carried_counts());
      for (int rank = 0; rank < get_world_size(); ++rank)
        copy(chunk.piece_of(rank), chunks.in_whole(call.output(), index, rank));
    }
  }
  void all_gather_v(const Call& call) override { all_gather(call); }

  void gather(const Call& call) override { parts_.all().forward(call); }
  void gather_v(const Call& call) override { parts_.all().forward(call); }
  void scatter(const Call& call) override { parts_.all().forward(call); }
  void scatter_v(const Call& call) override { parts_.all().forward(call); }
  void all_to_all(const Call& call) override { parts_.all().forward(call); }
  void all_to_all_v(const Call& call) override { parts_.all().forward(call); }

  void barrier(const Call& call) override { parts_.all().run(call, {Operation::barrier, {}}); }
  void send(const Call& call) override { parts_.all().transport().submit(call.raw()); }
  void recv(const Call& call) override { parts_.all().transport().submit(call.raw()); }
  // Without a limit on calls, core derives nothing from exchanges. They then serve only the eager
  // round, in which an exchange has a single peer.
  void exchange(const Call& call) override {
    const int peer = std::max(call.destination(), call.source());
    const Capabilities& inner = parts_.node().transport().capabilities();
    if (max_bytes() == 0 && parts_.topology().nodes[peer] == parts_.own_node() &&
        inner.has(COHORT_SEND) && inner.has(COHORT_RECV) && inner.max_bytes >= 2 * eager_bytes) {
      return parts_.node().exchange_by_transfers(call, parts_.local_rank_of(peer));
    }
    parts_.all().transport().submit(call.raw());
  }
  std::shared_ptr<void> allocate(std::size_t bytes) override {
    return parts_.node().instance().allocate(bytes);
  }

  // Each part is aborted and finalized as an instance of its own.
  void finalize() override {}

 private:
  [[nodiscard]] const Capabilities& outer() const {
    return parts_.all().transport().capabilities();
  }
  // The parts cut collectives to their own limits. So a limit is needed only if the chunks of a
  // send would exceed it, since those reach the outer backend as they are.
  [[nodiscard]] std::size_t max_bytes() const {
    return outer().max_bytes < staging_chunk_bytes ? outer().max_bytes : 0;
  }
  [[nodiscard]] std::size_t chunk_bytes() const {
    return step_bytes * parts_.rail_count() * parts_.by_node().size();
  }

  static void gather_in_place(HierarchyPart& part, const Call& cause, const Buffer& own,
                              const Buffer& all, Counts counts) {
    part.run(cause, {Operation::all_gather_v, {}, own, all, {}, -1, {}, counts});
  }

  HierarchyParts parts_;
  Scratch scratch_;
  HierarchyReductions reductions_;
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
