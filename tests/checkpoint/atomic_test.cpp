// Whenever a save is cut off, the folder holds the old checkpoint or the new one.
#include <fcntl.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/mount.h>
#include <sys/syscall.h>

#include <atomic>

#include "checkpoint/pieces.hpp"
#include "support/forked_ranks.hpp"
#include "support/resources.hpp"

namespace {

// The process that counts this down to 0 is killed. It is shared by the ranks, and null otherwise.
std::atomic<int>* changes_until_kill = nullptr;
bool can_exchange = true;

void count_change() {
  if (changes_until_kill != nullptr && --*changes_until_kill == 0) std::raise(SIGKILL);
}

}  // namespace

// These take the place of the C library's functions that change a folder, in libcohort too.
// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
#pragma GCC visibility push(default)
extern "C" {
int renameat2(int from_folder, const char* from, int to_folder, const char* to,
              unsigned flags) noexcept {
  count_change();
  if (flags != 0 && !can_exchange) return errno = EINVAL, -1;
  return static_cast<int>(::syscall(SYS_renameat2, from_folder, from, to_folder, to, flags));
}
int rename(const char* from, const char* to) noexcept {
  return renameat2(AT_FDCWD, from, AT_FDCWD, to, 0);
}
int unlinkat(int folder, const char* path, int flags) noexcept {
  count_change();
  return static_cast<int>(::syscall(SYS_unlinkat, folder, path, flags));
}
int unlink(const char* path) noexcept { return unlinkat(AT_FDCWD, path, 0); }
int fsync(int fd) {
  count_change();
  return changes_until_kill != nullptr ? 0 : static_cast<int>(::syscall(SYS_fsync, fd));
}
}
#pragma GCC visibility pop
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

