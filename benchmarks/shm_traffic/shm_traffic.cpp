// shm_traffic [--check] RANKS...
//
// Counts the cache lines of shared memory that a rank reads or writes in one call on shm, and
// prints the mean over the ranks and, in brackets, the most of any. A line counts once for each
// access, but polling counts as one. The counts do not depend on the machine.
//
// With --check it fails if a mean for the last number of ranks is over 1.25 times that for the
// first.
#include <algorithm>
#include <cohort/cohort.hpp>
#include <cstdio>
#include <fstream>
#include <functional>

#include "backends/shm/shm_model.hpp"

namespace {

std::vector<std::pair<std::uintptr_t, std::uintptr_t>> shared_ranges;
double lines_touched = 0;

void find_shared_ranges() {
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    if (line.find("memfd:cohort") == std::string::npos) continue;
    shared_ranges.emplace_back(std::stoull(line, nullptr, 16),
                               std::stoull(line.substr(line.find('-') + 1), nullptr, 16));
  }
}

struct Case {
  const char* name;
  std::function<void()> call;
  bool grows = false;  // The data itself grows with the ranks.
};

// A size is that of the larger buffer. 768 KiB splits into whole cache lines for many rank counts.
std::vector<Case> cases(std::span<float> in, std::span<float> out, std::span<float> shared) {
  const auto ranks = [] { return static_cast<std::size_t>(cohort::get_world_size()); };
  return {
      {"barrier", [] { cohort::barrier(); }},
      {"all_reduce, 8 B", [=] { cohort::all_reduce(in.first(2)); }},
      {"all_reduce, 4 KiB", [=] { cohort::all_reduce(in.first(1024)); }},
      {"all_reduce, 768 KiB", [=] { cohort::all_reduce(in); }},
      {"The same from `allocate`", [=] { cohort::all_reduce(shared); }},
      {"broadcast, 8 B", [=] { cohort::broadcast(in.first(2)); }},
      {"broadcast, 768 KiB", [=] { cohort::broadcast(in); }},
      {"all_gather, 8 B a rank", [=] { cohort::all_gather(in.first(2), out.first(2 * ranks())); },
       true},
      {"all_gather, 768 KiB",
       [=] {
         const std::size_t block = in.size() / ranks();
         cohort::all_gather(in.first(block), out.first(block * ranks()));
       }},
      {"reduce_scatter, 768 KiB",
       [=] {
         const std::size_t block = in.size() / ranks();
         cohort::reduce_scatter(in.first(block * ranks()), out.first(block));
       }},
      {"all_to_all, 8 B a pair",
       [=] { cohort::all_to_all(in.first(2 * ranks()), out.first(2 * ranks())); }, true},
      {"all_to_all, 768 KiB",
       [=] {
         const std::size_t whole = in.size() / ranks() * ranks();
         cohort::all_to_all(in.first(whole), out.first(whole));
       }},
  };
}

std::vector<double> count_on_this_rank(int /*rank*/) {
  std::vector<float> in(192 << 10);
  std::vector<float> out(in.size());
  cohort::Allocation<float> shared = cohort::allocate<float>(in.size());
  find_shared_ranges();
  std::vector<double> counts;
  for (const Case& one : cases(in, out, {shared.data(), shared.size()})) {
    lines_touched = 0;
    one.call();
    counts.push_back(lines_touched);
  }
  return counts;
}

}  // namespace

void cohort::shm::count_access(const void* data, std::size_t bytes) noexcept {
  const auto first = reinterpret_cast<std::uintptr_t>(data);
  const auto holds = [&](const auto& range) {
    return range.first <= first && first < range.second;
  };
  if (bytes == 0 || std::ranges::none_of(shared_ranges, holds)) return;
  const std::size_t lines = ((first + bytes - 1) / line_bytes) - (first / line_bytes) + 1;
  lines_touched += static_cast<double>(lines);
}

int main(int argc, char** argv) {
  const bool checks = argc > 1 && argv[1] == std::string("--check");
  const std::span<char*> rank_counts(argv + (checks ? 2 : 1), argv + argc);
  const cohort_plugin table = cohort::make_plugin<cohort::shm::ShmModel>("counted");
  cohort_text error;
  if (rank_counts.empty() || cohort_register_plugin(&table, &error) != COHORT_PLUGIN_OK) return 2;

  std::vector<std::vector<std::vector<double>>> counts;  // By rank count, rank and case.
  std::printf("| Ranks |");
  for (const char* ranks : rank_counts) {
    counts.push_back(
        cohort::spawn("counted", count_on_this_rank, {.nproc_per_node = std::stoi(ranks)}));
    std::printf(" %s |", ranks);
  }
  std::printf("\n| --- |");
  for (std::size_t i = 0; i < counts.size(); ++i) std::printf(" --- |");

  int status = 0;
  const std::vector<Case> all = cases({}, {}, {});
  for (std::size_t index = 0; index < all.size(); ++index) {
    std::printf("\n| %s |", all[index].name);
    std::vector<double> means;
    for (const auto& by_rank : counts) {
      double sum = 0;
      double most = 0;
      for (const std::vector<double>& of_rank : by_rank) {
        sum += of_rank[index];
        most = std::max(most, of_rank[index]);
      }
      means.push_back(sum / static_cast<double>(by_rank.size()));
      std::printf(" %.0f (%.0f) |", means.back(), most);
    }
    const bool has_grown = !all[index].grows && means.back() > 1.25 * means.front();
    if (checks && (has_grown || means.front() == 0)) status = 1;
  }
  std::printf("\n");
  return status;
}
