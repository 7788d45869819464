// The header of one safetensors file, with the metadata that PyTorch and cohort put in it.
// docs/checkpoints.md describes the format.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/box.hpp"
#include "cohort/types.hpp"

namespace cohort::detail {

/// The version of cohort's metadata that is written, and the highest that is read.
inline constexpr std::uint64_t checkpoint_version = 1;
/// The format's own limit on the JSON in a header.
inline constexpr std::size_t header_limit = 100'000'000;

/// The format's name for a type, such as "F32".
std::string_view dtype_of(DataType type);
/// The `DataType` for such a name. Types of one byte that have none are `byte`.
std::optional<DataType> type_of_dtype(std::string_view dtype);
/// "float32", or the format's name for a type that cohort does not have.
std::string name_dtype(std::string_view dtype);
/// The size of an element, or 0 for a type that is newer than this code.
std::size_t bits_of_dtype(std::string_view dtype);

/// One piece of a tensor in a file.
struct HeaderEntry {
  std::string name;
  std::string dtype;
  Box box;
  std::optional<Lengths> whole{};  ///< Only cohort records it.
  std::uint64_t bytes = 0;
  std::uint64_t position = 0;  ///< From the start of the file. `format_header` ignores it.
};

/// What marks a file as one of those that one call of `save_sharded` has written.
struct SaveMark {
  std::string id;
  std::uint64_t file = 0;  ///< Counted from 1.
  std::uint64_t files = 0;
};

struct FileHeader {
  std::vector<HeaderEntry> entries;  ///< In the order of their data.
  std::optional<SaveMark> mark;
};

/// Throws `Error` for a name that is not UTF-8, or is the format's own.
void require_storable_name(const std::string& name);

/// The bytes of a file that come before its data. Without a mark, the pieces must be whole tensors.
/// Throws `Error` for a name that cannot be stored, and for a header above the limit.
std::string format_header(const FileHeader& header);

/// The number of bytes before a file's data, given its first eight, or all if it has fewer. Throws
/// `Error` as `parse_header` does.
std::size_t header_size(std::string_view start, std::uint64_t file_size);

/// Parses the bytes before a file's data, and checks that its pieces fill the rest of the file
/// exactly. Throws an `Error` whose text continues a sentence that starts with the file's name.
FileHeader parse_header(std::string_view bytes, std::uint64_t file_size);

}  // namespace cohort::detail
