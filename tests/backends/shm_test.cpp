// The shm backend's memory, and the limits that stand in its way.
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>

#include "support/ranks.hpp"
#include "support/resources.hpp"

namespace cohort::test {
namespace {

TEST(ShmMemory, SmallAllocationsShareMappingsAndAreDistinctAndZero) {
  on_ranks("shm", 2, [](int rank) {
    const auto descriptors_before = open_descriptors();
    const long mappings_before = mapping_count();
    std::vector<Allocation<int>> kept;
    for (int i = 0; i < 3000; ++i) {
      Allocation<int> data = allocate<int>(1500);
      ASSERT_EQ(std::ranges::count(data, 0), 1500);
      std::ranges::fill(data, i + rank);
      // For a while rank 1 keeps nothing, so only rank 0 still has the shared segment.
      if (rank == 0 || i >= 20) kept.push_back(std::move(data));
    }
    EXPECT_LT(mapping_count(), mappings_before + 500);
    EXPECT_EQ(open_descriptors(), descriptors_before);
    for (int i = 20; i < 3000; i += 7) {
      Allocation<int>& data = kept[rank == 0 ? i : i - 20];
      all_reduce(data);
      ASSERT_EQ(std::ranges::count(data, (2 * i) + 1), 1500);
    }
  });
}

// What a job fails with if one rank calls `lower_limit` and all then call `act`. Every rank must
// get an `Error`, and not a signal.
std::string failure_under(int limited, const std::function<void()>& lower_limit,
                          const std::function<void()>& act) {
  const auto body = [&](int rank) {
    if (rank == limited) lower_limit();
    act();
    barrier();
  };
  return failure_of("shm", 2, body);
}

void allocate_256_mib() { (void)allocate<std::byte>(256 << 20); }

TEST(ShmMemory, NamesTheLimitOnAFilesSize) {
  const auto names_the_limit = AllOf(HasSubstr("1024 KiB (ulimit -f)"), HasSubstr("raise it"));
  const auto lower_limit = [] { set_limit(RLIMIT_FSIZE, 1 << 20); };
  EXPECT_THAT(failure_under(0, lower_limit, allocate_256_mib), names_the_limit);
  EXPECT_THAT(failure_under(0, lower_limit, [] { (void)world().split(0); }), names_the_limit);
}

// The sanitizers need address space and mappings of their own.
#if !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)

TEST(ShmMemory, NamesTheLimitOnAddressSpace) {
  const auto lower_limit = [] {
    rlim_t pages = 0;
    std::ifstream("/proc/self/statm") >> pages;
    set_limit(RLIMIT_AS, (pages * ::getpagesize()) + (200 << 20));
  };
  for (const int limited : {0, 1}) {
    EXPECT_THAT(failure_under(limited, lower_limit, allocate_256_mib),
                AllOf(HasSubstr("(ulimit -v)"), HasSubstr("raise it")));
  }
}

TEST(ShmMemory, NamesTheLimitOnMappings) {
  const std::size_t most = std::stoull(read_file("/proc/sys/vm/max_map_count"));
  SKIP_UNLESS(most <= 1U << 20U, "a vm.max_map_count that can be reached");
  const auto use_up_mappings = [most] {
    // Neighbours with different rights cannot be merged.
    for (std::size_t count = mapping_count(); count + 100 < most; ++count) {
      const int rights = count % 2 == 0 ? PROT_NONE : PROT_READ;
      if (::mmap(nullptr, 1, rights, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) == MAP_FAILED) break;
    }
  };
  const auto allocate_many = [] {
    std::vector<Allocation<std::byte>> kept(400);
    for (auto& memory : kept) memory = allocate<std::byte>(1 << 20);
  };
  EXPECT_THAT(failure_under(1, use_up_mappings, allocate_many), HasSubstr("vm.max_map_count"));
}

#endif

}  // namespace
}  // namespace cohort::test
