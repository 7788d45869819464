// The files that cohort writes for its user: new folders, links, and writes that fail.
#include <sys/resource.h>

#include <fstream>

#include "support/command.hpp"
#include "support/ranks.hpp"

namespace cohort::test {
namespace {

using testing::AllOf;
using testing::HasSubstr;
namespace fs = std::filesystem;

void limit_file_size(rlim_t bytes) {
  const rlimit limit{bytes, bytes};
  ASSERT_EQ(::setrlimit(RLIMIT_FSIZE, &limit), 0);
}

TEST(Saving, MakesTheFolders) {
  const TempDir folder;
  on_ranks("shm", 2, [&](int /*rank*/) {
    fs::current_path(folder.path());
    save_on_master("runs/7/./model/checkpoint", "new");
    EXPECT_EQ(read_file(folder.path() / "runs/7/model/checkpoint"), "new");
    EXPECT_THAT(error_of([] { save_on_master("other/", "x"); }), HasSubstr("names a folder"));
    EXPECT_FALSE(fs::exists("other"));
  });
}

TEST(Saving, WritesThroughLinksWhoseTargetsAreMissing) {
  const TempDir temporary;
  const fs::path& folder = temporary.path();
  fs::create_directory(folder / "links");
  fs::create_symlink("links/best", folder / "latest");
  fs::create_symlink("../current/checkpoint", folder / "links/best");
  fs::create_symlink(folder / "runs/7/", folder / "current");
  save_on_master(folder / "latest", "new");
  EXPECT_EQ(read_file(folder / "runs/7/checkpoint"), "new");
  for (const char* link : {"latest", "links/best", "current"})
    EXPECT_TRUE(fs::is_symlink(folder / link)) << link;

  // The parent of a link is that of its target.
  save_on_master(folder / "current/../notes", "x");
  EXPECT_EQ(read_file(folder / "runs/notes"), "x");

  fs::create_symlink("loop", folder / "loop");
  EXPECT_THAT(error_of([&] { save_on_master(folder / "loop", "x"); }), HasSubstr("form a loop"));
}

TEST(Saving, PastTheLimitOnAFilesSizeThrowsAndKeepsTheOldFile) {
  const TempDir folder;
  const fs::path path = folder.path() / "checkpoint";
  save_on_master(path, "old");
  on_ranks("shm", 2, [&](int /*rank*/) {
    limit_file_size(64 << 10);
    const auto names_the_limit = AllOf(HasSubstr("64 KiB (ulimit -f)"), HasSubstr("raise it"));
    for (const std::size_t bytes : {(64 << 10) + 1, 1 << 20}) {
      for (const auto exceptions : {std::ios::goodbit, std::ios::badbit}) {
        const auto write = [&](std::ostream& out) {
          out.exceptions(exceptions);
          for (std::size_t i = 0; i < bytes; ++i) out.put('x');
          errno = ENOENT;
        };
        EXPECT_THAT(error_of([&] { save_on_master(path, write); }), names_the_limit);
      }
      EXPECT_THAT(error_of([&] { save_on_master(path, std::string(bytes, 'x')); }),
                  names_the_limit);
    }
    EXPECT_EQ(all_reduce_value(1), 2);
  });
  EXPECT_EQ(read_file(path), "old");
  EXPECT_EQ(std::distance(fs::directory_iterator(folder.path()), {}), 1);
}

TEST(TraceFile, GoesThroughALinkIntoANewFolder) {
  const TempDir folder;
  const fs::path link = folder.path() / "trace.json";
  fs::create_symlink("runs/7/trace.json", link);
  on_ranks("shm", 2, [](int /*rank*/) { barrier(); }, {.settings = {{"trace", link}}});
  EXPECT_TRUE(fs::is_symlink(link));
  EXPECT_THAT(read_file(folder.path() / "runs/7/trace.json"), HasSubstr("barrier"));
}

TEST(TraceFile, ThatDoesNotFitFailsTheScopeAndKeepsTheOldOne) {
  const TempDir folder;
  const fs::path path = folder.path() / "trace.json";
  std::ofstream(path) << "old";
  const auto failure_with = [](const fs::path& trace) {
    const auto body = [](int /*rank*/) {
      limit_file_size(16 << 10);
      for (int call = 0; call < 500; ++call) barrier();
    };
    return error_of<SpawnError>(
        [&] { spawn("shm", body, {.nproc_per_node = 2, .settings = {{"trace", trace}}}); });
  };
  EXPECT_THAT(failure_with(path), AllOf(HasSubstr("the trace is lost"), HasSubstr("ulimit -f")));
  EXPECT_EQ(read_file(path), "old");
  EXPECT_THAT(failure_with("/dev/full"), HasSubstr("No space left"));
}

}  // namespace
}  // namespace cohort::test
