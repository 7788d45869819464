#include "device/store_comparison.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cstring>

#include "cohort/codec.hpp"
#include "os/text.hpp"

namespace cohort::detail {
namespace {

constexpr int fan_out = 8;

std::uint64_t hash_of_count(std::uint64_t source, std::uint64_t destination, std::uint64_t count) {
  const std::array words{source, destination, count};
  const std::uint64_t hash =
      stable_hash({reinterpret_cast<const char*>(words.data()), sizeof words});
  // Sums of the plain hashes of similar inputs could cancel.
  return (hash ^ (hash >> 32U)) * (hash | 1U);
}

void merge_summaries(std::vector<CallSummary>& ours, const std::vector<CallSummary>& theirs) {
  ours.resize(std::min(ours.size(), theirs.size()));
  for (std::size_t i = 0; i < ours.size(); ++i) {
    const bool same =
        std::memcmp(&ours[i].signature, &theirs[i].signature, sizeof(cohort_signature)) == 0;
    ours[i].differs |= same ? theirs[i].differs : 1;
    ours[i].balance += theirs[i].balance;
  }
}

StoreComparison::Verdict judge(const std::vector<CallSummary>& calls) {
  const auto bad = std::find_if(calls.begin(), calls.end(), [](const CallSummary& call) {
    return call.differs != 0 || call.balance != 0;
  });
  return {static_cast<std::uint64_t>(bad - calls.begin()), bad != calls.end() ? 1U : 0U};
}

}  // namespace

CallSummary summarise_call(const Request& request, int rank) {
  CallSummary call{request.signature, 0, 0};
  if (request.operation != Operation::all_to_all_v) return call;
  for (std::size_t peer = 0; peer < request.in_counts.size(); ++peer) {
    call.balance += hash_of_count(rank, peer, request.in_counts[peer]);
    call.balance -= hash_of_count(peer, rank, request.out_counts[peer]);
  }
  return call;
}

std::optional<StoreComparison::Verdict> StoreComparison::compare(
    std::vector<CallSummary>& calls, Seconds period, const std::function<void()>& meanwhile) {
  ++round_;
  const auto key = [&](const char* way, int rank) {
    return fmt::format("{}/signatures/{}/{}/{}", topology_.id, round_, way, rank);
  };
  const auto take = [&](const std::string& name) {
    auto value = store_.try_get(name, period, meanwhile);
    if (value) store_.erase(name);
    return value;
  };
  const int first_child = (topology_.rank * fan_out) + 1;
  const int children_end = std::min(first_child + fan_out, topology_.size());
  for (int child = first_child; child < children_end; ++child) {
    const auto theirs = take(key("up", child));
    if (!theirs) return std::nullopt;
    merge_summaries(calls, decode<std::vector<CallSummary>>(*theirs));
  }
  std::optional<std::string> verdict;
  if (topology_.rank == 0) {
    verdict = encode(judge(calls));
  } else {
    store_.set(key("up", topology_.rank), encode(calls));
    verdict = take(key("down", topology_.rank));
    if (!verdict) return std::nullopt;
  }
  for (int child = first_child; child < children_end; ++child) {
    store_.set(key("down", child), *verdict);
  }
  return decode<Verdict>(*verdict);
}

}  // namespace cohort::detail
