// Writes the files that cohort makes for its user, such as checkpoints and the trace.
//
// The functions follow symbolic links, also those whose target is not there yet. Those that replace
// a file make the folders that are missing. They throw `Error` with the cause, but without the
// path. A full disk and the limit on a file's size are such causes.
#pragma once

#include <filesystem>
#include <functional>
#include <ostream>
#include <string_view>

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

/// Adds to the end of a file, which need not exist, in one write.
void append_output(const std::filesystem::path& path, std::string_view text);

/// Throws if `write_output` could not even begin. It leaves the contents of `path` alone.
void check_output(const std::filesystem::path& path);

/// The absolute path of a folder, without symbolic links. It need not exist.
std::filesystem::path resolve_folder(const std::filesystem::path& folder);

/// Makes a folder and those on the way to it, so that they outlast a crash.
void make_folders(const std::filesystem::path& folder);

/// Makes the names in a folder outlast a crash, where the file system can.
void sync_folder(const std::filesystem::path& folder);

}  // namespace cohort::detail
