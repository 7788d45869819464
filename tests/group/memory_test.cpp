// `allocate` and the shm backend where a limit on memory stands in the way.
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/sysinfo.h>

#include <fstream>

#include "group/budget.hpp"
#include "support/command.hpp"
#include "support/ranks.hpp"

namespace cohort::test {
namespace {

using detail::MemoryBound;
using detail::MemoryDemand;
using testing::AllOf;
using testing::HasSubstr;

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
    put("proc/meminfo", "MemTotal: 67108864 kB\nHugePages_Total: 0\nSwapTotal: " + kib +
                            " kB\nAnonPages: 3145728 kB\nShmem: 1048576 kB\n"
                            "CommitLimit: 33554432 kB\nCommitted_AS: 2097152 kB");
  }

  void put(const std::string& file, const std::string& text) const {
    std::filesystem::create_directories((root_.path() / file).parent_path());
    std::ofstream(root_.path() / file) << text << '\n';
  }

  [[nodiscard]] std::array<MemoryBound, 2> bounds_in(const std::string& cgroup) const {
    put("proc/self/cgroup", cgroup);
    return detail::memory_bounds(root_.path());
  }

  // For two ranks that ask alike.
  [[nodiscard]] std::string shortage(MemoryDemand each, std::array<std::string, 2> cgroups = {},
                                     std::array<int, 2> nodes = {}) const {
    return detail::find_shortage(std::array{each, each},
                                 std::array{bounds_in(cgroups[0]), bounds_in(cgroups[1])}, nodes,
                                 std::array{4, 5});
  }

 private:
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
  put("proc/sys/vm/overcommit_memory", "2");
  EXPECT_THAT(shortage({16 * gib}), HasSubstr("vm.overcommit_ratio"));
}

TEST_F(FakeMachine, CountsTheRanksThatShareACgroup) {
  const std::array<std::string, 2> tasks{"0::/job/0", "0::/job/1"};
  put("sys/fs/cgroup/job/memory.max", std::to_string(8 * gib));
  put("sys/fs/cgroup/job/memory.stat", "file 5000000000\nanon " + std::to_string(2 * gib));
  put("sys/fs/cgroup/job/0/memory.max", "max");
  EXPECT_EQ(shortage({3 * gib}, tasks), "");
  EXPECT_THAT(shortage({4 * gib}, tasks), HasSubstr("(memory.max) is 8.0 GiB, of which 2.0 GiB"));

  put("sys/fs/cgroup/job/0/memory.max", std::to_string(2 * gib));
  put("sys/fs/cgroup/job/1/memory.max", std::to_string(3 * gib));
  EXPECT_EQ(shortage({2 * gib}, tasks), "");
  EXPECT_THAT(shortage({3 * gib}, tasks), HasSubstr("rank 4 asked for 3.0 GiB"));

  // In a container the cgroup's own folder is mounted as the root.
  const std::array<std::string, 2> container{"4:memory:/docker/a\n0::/", "4:memory:/docker/a"};
  put("sys/fs/cgroup/memory/memory.limit_in_bytes", std::to_string(gib));
  EXPECT_THAT(shortage({gib}, container), HasSubstr("(memory.limit_in_bytes) is 1.0 GiB"));
}

std::size_t lines_in(const char* path) { return occurrences(read_file(path), "\n"); }

TEST(ShmMemory, SmallAllocationsShareMappingsAndAreDistinctAndZero) {
  on_ranks("shm", 2, [](int rank) {
    const auto descriptors = [] {
      return std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {});
    };
    const auto descriptors_before = descriptors();
    const std::size_t mappings_before = lines_in("/proc/self/maps");
    std::vector<Allocation<int>> kept;
    for (int i = 0; i < 3000; ++i) {
      Allocation<int> data = allocate<int>(1500);
      ASSERT_EQ(std::ranges::count(data, 0), 1500);
      std::ranges::fill(data, i + rank);
      // For a while rank 1 keeps nothing, so only rank 0 still has the shared segment.
      if (rank == 0 || i >= 20) kept.push_back(std::move(data));
    }
    EXPECT_LT(lines_in("/proc/self/maps"), mappings_before + 500);
    EXPECT_EQ(descriptors(), descriptors_before);
    for (int i = 20; i < 3000; i += 7) {
      Allocation<int>& data = kept[rank == 0 ? i : i - 20];
      all_reduce(data);
      ASSERT_EQ(std::ranges::count(data, (2 * i) + 1), 1500);
    }
  });
}

// What a job fails with if one rank calls `set_limit` and all then call `act`. Every rank must get
// an `Error`, and not a signal.
std::string failure_under(int limited, const std::function<void()>& set_limit,
                          const std::function<void()>& act) {
  const auto body = [&](int rank) {
    if (rank == limited) set_limit();
    act();
    barrier();
  };
  return error_of<SpawnError>(
      [&] { spawn("shm", body, {.nproc_per_node = 2, .timeout = std::chrono::seconds(60)}); });
}

template <class Resource>
std::function<void()> lower_limit(Resource resource, rlim_t value) {
  return [=] {
    const rlimit limit{value, value};
    ::setrlimit(resource, &limit);
  };
}

void allocate_256_mib() { (void)allocate<std::byte>(256 << 20); }

TEST(ShmMemory, NamesTheLimitOnAFilesSize) {
  const auto names_the_limit = AllOf(HasSubstr("1024 KiB (ulimit -f)"), HasSubstr("raise it"));
  const auto set_limit = lower_limit(RLIMIT_FSIZE, 1 << 20);
  EXPECT_THAT(failure_under(0, set_limit, allocate_256_mib), names_the_limit);
  EXPECT_THAT(failure_under(0, set_limit, [] { (void)world().split(0); }), names_the_limit);
}

// The sanitizers need address space and mappings of their own.
#if !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)

TEST(ShmMemory, NamesTheLimitOnAddressSpace) {
  const auto set_limit = [] {
    rlim_t pages = 0;
    std::ifstream("/proc/self/statm") >> pages;
    lower_limit(RLIMIT_AS, (pages * ::getpagesize()) + (200 << 20))();
  };
  for (const int limited : {0, 1}) {
    EXPECT_THAT(failure_under(limited, set_limit, allocate_256_mib),
                AllOf(HasSubstr("(ulimit -v)"), HasSubstr("raise it")));
  }
}

TEST(ShmMemory, NamesTheLimitOnMappings) {
  const std::size_t most = std::stoull(read_file("/proc/sys/vm/max_map_count"));
  SKIP_UNLESS(most <= 1U << 20U, "a vm.max_map_count that can be reached");
  const auto use_up_mappings = [most] {
    // Neighbours with different rights cannot be merged.
    for (std::size_t count = lines_in("/proc/self/maps"); count + 100 < most; ++count) {
      const int rights = count % 2 == 0 ? PROT_NONE : PROT_READ;
      if (::mmap(nullptr, 1, rights, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) == MAP_FAILED) break;
    }
  };
  const auto allocate_many = [] {
    std::vector<Allocation<std::byte>> kept(400);
    for (auto& memory : kept) memory = allocate<std::byte>(300 << 10);
  };
  EXPECT_THAT(failure_under(1, use_up_mappings, allocate_many), HasSubstr("vm.max_map_count"));
}

#endif

}  // namespace
}  // namespace cohort::test
