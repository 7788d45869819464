// `cohort check` on every backend.
#include <sstream>

#include "support/check.hpp"
#include "support/ranks.hpp"

namespace cohort::test {
namespace {

class Conformance : public testing::TestWithParam<std::string> {};
INSTANTIATE_TEST_SUITE_P(, Conformance, testing::ValuesIn(backends_and_template()), backend_name);

TEST_P(Conformance, HoldsWithOneTwoThreeAndFiveRanks) {
  for (const int ranks : {1, 2, 3, 5})
    expect_passed(run_check(GetParam(), ranks), GetParam(), ranks);
}

// A sanitizer's shadow memory would multiply the huge buffers.
#if !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)
// One test for all, so that parallel tests never need the memory twice.
TEST(HugeCounts, GiveTheRightTailOnEveryTransport) {
  std::istringstream memory(read_file("/proc/meminfo"));
  std::string word;
  while (memory >> word && word != "MemAvailable:") continue;
  std::uint64_t kibibytes = 0;
  memory >> kibibytes;
  SKIP_UNLESS(kibibytes > 5U << 20U, "5 GiB of free memory");
  for (const std::string& backend : transports()) {
    const Ended ended = run_check(backend, 2, {"--huge", "--only", "huge_counts"});
    expect_passed(ended, backend, 2);
    EXPECT_THAT(ended.output, ContainsRegex("huge_counts +passed"));
  }
}
#endif

}  // namespace
}  // namespace cohort::test
