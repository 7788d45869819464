// The example that resumes from a checkpoint, under `cohort run`.
#include <csignal>
#include <random>
#include <regex>
#include <thread>

#include "support/command.hpp"
#include "support/ranks.hpp"

namespace cohort::test {
namespace {

TEST(Restart, AJobKilledAtRandomMomentsEndsWithTheWeightsOfAnUndisturbedOne) {
  const TempDir folder;
  const auto job = [&](const char* checkpoint) {
    return std::vector<std::string>{program("cohort"),
                                    "run",
                                    "-n",
                                    "2",
                                    "--max-restarts",
                                    "3",
                                    "--",
                                    program("restart"),
                                    "shm",
                                    folder.path() / checkpoint,
                                    "20000"};
  };
  const Ended calm = run_command(job("calm"));
  ASSERT_THAT(calm.output, ContainsRegex("step=20000 last_weight=6(3\\.0|2\\.9)"));

  Process disturbed(job("disturbed"));
  std::mt19937 random(5);
  for (int attempt = 1; attempt <= 3; ++attempt) {
    ASSERT_TRUE(disturbed.wait_for_output("is process", 2 * attempt)) << disturbed.output();
    const std::string output = disturbed.output();
    const std::regex announcement("rank " + std::to_string(attempt % 2) + " is process (\\d+)");
    const auto latest =
        std::next(std::sregex_iterator(output.begin(), output.end(), announcement), attempt - 1);
    // Some moment after this attempt's first checkpoint, and long before its last.
    const std::string before = read_file(folder.path() / "disturbed");
    while (read_file(folder.path() / "disturbed") == before &&
           occurrences(disturbed.output(), "step=") == 0) {
      std::this_thread::sleep_for(std::chrono::microseconds(200));
    }
    std::this_thread::sleep_for(std::chrono::microseconds(random() % 10'000));
    ASSERT_EQ(::kill(std::stoi((*latest)[1]), SIGKILL), 0) << disturbed.output();
  }
  const Ended ended = disturbed.wait();
  EXPECT_EQ(ended.status, 0) << ended.output;
  EXPECT_EQ(ended.survivors, 0);
  EXPECT_EQ(occurrences(ended.output, "at step 0\n"), 2) << ended.output;
  EXPECT_EQ(occurrences(ended.output, "is process"), 8) << ended.output;
  EXPECT_EQ(read_file(folder.path() / "disturbed"), read_file(folder.path() / "calm"));
}

}  // namespace
}  // namespace cohort::test
