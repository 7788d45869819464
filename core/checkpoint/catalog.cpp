#include "checkpoint/catalog.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <fstream>
#include <nlohmann/json.hpp>
#include <set>

#include "checkpoint/folder.hpp"
#include "checkpoint/safetensors.hpp"
#include "os/input_file.hpp"
#include "os/text.hpp"

namespace cohort::detail {
namespace {

namespace fs = std::filesystem;

std::string name_file(const fs::path& path) { return "file " + quote(path.filename().native()); }

std::string name_files(const std::vector<fs::path>& files) {
  if (files.size() == 1) return name_file(files[0]);
  return fmt::format("files {} {} {}", quote(files.front().filename().native()),
                     files.size() == 2 ? "and" : "to", quote(files.back().filename().native()));
}

std::string name_files_of(const CatalogTensor& tensor) {
  std::vector<fs::path> files;
  files.reserve(tensor.pieces.size());
  for (const CatalogPiece& piece : tensor.pieces) files.push_back(piece.file.path);
  return name_files(files);
}

// For each file that Hugging Face's index in this folder lists, one tensor that it holds. The index
// tells a model's files from others beside them, such as another copy of the same weights.
std::map<std::string, std::string> read_hub_index(const fs::path& folder) {
  const fs::path path = folder / "model.safetensors.index.json";
  std::error_code error;
  if (!fs::is_regular_file(path, error)) return {};
  const Error damaged(name_file(path) + " is not an index with a weight_map of files beside it");
  if (fs::file_size(path, error) > header_limit) throw Error(damaged);
  const auto index = nlohmann::json::parse(std::ifstream(path), nullptr, false);
  const auto map = index.find("weight_map");
  if (map == index.end() || !map->is_object()) throw Error(damaged);
  std::map<std::string, std::string> tensor_by_file;
  for (auto each = map->begin(); each != map->end(); ++each) {
    if (!each->is_string() || fs::path(each->get<std::string>()).has_parent_path())
      throw Error(damaged);
    tensor_by_file.emplace(each->get<std::string>(), each.key());
  }
  return tensor_by_file;
}

// Collects the files' pieces. A file that cannot be read is only noted at first, since the others
// may show which tensor lacks its pieces.
class CatalogBuilder {
 public:
  // `known_tensor` is one that the file should hold, or empty.
  void add_file(const fs::path& path, const std::string& known_tensor = {}) {
    catalog_.files.push_back(path);
    FileHeader header;
    CatalogFile file{path};
    try {
      const InputFile input(path);
      const std::string start = input.read_start(std::min<std::uint64_t>(input.size(), 8));
      const std::string bytes = input.read_start(header_size(start, input.size()));
      header = parse_header(bytes, input.size());
      file = {path, bytes.size(), stable_hash(bytes)};
    } catch (const Error&) {
      if (!fault_.empty()) return;
      fault_ = name_file(path) + ' ' + text_of(std::current_exception());
      if (!known_tensor.empty()) fault_ += "; it should hold tensor " + quote(known_tensor);
      return;
    }
    if (header.mark) add_mark(*header.mark, path, header);
    for (const HeaderEntry& entry : header.entries) add_piece(entry, file);
  }

  Catalog finish(bool is_one_file) && {
    if (mark_ && fault_.empty() && numbers_.size() != mark_->files) {
      std::size_t missing = 1;
      while (numbers_.contains(missing)) ++missing;
      fault_ = name_file(checkpoint_file_name(missing, mark_->files)) + " is missing";
      if (is_one_file) fault_ += ", since this is one file of several; name their folder";
    }
    for (auto& [name, tensor] : catalog_.tensors) check_cover(name, tensor);
    if (!fault_.empty()) throw Error(fault_);
    return std::move(catalog_);
  }

 private:
  void add_mark(const SaveMark& mark, const fs::path& path, const FileHeader& header) {
    if (!mark_) std::tie(mark_, first_marked_) = std::pair(mark, path);
    if (mark.id != mark_->id || mark.files != mark_->files) {
      throw Error(fmt::format(
          "{}{} is from another save than {}", name_file(path),
          header.entries.empty() ? "" : ", with tensor " + quote(header.entries[0].name) + ',',
          name_file(first_marked_)));
    }
    numbers_.insert(mark.file);
  }

