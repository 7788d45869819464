// Tensors whose values follow from their position, and hand-made safetensors files.
#pragma once

#include <bit>
#include <filesystem>
#include <fstream>
#include <string>
#include <vector>

#include "checkpoint/box.hpp"
#include "support/command.hpp"
#include "support/ranks.hpp"

namespace cohort::test {

namespace fs = std::filesystem;
using detail::Box;
using detail::Lengths;

/// A piece of a tensor of int32, in which each element is its flat index plus `base`.
struct Counted {
  Counted(std::string tensor, Lengths all, Box part, int base = 0)
      : name(std::move(tensor)), whole(std::move(all)), box(std::move(part)) {
    for (std::size_t element = 0; element < box.volume(); ++element) {
      std::size_t index = 0;
      std::size_t stride = 1;
      for (std::size_t dim = whole.size(), rest = element; dim-- != 0; stride *= whole[dim]) {
        index += (box.offsets[dim] + (rest % box.shape[dim])) * stride;
        rest /= box.shape[dim];
      }
      values.push_back(static_cast<int>(index) + base);
    }
  }

  /// This rank's rows of a matrix "w".
  static Counted rows(std::size_t total, std::size_t columns, int base = 0) {
    const auto edge = [&](int rank) { return total * rank / get_world_size(); };
    const std::size_t first = edge(get_rank());
    return {"w", {total, columns}, {{first, 0}, {edge(get_rank() + 1) - first, columns}}, base};
  }

  Shard shard() { return {name, values, box.shape, whole, box.offsets}; }

  /// What the checkpoint holds in this piece's place.
  [[nodiscard]] std::vector<int> loaded_from(const fs::path& folder) const {
    Counted copy = *this;
    std::ranges::fill(copy.values, -1);
    load_sharded(folder, {copy.shard()});
    return copy.values;
  }

  std::string name;
  Lengths whole;
  Box box;
  std::vector<int> values;
};

/// Saves the matrix "w" by rows, from so many new ranks.
inline void save_rows(const fs::path& folder, int ranks, int base = 0) {
  on_ranks("shm", ranks, [&](int) { save_sharded(folder, {Counted::rows(6, 2, base).shard()}); });
}

/// The `base` with which `save_rows` has made this checkpoint. Fails the test if it is a mixture.
inline int base_in(const fs::path& folder) {
  const std::vector<int> values = Counted::rows(6, 2).loaded_from(folder);
  EXPECT_EQ(values, Counted::rows(6, 2, values[0]).values);
  return values[0];
}

inline std::vector<std::string> names_in(const fs::path& folder) {
  std::vector<std::string> names;
  for (const auto& entry : fs::directory_iterator(folder)) names.push_back(entry.path().filename());
  std::ranges::sort(names);
  return names;
}

inline void write_bytes(const fs::path& path, const std::string& bytes) {
  std::ofstream(path, std::ios::binary) << bytes;
}

/// A file with this header, and the numbers as its data.
inline void write_safetensors(const fs::path& path, const std::string& json,
                              const std::vector<int>& data) {
  const auto length = std::bit_cast<std::array<char, 8>>(std::uint64_t{json.size()});
  write_bytes(path, std::string(length.begin(), length.end()) + json +
                        std::string(reinterpret_cast<const char*>(data.data()), data.size() * 4));
}

}  // namespace cohort::test
