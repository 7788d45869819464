// One rank's part in saving a checkpoint.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "checkpoint/folder.hpp"
#include "checkpoint/safetensors.hpp"
#include "training/background_writer.hpp"
#include "training/backup.hpp"
#include "training/shard_calls.hpp"

namespace cohort::detail {

/// The writing itself communicates nothing, so a thread can do it on any backend, while the
/// application makes its own calls.
class Save {
 public:
  /// Collective. Checks the shards, and makes the staging folder. `after_commit` will run on the
  /// one rank that puts the checkpoint in place, and must not throw.
  Save(const std::filesystem::path& folder, const std::vector<Shard>& shards,
       const Communicator& comm, const CallOptions& options,
       std::function<void()> after_commit = {});
  Save(const Save&) = delete;
  Save& operator=(const Save&) = delete;
  /// Waits for the thread, and prints a failure that `finish` has not thrown.
  ~Save();

  /// Call one of these two. They leave a failure to `finish`.
  void write() noexcept;
  void write_in_background(SaveFrom from) noexcept;

  [[nodiscard]] bool is_written() const;

  /// Collective. Returns once the checkpoint is in place.
  void finish();

 private:
  struct File {
    std::string name;
    FileHeader header;
    std::vector<Buffer> memory;  ///< As bytes, in the order of the header's entries.
  };

  [[nodiscard]] std::uint64_t sample_of(const Buffer& data) const;
  void add_file(std::size_t number, FileContents contents, const std::vector<Shard>& shards,
                const std::vector<ShardOutline>& outlines);
  void take_copy();
  void write_file(const File& file) const;
  bool try_commit();

  CheckpointCall call_;
  const cohort_accelerator* accelerator_;
  std::function<void()> after_commit_;
  Staging staging_;
  std::vector<File> files_;
  std::optional<Backup> copy_;
  std::exception_ptr failure_;
  bool has_committed_ = false;
  std::optional<BackgroundWriter> writer_;
};

}  // namespace cohort::detail
