// Reports each pass over a data loader to the control plane, which warns if the ranks' epochs
// differ.
#include "cohort/detail/loader_passes.hpp"

#include <fmt/format.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>

#include "cohort/parallel.hpp"
#include "cohort/world.hpp"
#include "group/access.hpp"
#include "os/text.hpp"

namespace cohort::detail {

struct SamplerView {
  explicit SamplerView(const DistributedSampler& sampler)
      : count(sampler.count_),
        options(sampler.options_),
        varies_by_epoch(!sampler.cumulative_weights_.empty() ||
                        options.shuffle.value_or(sampler.given_order_.empty())) {}

  [[nodiscard]] int rank() const { return options.rank ? *options.rank : get_rank(); }
  [[nodiscard]] int ranks() const {
    return options.world_size ? *options.world_size : get_world_size();
  }

  std::size_t count;
  SamplerOptions options;
  bool varies_by_epoch;
};

namespace {

// Null outside a scope, and in a forked child of a rank.
Group* usable_world() {
  try {
    return is_initialized() ? &Access::group(current()) : nullptr;
  } catch (const Error&) {
    return nullptr;
  }
}

}  // namespace

std::uint64_t current_moment(const DistributedSampler& sampler) {
  const SamplerView view(sampler);
  // Another thread may be reading ahead of the training loop, at a pace of its own.
  if (!view.varies_by_epoch || ::syscall(SYS_gettid) != ::getpid()) return 0;
  Group* const world = usable_world();
  if (world == nullptr || view.ranks() == 1) return 0;

  // The sampler does not say which group it divides the samples among, so this takes every group in
  // which this rank has the same rank and size.
  std::uint64_t moment = 0;
  auto groups = world->job().subgroups();
  groups.push_back(world->shared_from_this());
  for (const std::shared_ptr<Group>& group : groups) {
    const Topology& topology = group->topology();
    const bool fits = topology.size() == view.ranks() &&
                      (topology.size() == world->topology().size() ? world->topology().rank
                                                                   : topology.rank) == view.rank();
    if (!fits || group->recorder().is_coordinator()) continue;
    if (!group->is_idle()) return 0;
    moment += stable_hash(fmt::format("{} {} calls", group->recorder().entered(), topology.id));
  }
  return moment;
}

void report_pass(const DistributedSampler& sampler, const LoaderPass& pass, bool is_quiet) {
  Group* const world = usable_world();
  if (world == nullptr) return;
  const SamplerView view(sampler);
  const std::uint64_t loader =
      stable_hash(fmt::format("{} {} {} {} {}", view.count, view.options.seed,
                              static_cast<int>(view.options.tail), view.ranks(), pass.global_size));
  world->job().control.send(
      PassReport{loader, pass.moment, pass.epoch, pass.first_batch, is_quiet});
}

std::size_t count_padding(const DistributedSampler& sampler, std::size_t global_size,
                          std::size_t number, const Batch& share) {
  const SamplerView view(sampler);
  const std::size_t end = (number * global_size) + share.global_size;
  std::size_t padding = 0;
  for (std::size_t position = view.count; position < end; ++position) {
    if (static_cast<int>(position % view.ranks()) == view.rank()) ++padding;
  }
  return padding;
}

}  // namespace cohort::detail
