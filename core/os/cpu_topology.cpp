#include "os/cpu_topology.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <fstream>
#include <map>
#include <optional>

#include "os/system.hpp"
#include "os/text.hpp"

namespace cohort::detail {
namespace {

namespace fs = std::filesystem;

// Empty if the file is missing.
std::string first_word_in(const fs::path& path) {
  std::string word;
  std::ifstream(path) >> word;
  return word;
}

std::optional<std::int64_t> integer_in(const fs::path& path) {
  return parse_integer(first_word_in(path));
}

// Reads a list such as "0-3,8". A file that is missing or holds anything else lists nothing.
std::vector<int> ranges_in(const fs::path& path) {
  std::vector<int> numbers;
  for (const std::string& range : split(first_word_in(path), ',')) {
    const std::size_t dash = range.find('-');
    const auto first = parse_integer(range.substr(0, dash));
    const auto last = dash == range.npos ? first : parse_integer(range.substr(dash + 1));
    if (!first || !last || *last >= cpu_limit) return {};
    for (auto number = *first; number <= *last; ++number)
      numbers.push_back(static_cast<int>(number));
  }
  return numbers;
}

std::map<int, int> numa_nodes_by_cpu(const fs::path& folder) {
  std::map<int, int> nodes;
  std::error_code ignored;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, ignored)) {
    const std::string name = entry.path().filename();
    const auto node = name.starts_with("node") ? parse_integer(name.substr(4)) : std::nullopt;
    if (!node) continue;
    for (const int cpu : ranges_in(entry.path() / "cpulist")) nodes[cpu] = static_cast<int>(*node);
  }
  return nodes;
}

std::vector<int> cpus_of_last_cache(const fs::path& cpu_folder) {
  fs::path last;
  std::int64_t last_level = 0;
  for (int index = 0;; ++index) {
    const fs::path cache = cpu_folder / fmt::format("cache/index{}", index);
    const auto level = integer_in(cache / "level");
    if (!level) break;
    if (*level <= last_level) continue;
    last = cache;
    last_level = *level;
  }
  return last.empty() ? std::vector<int>() : ranges_in(last / "shared_cpu_list");
}

// Intel lists its efficiency cores. Others give each CPU a capacity, which also differs a little
// between cores of one kind.
void mark_slow_cpus(std::vector<Cpu>& cpus, const fs::path& devices) {
  const std::vector<int> listed = ranges_in(devices / "cpu_atom/cpus");
  std::map<int, std::int64_t> capacities;
  std::int64_t greatest = 0;
  for (const Cpu& cpu : cpus) {
    const auto capacity =
        integer_in(devices / fmt::format("system/cpu/cpu{}/cpu_capacity", cpu.id));
    greatest = std::max(greatest, capacities[cpu.id] = capacity.value_or(0));
  }
  for (Cpu& cpu : cpus) {
    cpu.is_slow = std::ranges::count(listed, cpu.id) != 0 || capacities[cpu.id] < greatest / 5 * 4;
  }
}

}  // namespace

std::vector<Cpu> read_cpu_topology(const std::vector<int>& ids, const fs::path& root) {
  const fs::path devices = root / "sys/devices";
  const std::map<int, int> nodes = numa_nodes_by_cpu(devices / "system/node");
  // A core or a cache takes the number of the first CPU that is found in it.
  std::map<int, int> cores_by_cpu;
  std::map<int, int> caches_by_cpu;
  std::map<int, int> caches_by_socket;
  std::vector<Cpu> cpus;
  for (const int id : ids) {
    const fs::path folder = devices / fmt::format("system/cpu/cpu{}", id);
    const int socket =
        static_cast<int>(integer_in(folder / "topology/physical_package_id").value_or(0));
    if (cores_by_cpu.try_emplace(id, id).second) {
      for (const int sibling : ranges_in(folder / "topology/thread_siblings_list"))
        cores_by_cpu.try_emplace(sibling, id);
    }
    if (!caches_by_cpu.contains(id)) {
      for (const int sharer : cpus_of_last_cache(folder)) caches_by_cpu.try_emplace(sharer, id);
      caches_by_cpu.try_emplace(id, caches_by_socket.try_emplace(socket, id).first->second);
    }
    cpus.push_back({.id = id,
                    .socket = socket,
                    .numa_node = nodes.contains(id) ? nodes.at(id) : Cpu::unknown_node,
                    .cache = caches_by_cpu[id],
                    .core = cores_by_cpu[id]});
  }
  mark_slow_cpus(cpus, devices);
  return cpus;
}

std::string format_ranges(const std::vector<int>& numbers) {
  std::vector<std::string> ranges;
  for (std::size_t first = 0, last = 0; first < numbers.size(); first = ++last) {
    while (last + 1 < numbers.size() && numbers[last + 1] == numbers[last] + 1) ++last;
    ranges.push_back(first == last ? std::to_string(numbers[first])
                                   : fmt::format("{}-{}", numbers[first], numbers[last]));
  }
  return join(ranges, ",");
}

}  // namespace cohort::detail
