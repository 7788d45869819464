#include "dataset.hpp"

#include <zlib.h>

#include <algorithm>
#include <array>
#include <filesystem>
#include <memory>
#include <stdexcept>

namespace fashion {
namespace {

// zlib reads plain files as well as gzipped ones.
class IdxFile {
 public:
  explicit IdxFile(const std::string& path)
      : path_(std::filesystem::exists(path) ? path : path + ".gz"),
        file_(gzopen(path_.c_str(), "rb"), gzclose) {
    if (!file_) {
      throw std::runtime_error("cannot open " + path + " or " + path +
                               ".gz; install dataset-fashion-mnist, or name a folder of IDX files");
    }
  }

  // The bytes of a file whose items have this shape.
  std::vector<std::uint8_t> read(const std::vector<std::size_t>& shape) {
    if (read_number() != 0x801 + shape.size()) fail("is not an IDX file of the right kind");
    std::size_t size = read_number();
    if (size == 0) fail("holds no samples");
    for (const std::size_t length : shape) {
      if (read_number() != length) fail("does not hold images of 28 by 28 pixels");
      size *= length;
    }
    // Memory grows with what is really there, not with what the header claims.
    std::vector<std::uint8_t> bytes;
    while (bytes.size() < size) {
      const std::size_t piece = std::min<std::size_t>(size - bytes.size(), 64U << 20U);
      bytes.resize(bytes.size() + piece);
      read_exactly(std::span(bytes).last(piece));
    }
    // Only reading past the end makes zlib verify its checksum.
    if (gzgetc(file_.get()) != -1) fail("is longer than its header says");
    check_stream();
    return bytes;
  }

  [[noreturn]] void fail(const std::string& problem) const {
    throw std::runtime_error(path_ + " " + problem);
  }

 private:
  void check_stream() const {
    int code = Z_OK;
    gzerror(file_.get(), &code);
    if (code == Z_BUF_ERROR) fail("is cut short");
    if (code != Z_OK) fail(code == Z_ERRNO ? "cannot be read" : "is damaged");
  }

  void read_exactly(std::span<std::uint8_t> bytes) {
    const std::size_t got = gzfread(bytes.data(), 1, bytes.size(), file_.get());
    check_stream();
    if (got != bytes.size()) fail("is cut short");
  }

  std::size_t read_number() {
    std::array<std::uint8_t, 4> bytes{};
    read_exactly(bytes);
    std::size_t number = 0;
    for (const std::uint8_t byte : bytes) number = (number << 8U) | byte;
    return number;
  }

  std::string path_;
  std::unique_ptr<gzFile_s, int (*)(gzFile)> file_;
};

}  // namespace

Dataset::Dataset(const std::string& folder, const std::string& part)
    : images_(IdxFile(folder + "/" + part + "-images-idx3-ubyte").read({side, side})) {
  IdxFile labels(folder + "/" + part + "-labels-idx1-ubyte");
  labels_ = labels.read({});
  if (labels_.size() * pixels != images_.size()) {
    labels.fail("holds " + std::to_string(labels_.size()) + " labels for " +
                std::to_string(images_.size() / pixels) + " images");
  }
  if (std::ranges::max(labels_) >= classes) labels.fail("holds a label above 9");
}

void Dataset::copy_image(std::size_t index, float* out) const {
  constexpr float mean = 72.9F;
  constexpr float scale = 1 / 90.0F;
  const std::uint8_t* const image = &images_[index * pixels];
  for (std::size_t i = 0; i < pixels; ++i) out[i] = (static_cast<float>(image[i]) - mean) * scale;
}

}  // namespace fashion
