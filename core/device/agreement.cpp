#include "device/agreement.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cstring>

#include "cohort/codec.hpp"
#include "os/text.hpp"

namespace cohort::detail {
namespace {

constexpr int fan_out = 8;

std::uint64_t weight_of(std::uint64_t source, std::uint64_t destination, std::uint64_t count) {
  const std::array words{source, destination, count};
  const std::uint64_t hash =
      stable_hash({reinterpret_cast<const char*>(words.data()), sizeof words});
  // Sums of the plain hashes of similar inputs could cancel.
  return (hash ^ (hash >> 32U)) * (hash | 1U);
}

void merge(std::vector<Claim>& ours, const std::vector<Claim>& theirs) {
  ours.resize(std::min(ours.size(), theirs.size()));
  for (std::size_t i = 0; i < ours.size(); ++i) {
    const bool same =
        std::memcmp(&ours[i].signature, &theirs[i].signature, sizeof(cohort_signature)) == 0;
    ours[i].differs |= same ? theirs[i].differs : 1;
    ours[i].balance += theirs[i].balance;
  }
}

Agreement::Verdict judge(const std::vector<Claim>& claims) {
  const auto bad = std::find_if(claims.begin(), claims.end(), [](const Claim& claim) {
    return claim.differs != 0 || claim.balance != 0;
  });
  return {static_cast<std::uint64_t>(bad - claims.begin()), bad != claims.end() ? 1U : 0U};
}

}  // namespace

Claim claim_of(const Request& request, int rank) {
  Claim claim{request.signature, 0, 0};
  if (request.operation != Operation::all_to_all_v) return claim;
  for (std::size_t peer = 0; peer < request.in_counts.size(); ++peer) {
    claim.balance += weight_of(rank, peer, request.in_counts[peer]);
    claim.balance -= weight_of(peer, rank, request.out_counts[peer]);
  }
  return claim;
}

std::optional<Agreement::Verdict> Agreement::settle(std::vector<Claim>& claims, Seconds period,
                                                    const std::function<void()>& meanwhile) {
  ++round_;
  const int first_child = (topology_.rank * fan_out) + 1;
  const int children_end = std::min(first_child + fan_out, topology_.size());
  for (int child = first_child; child < children_end; ++child) {
    const auto theirs = take(key("up", child), period, meanwhile);
    if (!theirs) return std::nullopt;
    merge(claims, decode<std::vector<Claim>>(*theirs));
  }
  std::optional<std::string> verdict;
  if (topology_.rank == 0) {
    verdict = encode(judge(claims));
  } else {
    job_.control().send(Set{key("up", topology_.rank), encode(claims)});
    verdict = take(key("down", topology_.rank), period, meanwhile);
    if (!verdict) return std::nullopt;
  }
  for (int child = first_child; child < children_end; ++child) {
    job_.control().send(Set{key("down", child), *verdict});
  }
  return decode<Verdict>(*verdict);
}

std::string Agreement::key(const char* way, int rank) const {
  return fmt::format("{}/claims/{}/{}/{}", topology_.id, round_, way, rank);
}

std::optional<std::string> Agreement::take(const std::string& key, Seconds period,
                                           const std::function<void()>& meanwhile) const {
  Client& client = job_.control();
  const std::uint64_t request = client.new_request();
  client.send(Get{request, key});
  while (!job_.has_failed() && !client.is_retired()) {
    if (auto value = client.await_reply(request, deadline_in(period))) {
      client.send(Erase{key});
      return value;
    }
    meanwhile();
  }
  return std::nullopt;
}

}  // namespace cohort::detail
