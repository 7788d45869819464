// Checkpoints of which each rank saves and loads its own pieces. docs/checkpoints.md is their
// manual.
#pragma once

#include <cstddef>
#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "cohort/world.hpp"

namespace cohort {
namespace detail {
class Save;
}

/// This rank's rectangular piece of one tensor, row-major. It borrows its memory, which may be on a
/// device.
struct Shard {
  std::string name;
  Buffer data;
  std::vector<std::size_t> shape;  ///< Of this piece. That of a scalar is empty.
  /// The shape of the tensor. If it is empty, the tensor is replicated, and this is all of it.
  std::vector<std::size_t> whole{};
  std::vector<std::size_t> offsets{};  ///< Where the piece starts in each dimension of `whole`.
};

/// Collective. Replaces the checkpoint in `folder`, on a file system that all ranks share, by the
/// ranks' shards. Together they must cover each tensor; their lists may differ, and a piece that
/// several ranks have is written once. Device memory is read after the work on `options.stream`.
///
/// All ranks return once the checkpoint is on disk. If anything fails, all of them throw `Error`,
/// and the scope stays usable. Whatever happens, the folder holds the old checkpoint or the new
/// one.
COHORT_API void save_sharded(const std::filesystem::path& folder, const std::vector<Shard>& shards,
                             const Communicator& comm = world(), const CallOptions& options = {});

/// Collective. Fills each shard from a checkpoint, however that was cut. `folder` may also hold the
/// safetensors files of Hugging Face or PyTorch, or be one such file. Tensors that no rank asks for
/// are not read. Device memory is written after the work on `options.stream`, and is ready on
/// return.
///
/// If the checkpoint is damaged or does not fit the shards, every rank throws an `Error` that names
/// the file and the tensor, before any memory is written. The scope stays usable.
COHORT_API void load_sharded(const std::filesystem::path& folder, const std::vector<Shard>& shards,
                             const Communicator& comm = world(), const CallOptions& options = {});

/// A tensor in a checkpoint.
struct StoredTensor {
  DataType type;  ///< `byte` for a type that cohort does not have, such as an 8-bit float.
  std::vector<std::size_t> shape;
};

/// Collective. A checkpoint's tensors by name. It takes and throws what `load_sharded` does.
[[nodiscard]] COHORT_API std::map<std::string, StoredTensor> list_sharded(
    const std::filesystem::path& folder, const Communicator& comm = world(),
    const CallOptions& options = {});

/// Which memory a save in the background writes from.
enum class SaveFrom : std::uint8_t {
  copy,    ///< A copy of this rank's part in host memory. The shards may change at once.
  shards,  ///< The shards themselves, which must stay unchanged until the save is `done()`.
};

/// A save that goes on in the background. The rank that finishes last puts the checkpoint in place,
/// with no further call.
class [[nodiscard, gnu::visibility("default")]] PendingSave {
 public:
  /// An empty handle, which has nothing to wait for.
  PendingSave() noexcept;
  /// For the library's use.
  explicit PendingSave(std::unique_ptr<detail::Save> save) noexcept;
  PendingSave(PendingSave&& other) noexcept;
  /// Ends the save that this handle held, as the destructor does.
  PendingSave& operator=(PendingSave&& other) noexcept;
  /// Not collective. Waits for this rank's part, and prints its failure unless `wait` has thrown
  /// it.
  ~PendingSave();

  /// Collective. Returns once the checkpoint is on disk, or throws as `save_sharded` does. It
  /// leaves the handle empty.
  void wait();

  /// Not collective. Whether this rank's part has ended.
  [[nodiscard]] bool done() const;

 private:
  std::unique_ptr<detail::Save> save_;
};

/// Collective. Starts a `save_sharded`, and returns once the ranks have checked their shards. A bad
/// shard or folder throws here, and a failure to write throws in `wait`. A process writes one
/// checkpoint at a time: any function of this header first waits for its part of the last one.
COHORT_API PendingSave save_sharded_async(const std::filesystem::path& folder,
                                          const std::vector<Shard>& shards,
                                          SaveFrom from = SaveFrom::copy,
                                          const Communicator& comm = world(),
                                          const CallOptions& options = {});

}  // namespace cohort
