// The files in a checkpoint's folder, and how a new set of them replaces the old one atomically.
//
// The ranks write into a hidden staging folder inside the checkpoint's. Whichever rank then finds
// it complete commits it, in one of two ways:
// - If the checkpoint's folder holds nothing else, the two folders are exchanged in one step.
// - Otherwise, or where the file system cannot do that, the staging folder is renamed to
//   `unfinished-save.safetensors`, and its files are moved up one by one. cohort reads the new
//   checkpoint from that rename on. Other readers stumble over the name, and so never mix the two.
#pragma once

#include <cstddef>
#include <filesystem>
#include <string>
#include <vector>

namespace cohort::detail {

/// "cohort-00001-of-00004.safetensors"
std::string checkpoint_file_name(std::size_t number, std::size_t files);

/// The safetensors files that make up what a folder holds, in the order of their names. Throws
/// `Error` if it cannot be read.
std::vector<std::filesystem::path> checkpoint_files(const std::filesystem::path& folder);

/// Whether this is a name that `checkpoint_file_name` gives.
bool is_own_file(const std::filesystem::path& file);

/// Removes a folder with all that it holds, and never leaves a part of it under its name. Failures
/// are ignored.
void discard_folder(const std::filesystem::path& folder) noexcept;

/// Removes what interrupted saves and removals have left in a checkpoint's folder and beside it.
void remove_leftovers(const std::filesystem::path& folder) noexcept;

/// A save in progress. Its methods throw `Error`.
struct Staging {
  /// On one rank: makes the folders, and clears up after interrupted saves. It refuses a folder
  /// with safetensors files that cohort has not written.
  static Staging begin(const std::filesystem::path& folder, std::size_t files);

  /// The staging folder.
  [[nodiscard]] std::filesystem::path path() const;

  /// Replaces the old checkpoint, unless a file is still missing or another process is doing so.
  /// Returns whether it has.
  [[nodiscard]] bool try_commit() const;

  std::filesystem::path folder;  ///< Absolute, and without symbolic links.
  std::string id;
  std::size_t files = 0;
};

}  // namespace cohort::detail
