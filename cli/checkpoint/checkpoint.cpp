#include "checkpoint/checkpoint.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <memory>

#include "checkpoint/reader.hpp"
#include "checkpoint/safetensors.hpp"
#include "os/environment.hpp"
#include "os/output_file.hpp"
#include "os/printing.hpp"
#include "os/text.hpp"

namespace cohort::cli {
namespace {

using namespace detail;

struct CheckpointArguments {
  std::string path;
  std::optional<std::string> merged;
  std::string prefix;
};

using Tensors = std::map<std::string, CatalogTensor>;

std::uint64_t bytes_of(const CatalogTensor& tensor) {
  std::uint64_t bytes = 0;
  for (const CatalogPiece& piece : tensor.pieces) bytes += piece.bytes;
  return bytes;
}

// Those whose names start with the prefix, without it.
Tensors select_tensors(const Tensors& all, std::string prefix) {
  if (!prefix.empty() && !prefix.ends_with('.')) prefix += '.';
  Tensors selected;
  for (const auto& [name, tensor] : all) {
    if (name.starts_with(prefix)) selected.emplace(name.substr(prefix.size()), tensor);
  }
  if (selected.empty() && !prefix.empty())
    throw Error(fmt::format("no tensor's name starts with {}", quote(prefix)));
  return selected;
}

void list_tensors(const Tensors& tensors) {
  const auto shown = [](const std::string& name) {
    const auto is_blank = [](unsigned char c) { return c <= ' ' || c == 0x7F; };
    return name.empty() || std::ranges::any_of(name, is_blank) ? quote(name) : name;
  };
  std::size_t width = 0;
  for (const auto& entry : tensors) width = std::max(width, shown(entry.first).size());
  for (const auto& [name, tensor] : tensors) {
    fmt::print("{:{}}  {:8}  {:20}  {} piece{}\n", shown(name), std::min<std::size_t>(width, 80),
               name_dtype(tensor.dtype), name_lengths(tensor.whole), tensor.pieces.size(),
               tensor.pieces.size() == 1 ? "" : "s");
  }
}

void write_tensor(std::ostream& out, const std::string& name, CatalogTensor tensor,
                  PieceReader& reader) {
  std::size_t width = bits_of_dtype(tensor.dtype) / 8;
  if (tensor.pieces.size() == 1) {
    // As plain bytes, even types that are unknown or narrower than a byte can be copied.
    width = 1;
    tensor.whole = {tensor.pieces[0].bytes};
    tensor.pieces[0].box = Box::of(tensor.whole);
  } else if (width == 0) {
    throw Error(fmt::format("the pieces of tensor {} cannot be joined, since its type is {}",
                            quote(name), tensor.dtype));
  }
  std::vector<std::byte> chunk;
  for_each_chunk(Box::of(tensor.whole), (4 << 20) / width, [&](const Box& box) {
    chunk.resize(box.volume() * width);
    if (out) reader.read(name, tensor.pieces, width, box, chunk.data());
    out.write(reinterpret_cast<const char*>(chunk.data()), std::ssize(chunk));
  });
}

void merge_tensors(const Tensors& tensors, const std::filesystem::path& file,
                   const std::filesystem::path& source) try {
  std::error_code ignored;
  if (std::filesystem::equivalent(std::filesystem::absolute(file).parent_path(), source, ignored) ||
      std::filesystem::equivalent(file, source, ignored)) {
    throw Error("readers would take it for a part of the checkpoint; put it in another folder");
  }
  FileHeader header;
  for (const auto& [name, tensor] : tensors) {
    header.entries.push_back({name, tensor.dtype, Box::of(tensor.whole), {}, bytes_of(tensor)});
  }
  // With the widest types first, every element is aligned in the file.
  std::ranges::sort(header.entries, std::greater(),
                    [](const HeaderEntry& entry) { return bits_of_dtype(entry.dtype); });
  replace_file(file, [&](std::ostream& out) {
    out << format_header(header);
    PieceReader reader;
    for (const HeaderEntry& entry : header.entries)
      write_tensor(out, entry.name, tensors.at(entry.name), reader);
  });
} catch (const Error&) {
  throw Error(
      fmt::format("cannot write {}: {}", quote(file.native()), text_of(std::current_exception())));
}

int show_or_merge(const CheckpointArguments& arguments) {
  const std::filesystem::path path = expand_home(arguments.path);
  Catalog catalog;
  try {
    catalog = Catalog::read(path);
  } catch (const Error&) {
    throw Error(
        fmt::format("cannot load {}: {}", quote(path.native()), text_of(std::current_exception())));
  }
  const Tensors tensors = select_tensors(catalog.tensors, arguments.prefix);
  if (arguments.merged) {
    merge_tensors(tensors, expand_home(*arguments.merged), path);
  } else {
    list_tensors(tensors);
  }
  std::uint64_t bytes = 0;
  for (const auto& entry : tensors) bytes += bytes_of(entry.second);
  fmt::print("tensors: {}, bytes: {}, files: {}\n", tensors.size(), bytes,
             arguments.merged ? 1 : catalog.files.size());
  if (const auto lost = find_lost_output()) throw Error("cannot write to " + *lost);
  return 0;
}

}  // namespace

Command checkpoint_command() {
  const auto arguments = std::make_shared<CheckpointArguments>();
  return {"checkpoint",
          "Check and list a sharded checkpoint, or merge it into one file",
          {{"path", &arguments->path, "A folder of safetensors files, or one such file", true},
           {"--merge", &arguments->merged, "Write the whole tensors to this safetensors file"},
           {"--prefix", &arguments->prefix,
            "Take only the tensors below this name, such as model, and drop it from theirs"}},
          [arguments] { return show_or_merge(*arguments); }};
}

}  // namespace cohort::cli
