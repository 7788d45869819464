#include "checkpoint/reader.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cstring>

#include "os/text.hpp"

namespace cohort::detail {
namespace {

constexpr std::size_t open_file_limit = 64;
// Short runs of bytes are copied out of a window on the file. From this distance between runs on, a
// system call for each is cheaper.
constexpr std::size_t distance_for_own_read = 32 << 10;
constexpr std::size_t window_bytes = 8 << 20;
// A smaller window is read, along with the gaps between its runs, and a larger one is mapped.
constexpr std::size_t least_bytes_to_map = 128 << 10;

// Equally spaced runs of bytes, each of which is contiguous in the file and in memory.
struct Runs {
  std::size_t count = 1;
  std::size_t bytes = 0;
  std::size_t file_step = 0;
  std::size_t memory_step = 0;
};

void read_runs(const InputFile& file, std::uint64_t position, std::byte* to, const Runs& runs,
               std::vector<std::byte>& window) {
  if (runs.count == 1 || runs.file_step >= distance_for_own_read) {
    for (std::size_t run = 0; run < runs.count; ++run) {
      file.read(position + (run * runs.file_step), to + (run * runs.memory_step), runs.bytes);
    }
    return;
  }
  const std::size_t per_window = window_bytes / runs.file_step;
  for (std::size_t first = 0; first < runs.count; first += per_window) {
    const std::size_t count = std::min(per_window, runs.count - first);
    const std::uint64_t start = position + (first * runs.file_step);
    const std::size_t bytes = ((count - 1) * runs.file_step) + runs.bytes;
    const auto mapping = bytes >= least_bytes_to_map ? file.map(start, bytes) : nullptr;
    if (mapping == nullptr) {
      window.resize(std::max(window.size(), bytes));
      file.read(start, window.data(), bytes);
    }
    const std::byte* const from = mapping != nullptr ? mapping.get() : window.data();
    for (std::size_t run = 0; run < count; ++run) {
      std::memcpy(to + ((first + run) * runs.memory_step), from + (run * runs.file_step),
                  runs.bytes);
    }
  }
}

// Reads `part` of a piece into the memory that holds all of `wanted`.
void read_part(const InputFile& file, const CatalogPiece& piece, const Box& part, const Box& wanted,
               std::size_t element_bytes, std::byte* to, std::vector<std::byte>& window) {
  // From the innermost dimension outwards, each either lengthens the run or adds a loop around it.
  std::vector<Runs> loops;
  std::uint64_t position = piece.position;
  std::size_t run_bytes = element_bytes;
  std::size_t file_step = element_bytes;
  std::size_t memory_step = element_bytes;
  for (std::size_t dim = part.shape.size(); dim-- != 0;) {
    position += (part.offsets[dim] - piece.box.offsets[dim]) * file_step;
    to += (part.offsets[dim] - wanted.offsets[dim]) * memory_step;
    const auto continues = [&](const Runs& inner) {
      return inner.count * inner.file_step == file_step &&
             inner.count * inner.memory_step == memory_step;
    };
    if (loops.empty() && run_bytes == file_step && run_bytes == memory_step) {
      run_bytes *= part.shape[dim];
    } else if (!loops.empty() && continues(loops.back())) {
      loops.back().count *= part.shape[dim];
    } else if (part.shape[dim] > 1) {
      loops.push_back({part.shape[dim], run_bytes, file_step, memory_step});
    }
    file_step *= piece.box.shape[dim];
    memory_step *= wanted.shape[dim];
  }
  if (loops.empty()) loops.push_back({1, run_bytes});

  const auto visit = [&](const auto& self, std::size_t level, std::uint64_t from,
                         std::byte* into) -> void {
    const Runs& loop = loops[level];
    if (level == 0) return read_runs(file, from, into, loop, window);
    for (std::size_t i = 0; i < loop.count; ++i) {
      self(self, level - 1, from + (i * loop.file_step), into + (i * loop.memory_step));
    }
  };
  visit(visit, loops.size() - 1, position, to);
}

[[noreturn]] void blame_piece(const std::string& name, const CatalogPiece& piece) {
  throw Error(fmt::format("file {}, with tensor {}, {}", quote(piece.file.path.filename().native()),
                          quote(name), text_of(std::current_exception())));
}

}  // namespace

void PieceReader::read(const std::string& name, const std::vector<CatalogPiece>& pieces,
                       std::size_t element_bytes, const Box& wanted, std::byte* to) {
  for (const CatalogPiece& piece : pieces) {
    const std::optional<Box> part = intersect(piece.box, wanted);
    try {
      if (part) read_part(open(piece.file), piece, *part, wanted, element_bytes, to, window_);
    } catch (const Error&) {
      blame_piece(name, piece);
    }
  }
}

void PieceReader::check(const std::string& name, const CatalogPiece& piece) try {
  open(piece.file);
} catch (const Error&) {
  blame_piece(name, piece);
}

const InputFile& PieceReader::open(const CatalogFile& file) {
  if (const auto found = files_.find(file.path); found != files_.end()) return found->second;
  // Dropping the last file keeps the others open when all are read again in the same order.
  if (files_.size() == open_file_limit) files_.erase(std::prev(files_.end()));
  InputFile opened(file.path);
  if (opened.size() < file.header_bytes ||
      stable_hash(opened.read_start(file.header_bytes)) != file.header_hash) {
    throw Error("has been replaced since its header was read, or differs between the nodes");
  }
  return files_.emplace(file.path, std::move(opened)).first->second;
}

}  // namespace cohort::detail