  void add_piece(const HeaderEntry& entry, const CatalogFile& file) {
    Lengths extent = entry.box.shape;
    for (std::size_t dim = 0; dim < extent.size(); ++dim) extent[dim] = entry.box.end(dim);
    const Lengths& whole = entry.whole.value_or(extent);
    CatalogTensor& tensor =
        catalog_.tensors.try_emplace(entry.name, CatalogTensor{entry.dtype, whole, {}})
            .first->second;
    const bool is_stated = entry.whole && stated_.contains(entry.name);
    if (entry.dtype != tensor.dtype || whole.size() != tensor.whole.size() ||
        (is_stated && whole != tensor.whole)) {
      throw Error(fmt::format("tensor {} is {} of {} in {}, but {} of {} in {}", quote(entry.name),
                              name_lengths(whole), name_dtype(entry.dtype), name_file(file.path),
                              name_lengths(tensor.whole), name_dtype(tensor.dtype),
                              name_files_of(tensor)));
    }
    if (entry.whole) stated_.insert(entry.name);
    // Other writers state no whole shape, so the piece that reaches furthest gives it.
    for (std::size_t dim = 0; dim < whole.size(); ++dim) {
      tensor.whole[dim] = std::max(tensor.whole[dim], whole[dim]);
    }
    tensor.pieces.push_back({file, entry.box, entry.position, entry.bytes});
  }

  void check_cover(const std::string& name, const CatalogTensor& tensor) const {
    if (!is_within_limits(tensor.whole)) {
      throw Error(fmt::format("tensor {} in {} has more than {} elements", quote(name),
                              name_files_of(tensor), element_limit));
    }
    std::vector<Box> boxes;
    boxes.reserve(tensor.pieces.size());
    for (const CatalogPiece& piece : tensor.pieces) boxes.push_back(piece.box);
    if (const auto overlap = find_overlap(boxes)) {
      const auto [a, b] = *overlap;
      throw Error(fmt::format("the pieces of tensor {} overlap: {} and {} both hold {}",
                              quote(name), name_file(tensor.pieces[a].file.path),
                              name_file(tensor.pieces[b].file.path),
                              intersect(boxes[a], boxes[b])->name()));
    }
    const std::optional<Box> gap = find_gap(boxes, tensor.whole);
    if (!gap) return;
    const std::string lack = fmt::format("tensor {} lacks the piece {} of {}", quote(name),
                                         gap->name(), name_lengths(tensor.whole));
    throw Error(fault_.empty() ? lack + "; its other pieces are in " + name_files_of(tensor)
                               : fault_ + "; " + lack);
  }

  Catalog catalog_;
  std::string fault_;  // What is wrong with the first file that is missing or cannot be read.
  std::set<std::string> stated_;  // The tensors for which a file has stated the whole shape.
  std::optional<SaveMark> mark_;
  fs::path first_marked_;
  std::set<std::uint64_t> numbers_;  // Those in the marks.
};

// "; did you mean X?" for a tensor whose name lacks or adds a prefix, or is misspelt.
std::string suggest_tensor(const std::string& name, const Catalog& catalog) {
  std::vector<std::string> names;
  for (const auto& entry : catalog.tensors) {
    if (entry.first.ends_with('.' + name) || name.ends_with('.' + entry.first))
      return "; did you mean " + quote(entry.first) + '?';
    names.push_back(entry.first);
  }
  return suggest(name, names);
}

// For the root of a `CheckpointManager`.
std::string suggest_step(const fs::path& folder) {
  std::string last;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    const std::string name = entry.path().filename();
    if (name.starts_with("step-")) last = std::max(last, name);
  }
  return last.empty() ? "" : "; name one of its folders, such as " + quote(last);
}

}  // namespace

Catalog Catalog::read(const fs::path& path) {
  CatalogBuilder builder;
  if (std::error_code ignored; fs::is_regular_file(path, ignored)) {
    builder.add_file(path);
    return std::move(builder).finish(true);
  }
  const std::vector<fs::path> files = checkpoint_files(path);
  std::map<std::string, std::string> index;
  if (std::ranges::none_of(files, is_own_file)) index = read_hub_index(path);
  if (files.empty() && index.empty())
    throw Error("it holds no file named *.safetensors" + suggest_step(path));
  for (const auto& [file, tensor] : index) builder.add_file(path / file, tensor);
  for (const fs::path& file : files) {
    if (index.empty()) builder.add_file(file);
  }
  return std::move(builder).finish(false);
}

const CatalogTensor& Catalog::find(const std::string& name, DataType type,
                                   const Lengths& whole) const {
  const auto found = tensors.find(name);
  if (found == tensors.end()) {
    throw Error(fmt::format("there is no tensor {} in {}{}", quote(name), name_files(files),
                            suggest_tensor(name, *this)));
  }
  const CatalogTensor& tensor = found->second;
  const bool has_type = type_of_dtype(tensor.dtype) == type || tensor.dtype == dtype_of(type);
  if (has_type && tensor.whole == whole) return tensor;
  throw Error(fmt::format("tensor {} is {} of {} in {}, but {} of {} is wanted", quote(name),
                          name_lengths(tensor.whole), name_dtype(tensor.dtype),
                          name_files_of(tensor), name_lengths(whole), name_of(type)));
}

}  // namespace cohort::detail
