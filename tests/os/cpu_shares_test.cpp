// Dividing the CPUs of made-up machines between ranks, and reading them from imitations of /sys.
#include <fmt/format.h>

#include <numeric>

#include "os/cpu_shares.hpp"
#include "support/command.hpp"
#include "support/matchers.hpp"

namespace cohort::test {
namespace {

using detail::Cpu;
using detail::numbers_of;
using Cpus = std::vector<Cpu>;

// Each count is per unit of the level above. As on most x86 machines, the first threads of all
// cores are numbered before the second ones.
struct MachineShape {
  int sockets = 1;
  int nodes = 1;
  int caches = 1;
  int cores = 1;
  int threads = 1;
};

Cpus machine_of(const MachineShape& shape) {
  const int cores = shape.sockets * shape.nodes * shape.caches * shape.cores;
  Cpus cpus;
  for (int id = 0; id < cores * shape.threads; ++id) {
    const int cache = id % cores / shape.cores;
    const int node = cache / shape.caches;
    cpus.push_back({id, node / shape.nodes, node, cache, id % cores});
  }
  return cpus;
}

Words as_ranges(const std::vector<detail::CpuShare>& shares) {
  Words ranges;
  for (const auto& share : shares)
    ranges.push_back(detail::format_ranges(numbers_of(share, &Cpu::id)));
  return ranges;
}

Words core_shares(const Cpus& cpus, int ranks) {
  return as_ranges(detail::share_cores(cpus, ranks));
}

Words node_shares(const Cpus& cpus, int ranks) {
  return as_ranges(detail::share_numa_nodes(cpus, ranks));
}

TEST(CpuShares, AreWholeCoresAndSpreadOverTheSockets) {
  const Cpus cpus = machine_of({.sockets = 2, .cores = 16, .threads = 2});
  EXPECT_EQ(core_shares(cpus, 1), Words{"0-63"});
  EXPECT_EQ(core_shares(cpus, 2), (Words{"0-15,32-47", "16-31,48-63"}));
  EXPECT_EQ(core_shares(cpus, 3), (Words{"0-7,32-39", "8-15,40-47", "16-23,48-55"}));
  EXPECT_EQ(core_shares(cpus, 6), (Words{"0-4,32-36", "5-9,37-41", "10-14,42-46", "16-20,48-52",
                                         "21-25,53-57", "26-30,58-62"}));
  EXPECT_EQ(node_shares(cpus, 1), Words{"0-15,32-47"});
  EXPECT_EQ(node_shares(cpus, 3), (Words{"0-15,32-47", "0-15,32-47", "16-31,48-63"}));
}

TEST(CpuShares, KeepToOneCacheUnlessThatCostsMoreThanAQuarter) {
  const Cpus cpus = machine_of({.caches = 4, .cores = 8});
  EXPECT_EQ(core_shares(cpus, 2), (Words{"0-15", "16-31"}));
  // 8 cores instead of 32 / 3, and 4 instead of 32 / 6, but not 4 instead of 32 / 5.
  EXPECT_EQ(core_shares(cpus, 3), (Words{"0-7", "8-15", "16-23"}));
  EXPECT_EQ(core_shares(cpus, 6), (Words{"0-3", "4-7", "8-11", "12-15", "16-19", "24-27"}));
  EXPECT_EQ(core_shares(cpus, 5), (Words{"0-5", "6-11", "12-17", "19-24", "25-30"}));
}

TEST(CpuShares, SpanNumaNodesOnlyIfThereAreTwoForEachRank) {
  const Cpus cpus = machine_of({.sockets = 2, .nodes = 4, .cores = 8});
  EXPECT_EQ(core_shares(cpus, 2), (Words{"0-31", "32-63"}));
  EXPECT_EQ(core_shares(cpus, 3), (Words{"0-15", "16-31", "32-47"}));
  EXPECT_EQ(core_shares(cpus, 6), (Words{"0-7", "8-15", "16-23", "32-39", "40-47", "48-55"}));
  EXPECT_EQ(node_shares(cpus, 2), (Words{"0-7", "32-39"}));
}

TEST(CpuShares, FollowTheCoresOfUnequalNodes) {
  Cpus cpus = machine_of({.sockets = 2, .cores = 12});
  cpus.erase(cpus.begin(), cpus.begin() + 8);
  EXPECT_EQ(core_shares(cpus, 4), (Words{"8-11", "12-15", "16-19", "20-23"}));
  EXPECT_EQ(core_shares(cpus, 2), (Words{"12-17", "18-23"}));
  EXPECT_EQ(node_shares(cpus, 4), (Words{"8-11", "12-23", "12-23", "12-23"}));
}

TEST(CpuShares, KeepToNumaNodesWhereEachCpuIsCalledASocket) {
  Cpus cpus = machine_of({.nodes = 2, .cores = 4});
  for (Cpu& cpu : cpus) cpu.socket = cpu.cache = cpu.id;
  EXPECT_EQ(core_shares(cpus, 3), (Words{"0-1", "2-3", "4-5"}));
  EXPECT_EQ(node_shares(cpus, 2), (Words{"0-3", "4-7"}));
}

TEST(CpuShares, AreHardwareThreadsIfTheCoresAreTooFew) {
  const Cpus cpus = machine_of({.sockets = 2, .cores = 2, .threads = 2});
  EXPECT_EQ(core_shares(cpus, 6), (Words{"0", "4", "1", "2", "6", "3"}));
  EXPECT_EQ(core_shares(cpus, 8), (Words{"0", "4", "1", "5", "2", "6", "3", "7"}));
  EXPECT_THAT(node_shares(cpus, 20), testing::Contains("2-3,6-7").Times(10));
}

TEST(CpuShares, ReachBeyond1024Cpus) {
  const Words shares = core_shares(machine_of({.sockets = 8, .cores = 96, .threads = 2}), 16);
  for (int rank = 0; rank < 16; ++rank) {
    const int first = 48 * rank;
    EXPECT_EQ(shares.at(rank),
              fmt::format("{}-{},{}-{}", first, first + 47, 768 + first, 768 + first + 47));
  }
}

// Shares that never overlap are also what keeps a bound node from counting as oversubscribed.
TEST(CpuShares, AreEqualAndDisjointForAnyNumberOfRanksInARaggedCpuset) {
  for (const int gap : {3, 5, 7}) {
    Cpus cpus = machine_of({.sockets = 2, .nodes = 2, .caches = 2, .cores = 3, .threads = 2});
    std::erase_if(cpus, [&](const Cpu& cpu) { return cpu.id % gap == 0 || cpu.core < gap; });
    for (Cpu& cpu : cpus) cpu.is_slow = cpu.core % 4 == 0;
    for (int ranks = 1; ranks <= std::ssize(cpus); ++ranks) {
      SCOPED_TRACE(fmt::format("gap {}, {} ranks", gap, ranks));
      const auto shares = detail::share_cores(cpus, ranks);
      ASSERT_EQ(std::ssize(shares), ranks);
      const std::size_t cores = numbers_of(shares[0], &Cpu::core).size();
      Cpus taken;
      for (const auto& share : shares) {
        EXPECT_EQ(numbers_of(share, &Cpu::core).size(), cores);
        EXPECT_TRUE(ranks <= 2 || numbers_of(share, &Cpu::numa_node).size() == 1);
        taken.insert(taken.end(), share.begin(), share.end());
      }
      EXPECT_GT(cores, 0U);
      EXPECT_EQ(numbers_of(taken, &Cpu::id).size(), taken.size());
      EXPECT_EQ(numbers_of(taken, &Cpu::core).size(),
                std::min(cores * ranks, numbers_of(cpus, &Cpu::core).size()));
    }
  }
}

class CpuFiles : public testing::Test {
 protected:
  void put(int cpu, const std::string& file, const std::string& line) const {
    root_.put(fmt::format("sys/devices/system/cpu/cpu{}/{}", cpu, file), line);
  }

