#include "control/closings.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "control/report.hpp"

namespace cohort::detail {
namespace {

Traffic traffic_with(const Close& close, int peer) {
  const auto found = std::ranges::find(close.traffic, peer, &Traffic::peer);
  return found != close.traffic.end() ? *found : Traffic{};
}

}  // namespace

void Closings::add(int rank, const Close& close) {
  auto& [closes, earliest] = groups_[close.group];
  closes[rank] = close;
  if (earliest < 0 || close.collectives < closes[earliest].collectives) earliest = rank;
}

Closings::ClosesByRank Closings::take_if_complete(const Close& close) {
  if (std::cmp_less(groups_.at(close.group).closes.size(), close.size)) return {};
  return std::move(groups_.extract(close.group).mapped().closes);
}

std::optional<Failure> Closings::find_early_leaver(int rank, const CallWait& wait,
                                                   const RankViews& ranks) const {
  const auto group = groups_.find(wait.group);
  if (group == groups_.end()) return std::nullopt;
  const int leaver = wait.kind == CallKind::collective ? group->second.earliest : wait.peer;
  const auto found = group->second.closes.find(leaver);
  if (found == group->second.closes.end()) return std::nullopt;
  const Close& close = found->second;
  const std::uint64_t calls = wait.kind == CallKind::collective ? close.collectives
                              : wait.kind == CallKind::send     ? traffic_with(close, rank).received
                                                                : traffic_with(close, rank).sent;
  if (calls >= wait.call.number) return std::nullopt;
  const bool is_world = wait.group == world_id;
  return Failure{
      Failure::Kind::left_early, leaver,
      fmt::format("rank {} {} early, so {} can never finish{}", leaver,
                  is_world || ranks[leaver].left ? "left its scope" : "dropped its group",
                  name_wait(wait), is_world ? name_last_call(ranks[leaver]) : "")};
}

std::optional<Failure> Closings::find_unreceived(const ClosesByRank& closes) {
  for (const auto& [sender, close] : closes) {
    for (const Traffic& traffic : close.traffic) {
      const auto peer = closes.find(traffic.peer);
      if (peer == closes.end() || traffic_with(peer->second, sender).received >= traffic.sent)
        continue;
      return Failure{Failure::Kind::peer, traffic.peer,
                     fmt::format("rank {} left without receiving message #{} from rank {}",
                                 traffic.peer, traffic.sent, sender)};
    }
  }
  return std::nullopt;
}

}  // namespace cohort::detail
