// The input is the headers of up to three safetensors files, separated by zero bytes. Each file
// gets as much data as the largest number after a comma asks for, so that many inputs are accepted.
#include <unistd.h>

#include <bit>
#include <fstream>

#include "checkpoint/reader.hpp"
#include "checkpoint/safetensors.hpp"
#include "fuzz.hpp"
#include "os/text.hpp"

using namespace cohort::detail;
namespace fs = std::filesystem;

namespace {

void write_file(const fs::path& path, const std::string& json) {
  std::size_t data_bytes = 0;
  for (const std::string& part : split(json, ',')) {
    const std::size_t number = std::strtoul(part.c_str(), nullptr, 10);
    if (number < 4096) data_bytes = std::max(data_bytes, number);
  }
  const auto length = std::bit_cast<std::array<char, 8>>(std::uint64_t{json.size()});
  std::ofstream(path) << std::string_view(length.data(), length.size()) << json
                      << std::string(data_bytes, 'x');
}

void read_all(const Catalog& catalog) {
  for (const auto& [name, tensor] : catalog.tensors) {
    const std::size_t width = bits_of_dtype(tensor.dtype) / 8;
    if (width == 0) continue;
    require(volume_of(tensor.whole) * width < 3 * 4096, "a tensor is no larger than its files");
    for_each_chunk(Box::of(tensor.whole), 5, [&](const Box& box) {
      std::string memory(box.volume() * width, ' ');
      PieceReader().read(name, tensor.pieces, width, box,
                         reinterpret_cast<std::byte*>(memory.data()));
      require(memory == std::string(memory.size(), 'x'), "every element comes from the data");
    });
  }
}

}  // namespace

void fuzz(std::string_view input) {
  const fs::path folder = fs::temp_directory_path() / ("cohort-fuzz-" + std::to_string(::getpid()));
  fs::create_directory(folder);
  const std::vector<std::string> headers = split(input, '\0');
  for (std::size_t i = 0; i < headers.size() && i < 3; ++i)
    write_file(folder / (std::to_string(i) + ".safetensors"), headers[i]);
  Catalog catalog;
  try {
    catalog = Catalog::read(folder);
  } catch (const cohort::Error& error) {
    require(std::string_view(error.what()).find(".safetensors") != std::string_view::npos,
            "an error names a file");
  }
  read_all(catalog);
  fs::remove_all(folder);
}
