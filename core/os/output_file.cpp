#include "os/output_file.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/stat.h>
#include <unistd.h>

#include <csignal>
#include <deque>
#include <fstream>
#include <optional>

#include "cohort/error.hpp"
#include "os/fd.hpp"
#include "os/signals.hpp"
#include "os/system.hpp"
#include "os/text.hpp"

namespace cohort::detail {
namespace {

namespace fs = std::filesystem;

// While it lives, a write of this thread past `ulimit -f` fails instead of ending the process.
class FileSizeSignalBlock {
 public:
  FileSizeSignalBlock() = default;
  FileSizeSignalBlock(const FileSizeSignalBlock&) = delete;
  FileSizeSignalBlock& operator=(const FileSizeSignalBlock&) = delete;
  ~FileSizeSignalBlock() {
    if (was_blocked_) return;
    sigset_t pending;
    sigemptyset(&pending);
    sigaddset(&pending, SIGXFSZ);
    const timespec at_once{};
    ::sigtimedwait(&pending, nullptr, &at_once);
    set_signal_blocked(SIGXFSZ, false);
  }

 private:
  bool was_blocked_ = set_signal_blocked(SIGXFSZ, true);
};

// A stream's state says only that a write has failed. This buffer keeps the first errno too.
class CheckedFile final : public std::filebuf {
 public:
  void fill_and_close(const WriteContents& write) {
    const FileSizeSignalBlock block;
    std::ostream stream(this);
    try {
      write(stream);
    } catch (...) {
      const int first_error = error_;
      close();
      error_ = first_error;
      throw_write_error();
      throw;
    }
    note(close() == nullptr);
    throw_write_error();
    if (!stream) throw Error("writing failed: the stream was left in a failed state");
  }

 private:
  int_type overflow(int_type character) override {
    const int_type result = std::filebuf::overflow(character);
    note(result == traits_type::eof());
    return result;
  }

  std::streamsize xsputn(const char* text, std::streamsize count) override {
    const std::streamsize written = std::filebuf::xsputn(text, count);
    note(written < count);
    return written;
  }

  void note(bool failed) {
    if (failed && error_ == 0) error_ = errno != 0 ? errno : EIO;
  }

  void throw_write_error() const {
    if (error_ == 0) return;
    errno = error_;
    throw_errno("writing failed");
  }

  int error_ = 0;
};

struct Destination {
  fs::path path = "/";
  bool is_descriptor = false;  // The last link was one like /proc/self/fd/1.
};

// Unlike `weakly_canonical`, this also follows a link whose target is missing.
Destination follow_links(const fs::path& path) {
  constexpr int most_links = 40;  // As in the kernel.
  const fs::path whole = fs::absolute(path);
  std::deque<fs::path> parts(whole.begin(), whole.end());
  Destination found;
  for (int links = 0; !parts.empty();) {
    const fs::path part = std::move(parts.front());
    parts.pop_front();
    const bool is_folder = part.empty() || part == "." || part == "..";
    if (is_folder && parts.empty()) throw Error("it names a folder, not a regular file");
    if (part == "..") found.path = found.path.parent_path();
    if (is_folder) continue;

    std::error_code not_a_link;
    const fs::path target = fs::read_symlink(found.path / part, not_a_link);
    if (not_a_link) {
      found.path /= part;
      continue;
    }
    if (++links > most_links) throw Error("its symbolic links form a loop");
    found.is_descriptor = parts.empty() && found.path.native().starts_with("/proc/");
    parts.insert(parts.begin(), target.begin(), target.end());
  }
  return found;
}

// A file that replaces its target only once it is whole. Where the file system allows, it has
// no name until then, so that a crash leaves nothing behind.
class Replacement {
 public:
  explicit Replacement(const fs::path& path)
      : target_(follow_links(path).path),
        temporary_(target_.parent_path() / (".cohort-" + random_token())) {
    struct stat old{};
    const bool exists = ::stat(path.c_str(), &old) == 0;
    if (exists && !S_ISREG(old.st_mode)) throw Error("it is not a regular file");
    make_folders(target_.parent_path());

    file_.reset(::open(target_.parent_path().c_str(), O_TMPFILE | O_WRONLY | O_CLOEXEC, 0666));
    if (!file_ || contents_.open(handle(), std::ios::out) == nullptr) {
      file_.reset(::open(temporary_.c_str(), O_CREAT | O_EXCL | O_WRONLY | O_CLOEXEC, 0666));
      if (!file_) throw_errno("cannot create a file in its folder");
      named_ = true;
    }
    if (exists) mode_ = old.st_mode & 0777U;
  }