  void put_cache(int cpu, int index, int level, const std::string& sharers) const {
    put(cpu, fmt::format("cache/index{}/level", index), std::to_string(level));
    put(cpu, fmt::format("cache/index{}/shared_cpu_list", index), sharers);
  }

  void put_node(int node, const std::string& cpus) const {
    root_.put(fmt::format("sys/devices/system/node/node{}/cpulist", node), cpus);
  }

  [[nodiscard]] Cpus read(const std::vector<int>& ids) const {
    return detail::read_cpu_topology(ids, root_.path());
  }

  [[nodiscard]] Cpus read_first(int count) const {
    std::vector<int> ids(count);
    std::iota(ids.begin(), ids.end(), 0);
    return read(ids);
  }

  TempDir root_;
};

TEST_F(CpuFiles, SocketsMayAlternateAndNodesMayLackCpus) {
  for (int cpu = 0; cpu < 8; ++cpu) {
    put(cpu, "topology/physical_package_id", std::to_string(cpu % 2));
    put(cpu, "topology/thread_siblings_list", fmt::format("{},{}", cpu % 4, cpu % 4 + 4));
  }
  put_node(0, "0,2,4,6");
  put_node(1, "");
  put_node(10, "1,3,5,7");
  root_.put("sys/devices/system/node/online", "0-1,10");
  EXPECT_EQ(core_shares(read_first(8), 4), (Words{"0,4", "2,6", "1,5", "3,7"}));
  EXPECT_EQ(node_shares(read_first(8), 2), (Words{"0,2,4,6", "1,3,5,7"}));
  // CPUs that are offline or outside the cpuset are not among the allowed ones.
  EXPECT_EQ(core_shares(read({1, 3, 4, 7}), 3), (Words{"4", "1", "3,7"}));
}

TEST_F(CpuFiles, TheCacheOfTheHighestLevelCounts) {
  std::vector<int> ids;
  for (int cpu = 2000; cpu < 2008; ++cpu) {
    put_cache(cpu, 0, 1, std::to_string(cpu));
    put_cache(cpu, 1, 3, cpu % 4 < 2 ? "2000-2001,2004-2005" : "2002-2003,2006-2007");
    put_cache(cpu, 2, 2, std::to_string(cpu));
    ids.push_back(cpu);
  }
  EXPECT_EQ(core_shares(read(ids), 2), (Words{"2000-2001,2004-2005", "2002-2003,2006-2007"}));
}

TEST_F(CpuFiles, EachRankGetsItsPartOfTheFastCoresOfAHybrid) {
  for (int cpu = 0; cpu < 8; ++cpu)
    put(cpu, "topology/thread_siblings_list", fmt::format("{}-{}", cpu / 2 * 2, cpu / 2 * 2 + 1));
  root_.put("sys/devices/cpu_atom/cpus", "8-11");
  EXPECT_EQ(core_shares(read_first(12), 2), (Words{"0-3,8-9", "4-7,10-11"}));
  EXPECT_THAT(core_shares(read_first(12), 5),
              UnorderedElementsAre("0-1", "2-3", "4-5", "6-7", "8"));
}

TEST_F(CpuFiles, SlowCoresAreAlsoKnownByTheirCapacity) {
  for (int cpu = 0; cpu < 8; ++cpu)
    put(cpu, "cpu_capacity", std::to_string(cpu < 4 ? 400 : 1024 - cpu));
  EXPECT_EQ(core_shares(read_first(8), 2), (Words{"0-1,4-5", "2-3,6-7"}));
}

TEST_F(CpuFiles, WithoutThemEachCpuIsACore) {
  put(1, "topology/thread_siblings_list", "1-99999999999");
  put_node(0, "nonsense");
  EXPECT_EQ(core_shares(read({1, 2, 5, 6}), 2), (Words{"1-2", "5-6"}));
  EXPECT_EQ(node_shares(read({1, 2, 5, 6}), 2), Words(2, "1-2,5-6"));
}

}  // namespace
}  // namespace cohort::test
