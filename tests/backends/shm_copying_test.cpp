// The shm backend's ways of copying, and how it chooses between them.
#include <numeric>

#include "backends/shm/copying.hpp"
#include "support/ranks.hpp"

namespace cohort::test {
namespace {

using shm::CopyMethod;

// Copies `bytes` between places at these offsets, and expects nothing else to change.
template <class Copy>
void expect_exact_copy(std::size_t bytes, std::size_t to, std::size_t from, const Copy& copy) {
  static const std::vector<unsigned char> source = [] {
    std::vector<unsigned char> pattern(80'000);
    for (std::size_t i = 0; i < pattern.size(); ++i) pattern[i] = 1 + (i % 251);
    return pattern;
  }();
  std::vector<unsigned char> target(to + bytes + 70);
  std::vector<unsigned char> expected = target;
  std::memcpy(&expected[to], &source[from], bytes);
  copy(reinterpret_cast<std::byte*>(&target[to]), reinterpret_cast<const std::byte*>(&source[from]),
       bytes);
  ASSERT_TRUE(target == expected) << bytes << " bytes from " << from << " to " << to;
}

TEST(ShmCopying, EveryMethodCopiesExactlyAtAnySizeAndAlignment) {
  std::vector<std::size_t> sizes(200);
  std::iota(sizes.begin(), sizes.end(), 0);
  sizes.insert(sizes.end(), {4095, 4096, 4097, 4160, 8191, 70'001});
  for (const CopyMethod method : {CopyMethod::ordinary, CopyMethod::string,
                                  CopyMethod::non_temporal, CopyMethod::prefetching}) {
    for (const std::size_t bytes : sizes) {
      for (const std::size_t to : {0, 1, 16, 47, 63}) {
        expect_exact_copy(bytes, to, (to * 7) % 64,
                          [&](auto... arguments) { shm::copy_with(method, arguments...); });
      }
    }
  }
}

TEST(ShmCopying, TrialsCopyTheDataToo) {
  shm::SharedWriter writer;
  shm::ResultWriter results(2);
  for (std::size_t i = 0; i < 100; ++i) {
    const std::size_t bytes = 2000 + (i * 701);
    expect_exact_copy(bytes, i % 64, 3, [&](auto... arguments) { writer.copy(arguments...); });
    expect_exact_copy(bytes, i % 64, 3,
                      [&](auto... arguments) { results.copy_shared(arguments..., bytes); });
  }
}

// Makes so many copies, of which the trials take these times.
void make_copies(shm::WriteChoice& choice, int copies, const shm::WriteChoice::Times& times) {
  for (int i = 0; i < copies; ++i) {
    if (choice.is_trial_due()) choice.add_trial(times);
  }
}

TEST(ShmCopying, AWriterFollowsTheCoresAsTheyMove) {
  shm::WriteChoice choice(CopyMethod::ordinary);
  make_copies(choice, 500, {1, 1, 3});
  EXPECT_EQ(choice.best(), CopyMethod::ordinary);
  make_copies(choice, 70, {9, 9, 3});
  EXPECT_EQ(choice.best(), CopyMethod::non_temporal);
  make_copies(choice, 70, {9, 2, 3});
  EXPECT_EQ(choice.best(), CopyMethod::string);
}

TEST(ShmCopying, AWriterIgnoresOneSpoiltTrialAndANarrowWinPastTheCaches) {
  shm::WriteChoice choice(CopyMethod::ordinary);
  make_copies(choice, 100, {1, 2, 3});
  choice.add_trial({50, 2, 3});
  EXPECT_EQ(choice.best(), CopyMethod::ordinary);
  make_copies(choice, 200, {1, 2, 0.9F});
  EXPECT_EQ(choice.best(), CopyMethod::ordinary);
}

TEST(ShmCopying, AReaderMostlyTakesTheFasterMethod) {
  shm::ReadChoice choice;
  const auto share_of_prefetching = [&](float ordinary, float prefetching) {
    int prefetches = 0;
    for (int i = 0; i < 1000; ++i) {
      const auto [method, is_timed] = choice.next();
      const bool is_prefetching = method == CopyMethod::prefetching;
      if (is_timed) choice.add_time(method, is_prefetching ? prefetching : ordinary);
      prefetches += is_prefetching ? 1 : 0;
    }
    return prefetches / 1000.0;
  };
  EXPECT_LT(share_of_prefetching(1, 1.1F), 0.15);
  EXPECT_GT(share_of_prefetching(3, 2.5F), 0.75);
  EXPECT_LT(share_of_prefetching(1, 1.1F), 0.15);
}

}  // namespace
}  // namespace cohort::test