namespace cohort::test {
namespace {

// Whether the job has survived, since it has made fewer changes.
bool survives_kill_at(int change, int ranks, const std::function<void()>& body) {
  void* page = ::mmap(nullptr, 4096, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  auto* const counter = new (page) std::atomic<int>(change);
  const auto rank = [&](int) {
    changes_until_kill = counter;
    body();
    changes_until_kill = nullptr;
  };
  bool has_survived = true;
  try {
    spawn("shm", rank, {.nproc_per_node = ranks, .timeout = std::chrono::seconds(60)});
  } catch (const SpawnError& error) {
    EXPECT_THAT(error.what(), HasSubstr("SIGKILL"));
    has_survived = false;
  }
  ::munmap(page, 4096);
  return has_survived;
}

struct Setting {
  const char* name;
  int old_ranks;
  bool has_other_file;
  bool can_exchange;
};

class KilledSave : public testing::TestWithParam<Setting> {};

TEST_P(KilledSave, LeavesAWholeCheckpointAndTheNextSaveClearsUp) {
  const Setting& setting = GetParam();
  can_exchange = setting.can_exchange;
  const TempDir original;
  save_rows(original.path(), setting.old_ranks, 100);
  if (setting.has_other_file) original.put("config.json", "{}");

  std::set<int> seen;
  for (int change = 1;; ++change) {
    SCOPED_TRACE(change);
    const TempDir parent;
    const fs::path folder = parent.path() / "checkpoint";
    fs::copy(original.path(), folder);
    const bool has_survived = survives_kill_at(
        change, 2, [&] { save_sharded(folder, {Counted::rows(6, 2, 200).shard()}); });
    const int base = base_in(folder);
    if (has_survived) {
      EXPECT_EQ(base, 200);
      break;
    }
    seen.insert(base);

    // A reader that takes every *.safetensors sees the same, or trips over a folder of that name.
    std::vector<std::string> visible = names_in(folder);
    std::erase_if(visible, [](const auto& name) { return !name.ends_with(".safetensors"); });
    if (fs::exists(folder / "unfinished-save.safetensors")) {
      EXPECT_TRUE(setting.has_other_file || !setting.can_exchange);
    } else {
      EXPECT_EQ(std::ssize(visible), base == 100 ? setting.old_ranks : 2);
    }

    save_sharded(folder, {Counted::rows(6, 2, 300).shard()});
    EXPECT_EQ(base_in(folder), 300);
    EXPECT_EQ(entries_in(folder), setting.has_other_file ? 2 : 1);
    EXPECT_THAT(names_in(parent.path()), ElementsAre("checkpoint"));
  }
  EXPECT_THAT(seen, ElementsAre(100, 200));
  can_exchange = true;
}

INSTANTIATE_TEST_SUITE_P(Over, KilledSave,
                         testing::Values(Setting{"MoreRanks", 3, false, true},
                                         Setting{"MoreRanksAndAnotherFile", 3, true, true},
                                         Setting{"AsManyRanksWithoutExchange", 2, false, false}),
                         [](const auto& info) { return info.param.name; });

TEST(KilledManager, AlwaysHasALatestCheckpointThatLoads) {
  for (int change = 1;; ++change) {
    const TempDir root;
    const auto save = [&](int step) {
      CheckpointManager(root.path(), {.keep_last = 1})
          .save({.step = static_cast<std::uint64_t>(step)}, {Counted::rows(6, 2, step).shard()});
    };
    save(1);
    const bool has_survived = survives_kill_at(change, 1, [&] { save(2); });
    CheckpointManager manager(root.path());
    const fs::path latest = manager.latest().value();
    EXPECT_EQ(base_in(latest), manager.load(latest).step) << change;
    save(3);
    EXPECT_THAT(names_in(root.path()), ElementsAre("step-00000003")) << change;
    if (has_survived) break;
  }
}

void expect_failure_to_write(const fs::path& folder, const std::string& cause,
                             const std::function<void(int)>& prepare) {
  save_rows(folder, 3, 100);
  on_ranks("shm", 2, [&](int rank) {
    prepare(rank);
    Counted large = Counted::rows(600, 1000);
    const auto names_it = AllOf(HasSubstr(cause), HasSubstr("of-00002"), HasSubstr("tensor \"w\""));
    EXPECT_THAT(error_of([&] { save_sharded(folder, {large.shard()}); }), names_it);
    PendingSave pending = save_sharded_async(folder, {large.shard()});
    EXPECT_THAT(error_of([&] { pending.wait(); }), names_it);
  });
  EXPECT_EQ(base_in(folder), 100);
  EXPECT_EQ(entries_in(folder), 3);
}

TEST(FullDisk, OnOneRankByItsLimitKeepsTheOldCheckpoint) {
  const TempDir folder;
  expect_failure_to_write(folder.path(), "ulimit -f", [](int rank) {
    if (rank == 1) set_limit(RLIMIT_FSIZE, 1 << 20);
  });
}

TEST(FullDisk, AtAMountPointKeepsTheOldCheckpoint) {
  SKIP_UNLESS(run_command({"unshare", "--mount", "true"}).status == 0, "a mount namespace");
  const TempDir folder;
  const auto in_namespace = [&](int) {
    ASSERT_EQ(::unshare(CLONE_NEWNS), 0);
    ASSERT_EQ(::mount(nullptr, "/", nullptr, MS_REC | MS_PRIVATE, nullptr), 0);
    ASSERT_EQ(::mount("none", folder.path().c_str(), "tmpfs", 0, "size=2m"), 0);
    expect_failure_to_write(folder.path(), "No space left", [](int) {});
    save_rows(folder.path(), 2, 200);
    EXPECT_EQ(base_in(folder.path()), 200);
  };
  EXPECT_THAT(run_forked(1, in_namespace, 0), ElementsAre(0));
}

TEST(SavedFolder, KeepsItsLinkItsPermissionsAndOtherPeoplesWeights) {
  const TempDir parent;
  fs::create_symlink("runs/7", parent.path() / "latest");
  save_rows(parent.path() / "latest/", 2);
  const fs::path folder = parent.path() / "runs/7";
  fs::permissions(folder, fs::perms::owner_all);
  save_rows(parent.path() / "latest", 1, 100);
  EXPECT_EQ(base_in(folder), 100);
  EXPECT_TRUE(fs::is_symlink(parent.path() / "latest"));
  EXPECT_EQ(fs::status(folder).permissions(), fs::perms::owner_all);

  on_ranks("shm", 1, [&](int) {
    fs::current_path(folder);
    save_sharded(".", {Counted::rows(6, 2, 200).shard()});
    EXPECT_EQ(base_in("."), 200);
  });

  write_bytes(folder / "model.safetensors", "mine");
  EXPECT_THAT(error_of([&] { save_sharded(folder, {}); }), HasSubstr("\"model.safetensors\""));
  EXPECT_THAT(error_of([&] { save_sharded(folder / "model.safetensors", {}); }),
              HasSubstr("Not a directory"));
  EXPECT_EQ(read_file(folder / "model.safetensors"), "mine");
}

}  // namespace
}  // namespace cohort::test
