#include "checkpoint/folder.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <map>
#include <optional>

#include "cohort/error.hpp"
#include "os/output_file.hpp"
#include "os/system.hpp"
#include "os/text.hpp"

namespace cohort::detail {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view unfinished_name = "unfinished-save.safetensors";
constexpr std::string_view discarded_prefix = ".cohort-discarded-";

// The number of files that a name from `checkpoint_file_name` states.
std::optional<std::size_t> files_in_name(const fs::path& file) {
  const std::vector<std::string> words = split(file.stem().native(), '-');
  if (words.size() != 4) return std::nullopt;
  const auto number = parse_integer(words[1]);
  const auto files = parse_integer(words[3]);
  if (!number || !files || file.filename() != checkpoint_file_name(*number, *files))
    return std::nullopt;
  return files;
}

// The names in a folder, sorted. Without `error`, a failure throws.
std::vector<std::string> names_in(const fs::path& folder, std::error_code* error = nullptr) {
  std::vector<std::string> names;
  std::error_code own;
  std::error_code& code = error != nullptr ? *error : own;
  for (fs::directory_iterator each(folder, code), end; each != end; each.increment(code)) {
    names.push_back(each->path().filename());
  }
  if (own) throw Error(fmt::format("cannot read {}: {}", quote(folder.native()), own.message()));
  std::ranges::sort(names);
  return names;
}

// macOS leaves files such as ._model.safetensors on other file systems.
bool holds_tensors(const std::string& name) {
  return name.ends_with(".safetensors") && !name.starts_with('.') && name != unfinished_name;
}

// How the names of the temporary folders of saves to `folder` start, in it and beside it.
std::string temporary_prefix(const fs::path& folder) {
  return fmt::format(".cohort-save-{:016x}-", stable_hash(folder.filename().native()));
}

void move_entry(const fs::path& from, const fs::path& to) {
  if (::rename(from.c_str(), to.c_str()) != 0) {
    throw_errno(fmt::format("cannot rename {} to {}", quote(from.native()), quote(to.native())));
  }
}

// The old files go first, so that nothing is stale once the unfinished folder is empty.
void finish_moving_up(const fs::path& folder) {
  const fs::path unfinished = folder / unfinished_name;
  std::error_code error;
  std::vector<std::string> names = names_in(unfinished, &error);
  if (error) return;
  std::erase_if(names, [](const std::string& name) { return !is_own_file(name); });
  for (const std::string& name : names_in(folder)) {
    if (names.empty() || !is_own_file(name) || files_in_name(name) == files_in_name(names[0]))
      continue;
    if (::unlink((folder / name).c_str()) != 0) throw_errno("cannot remove " + quote(name));
  }
  sync_folder(folder);
  for (const std::string& name : names) move_entry(unfinished / name, folder / name);
  sync_folder(folder);
  discard_folder(unfinished);
}

// Returns false, and changes nothing, if the folder holds more than the old checkpoint and `ready`,
// or is one that must stay itself.
bool try_exchange(const fs::path& folder, const fs::path& ready) {
  const auto is_ours = [&](const std::string& name) {
    return is_own_file(name) || name == ready.filename();
  };
  struct stat old{};
  std::error_code ignored;
  if (::stat(folder.c_str(), &old) != 0 || old.st_uid != ::geteuid() ||
      fs::equivalent(folder, ".", ignored) || !std::ranges::all_of(names_in(folder), is_ours)) {
    return false;
  }
  const fs::path beside = folder.parent_path() / ready.filename();
  if (::chown(ready.c_str(), old.st_uid, old.st_gid) != 0 ||
      ::chmod(ready.c_str(), old.st_mode & 07777U) != 0 ||
      ::rename(ready.c_str(), beside.c_str()) != 0) {
    return false;
  }
  if (::renameat2(AT_FDCWD, beside.c_str(), AT_FDCWD, folder.c_str(), RENAME_EXCHANGE) != 0) {
    move_entry(beside, ready);
    return false;
  }
  sync_folder(folder.parent_path());
  // The application may have put a file into the old folder since it was listed.
  for (const std::string& name : names_in(beside, &ignored)) {
    if (!is_own_file(name)) fs::rename(beside / name, folder / name, ignored);
  }
  discard_folder(beside);
  return true;
}

}  // namespace

std::string checkpoint_file_name(std::size_t number, std::size_t files) {
  return fmt::format("cohort-{:05}-of-{:05}.safetensors", number, files);
}

bool is_own_file(const fs::path& file) { return files_in_name(file).has_value(); }

std::vector<fs::path> checkpoint_files(const fs::path& folder) {
  std::map<std::string, fs::path> found;
  std::optional<std::size_t> files;
  std::error_code none_is_unfinished;
  for (const std::string& name : names_in(folder / unfinished_name, &none_is_unfinished)) {
    if (!is_own_file(name)) continue;
    files = files_in_name(name);
    found.emplace(name, folder / unfinished_name / name);
  }
  for (const std::string& name : names_in(folder)) {
    if (files ? files_in_name(name) == files : holds_tensors(name))
      found.emplace(name, folder / name);
  }
  std::vector<fs::path> paths;
  paths.reserve(found.size());
  for (const auto& entry : found) paths.push_back(entry.second);
  return paths;
}

void discard_folder(const fs::path& folder) noexcept {
  const fs::path trash = folder.parent_path() / (std::string(discarded_prefix) + random_token());
  std::error_code error;
  fs::rename(folder, trash, error);
  if (!error) fs::remove_all(trash, error);
}

void remove_leftovers(const fs::path& folder) noexcept {
  std::error_code ignored;
  for (const fs::path& place : {folder, folder.parent_path()}) {
    for (const std::string& name : names_in(place, &ignored)) {
      if (name.starts_with(temporary_prefix(folder))) discard_folder(place / name);
      if (name.starts_with(discarded_prefix)) fs::remove_all(place / name, ignored);
    }
  }
}

Staging Staging::begin(const fs::path& folder, std::size_t files) {
  make_folders(resolve_folder(folder));
  Staging staging{resolve_folder(folder), random_token(), files};
  for (const std::string& name : names_in(staging.folder)) {
    if (!holds_tensors(name) || is_own_file(name)) continue;
    throw Error(
        fmt::format("it holds {}, which cohort has not written, and which readers would mix "
                    "with the checkpoint; move that file, or choose another folder",
                    quote(name)));
  }
  finish_moving_up(staging.folder);
  remove_leftovers(staging.folder);
  make_folders(staging.path());
  return staging;
}

fs::path Staging::path() const { return folder / (temporary_prefix(folder) + id); }

bool Staging::try_commit() const {
  std::error_code error;
  const auto present = std::ranges::count_if(
      names_in(path(), &error), [](const std::string& name) { return is_own_file(name); });
  if (static_cast<std::size_t>(present) != files) return false;
  // Of the processes that get here, one succeeds with this rename.
  const fs::path ready = path().concat("-ready");
  if (::rename(path().c_str(), ready.c_str()) != 0) {
    if (errno == ENOENT || errno == ESTALE) return false;
    throw_errno("cannot rename " + quote(path().native()));
  }
  sync_folder(ready);
  if (try_exchange(folder, ready)) return true;
  move_entry(ready, folder / unfinished_name);
  sync_folder(folder);
  finish_moving_up(folder);
  return true;
}

}  // namespace cohort::detail