  ~Replacement() {
    if (named_) ::unlink(temporary_.c_str());
  }

  void commit(const WriteContents& write, const std::function<void()>& confirm) {
    if (named_ && contents_.open(temporary_, std::ios::out) == nullptr)
      throw_errno("cannot open the new file");
    if (mode_) ::fchmod(file_.get(), *mode_);
    contents_.fill_and_close(write);
    if (::fsync(file_.get()) != 0) throw_errno("writing failed");
    if (!named_ && ::linkat(AT_FDCWD, handle().c_str(), AT_FDCWD, temporary_.c_str(),
                            AT_SYMLINK_FOLLOW) != 0) {
      throw_errno("cannot name the new file");
    }
    named_ = true;
    if (confirm) confirm();
    if (::rename(temporary_.c_str(), target_.c_str()) != 0) throw_errno("cannot replace it");
    named_ = false;
    sync_folder(target_.parent_path());
  }

 private:
  [[nodiscard]] std::string handle() const { return fmt::format("/proc/self/fd/{}", file_.get()); }

  fs::path target_;
  fs::path temporary_;
  Fd file_;
  CheckedFile contents_;
  std::optional<mode_t> mode_;
  bool named_ = false;
};

bool can_replace(const fs::path& path) {
  struct statx old{};
  if (::statx(AT_FDCWD, path.c_str(), 0, STATX_TYPE, &old) != 0) return true;
  if (!S_ISREG(old.stx_mode) || (old.stx_attributes & STATX_ATTR_MOUNT_ROOT) != 0) return false;
  const Destination destination = follow_links(path);
  return !destination.is_descriptor && ::access(path.c_str(), W_OK) == 0 &&
         ::access(destination.path.parent_path().c_str(), W_OK) == 0;
}

}  // namespace

// Some file systems refuse to sync a folder; a rename in it is atomic all the same.
void sync_folder(const fs::path& folder) {
  const Fd opened(::open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (opened) ::fsync(opened.get());
}

// Each new folder is synced into its parent, or a crash could take the synced file with it.
void make_folders(const fs::path& folder) {
  if (std::error_code ignored; fs::exists(folder, ignored) || !folder.has_relative_path()) return;
  make_folders(folder.parent_path());
  if (::mkdir(folder.c_str(), 0777) != 0 && errno != EEXIST) {
    throw_errno("cannot make the folder " + quote(folder.native()));
  }
  sync_folder(folder.parent_path());
}

fs::path resolve_folder(const fs::path& folder) {
  return follow_links(folder / "any file").path.parent_path();
}

void replace_file(const fs::path& path, const WriteContents& write,
                  const std::function<void()>& confirm) {
  Replacement(path).commit(write, confirm);
}

void write_output(const fs::path& path, const WriteContents& write) {
  if (can_replace(path)) return replace_file(path, write);
  CheckedFile file;
  if (file.open(path, std::ios::out) == nullptr) throw_errno("cannot open it");
  file.fill_and_close(write);
}

void append_output(const fs::path& path, std::string_view text) {
  CheckedFile file;
  if (file.open(path, std::ios::app) == nullptr) throw_errno("cannot open it");
  file.fill_and_close([&](std::ostream& out) { out << text; });
}

void check_output(const fs::path& path) {
  if (can_replace(path)) {
    const Replacement trial(path);
  } else if (CheckedFile file; file.open(path, std::ios::app) == nullptr) {
    throw_errno("cannot open it");
  }
}

}  // namespace cohort::detail
