// Writes the files that cohort makes for its user, such as checkpoints and the trace.
//
// All three functions follow symbolic links, also those whose target is not there yet, and make the
// folders that are missing. They throw `Error` with the cause, but without the path. A full disk
// and the limit on a file's size are such causes.
#pragma once

#include <filesystem>
#include <functional>
#include <ostream>

namespace cohort::detail {

using WriteContents = std::function<void(std::ostream&)>;

/// Writes a new file, syncs it, and renames it over `path`. Whatever goes wrong, `path` holds
/// either its old contents or all of the new ones. It must be a regular file, if it exists.
/// `confirm` is called just before the rename, and may throw to prevent it.
void replace_file(const std::filesystem::path& path, const WriteContents& write,
                  const std::function<void()>& confirm = {});

/// Calls `replace_file` where that is possible. What cannot be replaced is written in place: a
/// device, a pipe, a mount point, or a file in a read-only folder.
void write_output(const std::filesystem::path& path, const WriteContents& write);

/// Throws if `write_output` could not even begin. It leaves the contents of `path` alone.
void check_output(const std::filesystem::path& path);

}  // namespace cohort::detail
