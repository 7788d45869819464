// Reads any rectangle of a tensor from the pieces in a checkpoint's files.
#pragma once

#include <cstddef>
#include <map>
#include <string>
#include <vector>

#include "checkpoint/catalog.hpp"
#include "os/input_file.hpp"

namespace cohort::detail {

/// Keeps some files open between calls. It throws an `Error` that names the file and the tensor.
class PieceReader {
 public:
  /// Fills the host memory at `to` with the elements of `wanted`, in row-major order. The pieces
  /// cover that box.
  void read(const std::string& name, const std::vector<CatalogPiece>& pieces,
            std::size_t element_bytes, const Box& wanted, std::byte* to);

  /// Opens the piece's file, and checks that it is still the one that the catalog describes.
  void check(const std::string& name, const CatalogPiece& piece);

 private:
  const InputFile& open(const CatalogFile& file);

  std::map<std::string, InputFile> files_;
  std::vector<std::byte> window_;
};

}  // namespace cohort::detail
