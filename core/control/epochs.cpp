#include "control/epochs.hpp"

#include <fmt/format.h>

#include <algorithm>

namespace cohort::detail {

std::vector<std::string> EpochComparison::add(int rank, const PassReport& report) {
  const Start start(report.epoch, report.first_batch);
  Unsettled& unsettled = unsettled_[rank][report.loader];
  if (unsettled.moment != report.moment) {
    settle(report.loader, unsettled);
    unsettled = {report.moment, {rank, {}}};
  }
  if (report.is_quiet) {
    unsettled.quiet.rank = rank;
    unsettled.quiet.starts.insert(start);
  } else {
    Moment& moment = moment_of({report.loader, report.moment});
    const std::size_t index = moment.reported[rank]++;
    if (index == moment.with_collectives.size()) moment.with_collectives.emplace_back();
    compare(report.loader, moment.with_collectives[index], {rank, {start}});
  }
  return std::exchange(due_, {});
}

std::vector<std::string> EpochComparison::leave(int rank) {
  for (auto& [loader, unsettled] : unsettled_[rank]) settle(loader, unsettled);
  unsettled_.erase(rank);
  return std::exchange(due_, {});
}

// Ranks that make collectives together are never far apart, so old moments can be forgotten.
EpochComparison::Moment& EpochComparison::moment_of(const Key& key) {
  constexpr std::size_t moments_kept = 256;
  const auto [entry, is_new] = moments_.try_emplace(key);
  if (is_new) by_age_.push_back(key);
  if (by_age_.size() > moments_kept) {
    moments_.erase(by_age_.front());
    by_age_.pop_front();
  }
  return entry->second;
}

void EpochComparison::settle(std::uint64_t loader, Unsettled& unsettled) {
  if (unsettled.quiet.starts.empty()) return;
  compare(loader, moment_of({loader, unsettled.moment}).quiet, std::move(unsettled.quiet));
}

// All is well if one rank's passes include the other's. `known` becomes the larger set.
void EpochComparison::compare(std::uint64_t loader, Passes& known, Passes passes) {
  if (passes.starts.size() > known.starts.size()) std::swap(known, passes);
  if (std::ranges::includes(known.starts, passes.starts) || known.rank == passes.rank) return;
  if (!warned_.insert(loader).second) return;

  const auto name = [](int rank, Start start) {
    return fmt::format("rank {} is in epoch {}{}", rank, start.first,
                       start.second == 0 ? "" : fmt::format(" from batch {}", start.second));
  };
  const auto [ours, theirs] = std::ranges::mismatch(known.starts, passes.starts);
  std::string first = name(known.rank, *ours);
  std::string second = name(passes.rank, *theirs);
  if (passes.rank < known.rank) std::swap(first, second);
  due_.push_back(fmt::format(
      "the ranks' data loaders are out of step: {}, but {}, so some samples are repeated and "
      "others "
      "left out; each pass over a loader, even a look at begin(), uses up an epoch, so call "
      "loader->set_epoch(epoch) on every rank, or load the same position on all",
      first, second));
}

}  // namespace cohort::detail
