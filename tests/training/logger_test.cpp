// Where a RankLogger's lines go.
#include <thread>

#include "support/command.hpp"
#include "support/ranks.hpp"

namespace cohort::test {
namespace {

TEST(RankLogger, MadeBeforeASpawnWritesEachRanksOwnFile) {
  const TempDir folder;
  const RankLogger log("train", {.folder = folder.path() / "logs"});
  on_ranks("shm", 2, [&](int rank) {
    testing::internal::CaptureStderr();
    log.debug("hidden");
    log.info("step ", 3, " of {} %s on ", rank);
    log.error("two\nlines \x1b[0m\n");
    const std::string terminal = testing::internal::GetCapturedStderr();
    EXPECT_EQ(occurrences(terminal, "step 3"), rank == 0 ? 1 : 0);
    EXPECT_EQ(occurrences(terminal, "ERROR"), 2);
  });
  for (const std::string rank : {"0", "1"}) {
    const std::string start = "[-0-9]{10} [:0-9]{8}\\.[0-9]{3} train ";
    EXPECT_THAT(read_file(folder.path() / ("logs/train.rank" + rank + ".log")),
                testing::MatchesRegex(start + "INFO rank " + rank + ": step 3 of \\{\\} %s on " +
                                      rank + "\n" + start + "ERROR rank " + rank + ": two\n" +
                                      start + "ERROR rank " + rank + ": lines \\\\x1b\\[0m\n"));
  }
}

TEST(RankLogger, BeforeTheScopeHasTheLaunchersRankAndKeepsThreadsApart) {
  const TempDir folder;
  const Environment variables = rank_variables(2, 3, free_port());
  for (const auto& [name, value] : variables) ::setenv(name.c_str(), value.c_str(), 1);
  const RankLogger log("job", {.level = LogSeverity::debug, .folder = folder.path()});
  const std::string message(20'000, 'x');
  const auto write = [&] {
    for (int line = 0; line < 50; ++line) log.debug(message);
  };
  std::thread other(write);
  write();
  other.join();
  for (const auto& entry : variables) ::unsetenv(entry.first.c_str());
  EXPECT_EQ(occurrences(read_file(folder.path() / "job.rank2.log"), "rank 2: " + message + '\n'),
            100);
}

TEST(RankLogger, SaysWhenItCannotWrite) {
  const TempDir folder;
  folder.put("file", "x");
  EXPECT_THAT(error_of([&] { RankLogger("a", {.folder = folder.path() / "file"}); }),
              HasSubstr("cannot write in"));
  EXPECT_THAT(error_of([&] { RankLogger("../a"); }), HasSubstr("part of a file's name"));

  const RankLogger log("a", {.folder = folder.path()});
  std::filesystem::create_symlink("/dev/full", folder.path() / "a.rank0.log");
  testing::internal::CaptureStderr();
  log.info("one");
  log.info("two");
  EXPECT_EQ(occurrences(testing::internal::GetCapturedStderr(), "No space left"), 1);
}

}  // namespace
}  // namespace cohort::test
