// Reads a file at given positions.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>

#include "os/fd.hpp"

namespace cohort::detail {

/// Its `Error`s continue a sentence that starts with the file's name.
class InputFile {
 public:
  /// Refuses anything but a regular file, and does not wait for the writer of a pipe.
  explicit InputFile(const std::filesystem::path& path);

  /// As it was when the file was opened.
  [[nodiscard]] std::uint64_t size() const { return size_; }

  /// Reads exactly so many bytes.
  void read(std::uint64_t position, std::byte* to, std::size_t bytes) const;
  [[nodiscard]] std::string read_start(std::size_t bytes) const;

  /// Maps a range of the file, and reads it in at once. The result is null if that fails for any
  /// reason; `read` then works, or says why not. Touching the mapping raises SIGBUS if another
  /// program cuts the file in the meantime, so keep it briefly.
  [[nodiscard]] std::shared_ptr<const std::byte> map(std::uint64_t position,
                                                     std::size_t bytes) const;

 private:
  Fd fd_;
  std::uint64_t size_ = 0;
};

}  // namespace cohort::detail
