// Reads Fashion-MNIST, or MNIST, from IDX files.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

namespace fashion {

inline constexpr std::size_t side = 28;
inline constexpr std::size_t pixels = side * side;
inline constexpr std::size_t classes = 10;

/// Where the build found the files, or else where Debian's dataset-fashion-mnist would put them.
#ifdef FASHION_MNIST_DIR
inline constexpr const char* default_folder = FASHION_MNIST_DIR;
#else
inline constexpr const char* default_folder = "/usr/share/datasets/fashion-mnist";
#endif

class Dataset {
 public:
  /// `part` is "train" or "t10k". The files may be gzipped or plain. Throws `std::runtime_error`,
  /// naming the file, if one is missing, cut short or something else.
  Dataset(const std::string& folder, const std::string& part);

  [[nodiscard]] std::size_t size() const { return labels_.size(); }
  [[nodiscard]] int label(std::size_t index) const { return labels_[index]; }

  /// Writes an image's `pixels` values, scaled to a mean of about 0 and a deviation of about 1.
  void copy_image(std::size_t index, float* out) const;

 private:
  std::vector<std::uint8_t> images_;
  std::vector<std::uint8_t> labels_;
};

}  // namespace fashion
