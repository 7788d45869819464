// `allocate` where a limit on memory stands in the way.
#include <sys/sysinfo.h>

#include "group/budget.hpp"
#include "support/command.hpp"
#include "support/ranks.hpp"

namespace cohort::test {
namespace {

using detail::MemoryBound;
using detail::MemoryDemand;

constexpr std::uint64_t gib = std::uint64_t{1} << 30U;

class AllocateOn : public testing::TestWithParam<std::string> {};

TEST_P(AllocateOn, MoreThanTheMachineHoldsIsRefusedOnEveryRank) {
  struct sysinfo machine{};
  ::sysinfo(&machine);
  const std::size_t half = (machine.totalram + machine.totalswap) * machine.mem_unit / 2;
  on_ranks(GetParam(), 3, [&](int rank) {
    const auto names_the_limit = AllOf(HasSubstr("limit"), HasSubstr("allocate less, or"));
    EXPECT_THAT(error_of([&] { return allocate<std::byte>(rank == 1 ? 10'000'000'000'000 : 0); }),
                AllOf(HasSubstr("9.1 TiB"), names_the_limit));
    EXPECT_THAT(error_of([&] { return allocate<std::byte>(half); }), names_the_limit);

    Allocation<int> data = allocate<int>(1 << 20);
    data[5] = rank;
    all_reduce(data);
    EXPECT_EQ(data[5], 3);
  });
}

INSTANTIATE_TEST_SUITE_P(Each, AllocateOn, testing::ValuesIn(transports()), backend_name);

// The files of /proc and /sys for a machine of 64 GiB, of which 4 are in use.
class FakeMachine : public testing::Test {
 protected:
  FakeMachine() { set_swap("0"); }

  void set_swap(const std::string& kib) const {
    root_.put("proc/meminfo", "MemTotal: 67108864 kB\nHugePages_Total: 0\nSwapTotal: " + kib +
                                  " kB\nAnonPages: 3145728 kB\nShmem: 1048576 kB\n"
                                  "CommitLimit: 33554432 kB\nCommitted_AS: 2097152 kB");
  }

  [[nodiscard]] std::array<MemoryBound, 2> bounds_in(const std::string& cgroup) const {
    root_.put("proc/self/cgroup", cgroup);
    return detail::memory_bounds(root_.path());
  }

  // For two ranks that ask alike.
  [[nodiscard]] std::string shortage(MemoryDemand each, std::array<std::string, 2> cgroups = {},
                                     std::array<int, 2> nodes = {}) const {
    return detail::find_shortage(std::array{each, each},
                                 std::array{bounds_in(cgroups[0]), bounds_in(cgroups[1])}, nodes,
                                 std::array{4, 5});
  }

  TempDir root_;
};

TEST_F(FakeMachine, CountsTheRanksOfANodeAndWhatTheyHold) {
  EXPECT_EQ(shortage({30 * gib}), "");
  EXPECT_THAT(shortage({31 * gib}),
              AllOf(HasSubstr("62.0 GiB in all"), HasSubstr("is 64.0 GiB, of which 4.0 GiB")));
  EXPECT_EQ(shortage({31 * gib}, {}, {0, 1}), "");
  EXPECT_THAT(shortage({20 * gib, 20 * gib}), HasSubstr("40.0 GiB is in use"));

  set_swap("2097152");
  EXPECT_EQ(shortage({31 * gib}), "");
  root_.put("proc/sys/vm/overcommit_memory", "2");
  EXPECT_THAT(shortage({16 * gib}), HasSubstr("vm.overcommit_ratio"));
}

TEST_F(FakeMachine, CountsTheRanksThatShareACgroup) {
  const std::array<std::string, 2> tasks{"0::/job/0", "0::/job/1"};
  root_.put("sys/fs/cgroup/job/memory.max", std::to_string(8 * gib));
  root_.put("sys/fs/cgroup/job/memory.stat", "file 5000000000\nanon " + std::to_string(2 * gib));
  root_.put("sys/fs/cgroup/job/0/memory.max", "max");
  EXPECT_EQ(shortage({3 * gib}, tasks), "");
  EXPECT_THAT(shortage({4 * gib}, tasks), HasSubstr("(memory.max) is 8.0 GiB, of which 2.0 GiB"));

  root_.put("sys/fs/cgroup/job/0/memory.max", std::to_string(2 * gib));
  root_.put("sys/fs/cgroup/job/1/memory.max", std::to_string(3 * gib));
  EXPECT_EQ(shortage({2 * gib}, tasks), "");
  EXPECT_THAT(shortage({3 * gib}, tasks), HasSubstr("rank 4 asked for 3.0 GiB"));

  // In a container the cgroup's own folder is mounted as the root.
  const std::array<std::string, 2> container{"4:memory:/docker/a\n0::/", "4:memory:/docker/a"};
  root_.put("sys/fs/cgroup/memory/memory.limit_in_bytes", std::to_string(gib));
  EXPECT_THAT(shortage({gib}, container), HasSubstr("(memory.limit_in_bytes) is 1.0 GiB"));
}

}  // namespace
}  // namespace cohort::test
