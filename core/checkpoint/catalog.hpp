// What a checkpoint holds: its tensors, and where their pieces lie in its files.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "checkpoint/box.hpp"
#include "cohort/codec.hpp"
#include "cohort/types.hpp"

namespace cohort {
namespace detail {

/// A file as it was when its header was read.
struct CatalogFile {
  std::filesystem::path path;
  std::uint64_t header_bytes = 0;
  std::uint64_t header_hash = 0;
};

struct CatalogPiece {
  CatalogFile file;
  Box box;
  std::uint64_t position = 0;  ///< Of its first byte in the file.
  std::uint64_t bytes = 0;
};

struct CatalogTensor {
  std::string dtype;
  Lengths whole;
  std::vector<CatalogPiece> pieces;  ///< They cover the tensor exactly once.
};

struct Catalog {
  /// Reads the headers of a folder's files, or of one file. Throws an `Error` that names the file
  /// and the tensor unless every tensor is whole.
  static Catalog read(const std::filesystem::path& path);

  /// The tensor from which elements of this type and shape can be loaded. Throws an `Error` that
  /// names the file and the tensor if there is none.
  [[nodiscard]] const CatalogTensor& find(const std::string& name, DataType type,
                                          const Lengths& whole) const;

  std::vector<std::filesystem::path> files;
  std::map<std::string, CatalogTensor> tensors;
};

}  // namespace detail

template <>
struct Codec<detail::Box> {
  static void encode(Encoder& out, const detail::Box& box) { out.put(box.offsets, box.shape); }
  static detail::Box decode(Decoder& in) {
    return {in.get<detail::Lengths>(), in.get<detail::Lengths>()};
  }
};

template <>
struct Codec<detail::CatalogPiece> {
  static void encode(Encoder& out, const detail::CatalogPiece& piece) {
    out.put(piece.file.path, piece.file.header_bytes, piece.file.header_hash, piece.box,
            piece.position, piece.bytes);
  }
  static detail::CatalogPiece decode(Decoder& in) {
    return {{in.get<std::filesystem::path>(), in.get<std::uint64_t>(), in.get<std::uint64_t>()},
            in.get<detail::Box>(),
            in.get<std::uint64_t>(),
            in.get<std::uint64_t>()};
  }
};

}  // namespace cohort
