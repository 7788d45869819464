// `save_on_master`: new folders, links, and writes that fail.

#include <csignal>

#include "support/command.hpp"
#include "support/ranks.hpp"
#include "support/resources.hpp"

namespace cohort::test {
namespace {

namespace fs = std::filesystem;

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
    set_limit(RLIMIT_FSIZE, 64 << 10);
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
  EXPECT_EQ(entries_in(folder.path()), 1);
}

TEST(Helpers, ACrashWhileSavingLeavesTheOldFileAlone) {
  const TempDir folder;
  const fs::path path = folder.path() / "checkpoint";
  save_on_master(path, "old");
  const auto dies = [&](int /*rank*/) {
    save_on_master(path, [](std::ostream& out) {
      out << std::string(1 << 20, 'x') << std::flush;
      std::raise(SIGKILL);
    });
  };
  EXPECT_THROW(spawn("shm", dies, {.nproc_per_node = 2}), SpawnError);
  EXPECT_EQ(read_file(path), "old");

  on_ranks("shm", 2, [&](int /*rank*/) {
    std::signal(SIGXFSZ, SIG_IGN);
    set_limit(RLIMIT_FSIZE, 1 << 16);
    EXPECT_THAT(error_of([&] { save_on_master(path, std::string(1 << 20, 'x')); }),
                HasSubstr("writing failed"));
  });
  EXPECT_EQ(read_file(path), "old");
}

TEST(Helpers, SavingKeepsALinkAndThePermissions) {
  const TempDir folder;
  const fs::path path = folder.path() / "checkpoint";
  save_on_master(path, "old");
  fs::permissions(path, fs::perms::owner_read | fs::perms::owner_write);
  fs::create_symlink(path, folder.path() / "latest");
  save_on_master(folder.path() / "latest", "new");
  EXPECT_EQ(read_file(path), "new");
  EXPECT_EQ(fs::status(path).permissions(), fs::perms::owner_read | fs::perms::owner_write);
}

}  // namespace
}  // namespace cohort::test
