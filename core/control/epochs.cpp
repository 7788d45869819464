#include "control/epochs.hpp"

#include <fmt/format.h>

#include <algorithm>

namespace cohort::detail {

std::vector<std::string> EpochComparison::add(int rank, const PassReport& report) {
  const Start start(report.epoch, report.first_batch);
  Deferred& deferred = deferred_[rank][report.loader];
  if (deferred.sync_point != report.sync_point) {
    compare_deferred(report.loader, deferred);
    deferred = {report.sync_point, {rank, {}}};
  }
  if (report.is_local) {
    deferred.local.rank = rank;
    deferred.local.starts.insert(start);
  } else {
    Reports& reports = reports_at({report.loader, report.sync_point});
    const std::size_t index = reports.count_by_rank[rank]++;
    if (index == reports.with_collectives.size()) reports.with_collectives.emplace_back();
    compare(report.loader, reports.with_collectives[index], {rank, {start}});
  }
  return std::exchange(due_, {});
}

std::vector<std::string> EpochComparison::leave(int rank) {
  for (auto& [loader, deferred] : deferred_[rank]) compare_deferred(loader, deferred);
  deferred_.erase(rank);
  return std::exchange(due_, {});
}

// Ranks that make collectives together are never far apart, so old sync points can be forgotten.
EpochComparison::Reports& EpochComparison::reports_at(const Key& key) {
  constexpr std::size_t most_kept = 256;
  const auto [entry, is_new] = reports_.try_emplace(key);
  if (is_new) by_age_.push_back(key);
  if (by_age_.size() > most_kept) {
    reports_.erase(by_age_.front());
    by_age_.pop_front();
  }
  return entry->second;
}

void EpochComparison::compare_deferred(std::uint64_t loader, Deferred& deferred) {
  if (deferred.local.starts.empty()) return;
  compare(loader, reports_at({loader, deferred.sync_point}).local, std::move(deferred.local));
}

// The ranks agree if one rank's passes include the other's. `known` becomes the larger set.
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
      "others left out; each pass over a loader, even a look at begin(), uses up an epoch, so call "
      "loader->set_epoch(epoch) on every rank, or load the same position on all",
      first, second));
}

}  // namespace cohort::detail
