#include "checkpoint/safetensors.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <nlohmann/json.hpp>

#include "cohort/error.hpp"
#include "os/text.hpp"

namespace cohort::detail {
namespace {

static_assert(std::endian::native == std::endian::little, "the format is little-endian");

constexpr std::size_t length_bytes = sizeof(std::uint64_t);
// About two million tensors. Each array or object takes a hundred times its byte to parse.
constexpr std::ptrdiff_t bracket_limit = 10'000'000;

struct Dtype {
  std::string_view name;
  std::size_t bits;
  std::optional<DataType> type;
};

constexpr auto dtypes = std::to_array<Dtype>({
    {"BOOL", 8, DataType::boolean},     {"I8", 8, DataType::int8},
    {"U8", 8, DataType::uint8},         {"I16", 16, DataType::int16},
    {"U16", 16, DataType::uint16},      {"I32", 32, DataType::int32},
    {"U32", 32, DataType::uint32},      {"I64", 64, DataType::int64},
    {"U64", 64, DataType::uint64},      {"F16", 16, DataType::float16},
    {"BF16", 16, DataType::bfloat16},   {"F32", 32, DataType::float32},
    {"F64", 64, DataType::float64},     {"F8_E4M3", 8, DataType::byte},
    {"F8_E5M2", 8, DataType::byte},     {"F8_E8M0", 8, DataType::byte},
    {"F8_E4M3FNUZ", 8, DataType::byte}, {"F8_E5M2FNUZ", 8, DataType::byte},
    {"C64", 64, std::nullopt},          {"F6_E2M3", 6, std::nullopt},
    {"F6_E3M2", 6, std::nullopt},       {"F4", 4, std::nullopt},
});

Dtype find_dtype(std::string_view name) {
  const auto* found = std::ranges::find(dtypes, name, &Dtype::name);
  return found != dtypes.end() ? *found : Dtype{name, 0, std::nullopt};
}

// The helpers below take `what`, which names their value in an error.

[[noreturn]] void refuse_header(const std::string& what) {
  throw Error("has a damaged header: " + what + " is missing or not valid");
}

nlohmann::json parse_object(std::string_view text, const std::string& what) {
  if (std::ranges::count(text, '[') + std::ranges::count(text, '{') > bracket_limit) {
    throw Error(fmt::format("has more than {} arrays and objects in its header", bracket_limit));
  }
  nlohmann::json value = nlohmann::json::parse(text, nullptr, false);
  if (!value.is_object()) refuse_header(what);
  return value;
}

// Null unless `object` is one, and has the key.
const nlohmann::json& member_of(const nlohmann::json& object, std::string_view key) {
  static const nlohmann::json none;
  const auto found = object.find(key);
  return found != object.end() ? *found : none;
}

const std::string& as_text(const nlohmann::json& value, const std::string& what) {
  if (!value.is_string()) refuse_header(what);
  return value.get_ref<const std::string&>();
}

std::uint64_t as_count(const nlohmann::json& value, const std::string& what) {
  if (!value.is_number_unsigned()) refuse_header(what);
  return value.get<std::uint64_t>();
}

Lengths as_lengths(const nlohmann::json& value, const std::string& what) {
  if (!value.is_array() || value.size() > dimension_limit) refuse_header(what);
  Lengths lengths;
  for (const nlohmann::json& each : value) lengths.push_back(as_count(each, what));
  return lengths;
}

// The JSON object that an entry of the metadata holds as text, or null if there is no such entry.
nlohmann::json nested_object(const nlohmann::json& metadata, const std::string& key) {
  const nlohmann::json& text = member_of(metadata, key);
  return text.is_null() ? text : parse_object(as_text(text, key), key);
}

SaveMark parse_mark(const nlohmann::json& own) {
  const std::uint64_t version = as_count(member_of(own, "version"), "cohort's version");
  if (version > checkpoint_version) {
    throw Error(
        fmt::format("is in version {} of cohort's format, but this release reads up to {}; "
                    "load it with a later release",
                    version, checkpoint_version));
  }
  SaveMark mark{as_text(member_of(own, "save"), "the save's id"),
                as_count(member_of(own, "file"), "the file's number"),
                as_count(member_of(own, "files"), "the number of files")};
  if (mark.file == 0 || mark.file > mark.files) refuse_header("the file's number");
  return mark;
}

// The entry's position is still counted from the end of the header.
HeaderEntry parse_entry(const std::string& name, const nlohmann::json& fields,
                        const nlohmann::json& sharding, const nlohmann::json& own) {
  const std::string of_tensor = " of tensor " + quote(name);
  HeaderEntry entry{name, as_text(member_of(fields, "dtype"), "the type" + of_tensor),
                    Box::of(as_lengths(member_of(fields, "shape"), "the shape" + of_tensor))};
  const auto is_plain = [](unsigned char c) { return std::isalnum(c) != 0 || c == '_'; };
  if (entry.dtype.empty() || entry.dtype.size() > 32 || !std::ranges::all_of(entry.dtype, is_plain))
    refuse_header("the type" + of_tensor);
  if (!is_within_limits(entry.box.shape)) refuse_header("the shape" + of_tensor);

  const Lengths range = as_lengths(member_of(fields, "data_offsets"), "the place" + of_tensor);
  if (range.size() != 2 || range[0] > range[1]) refuse_header("the place" + of_tensor);
  entry.position = range[0];
  entry.bytes = range[1] - range[0];
  const std::size_t bits = bits_of_dtype(entry.dtype) * entry.box.volume();
  if (bits_of_dtype(entry.dtype) != 0 && (bits % 8 != 0 || bits / 8 != entry.bytes)) {
    throw Error(fmt::format("has {} bytes{}, which does not fit the shape {} of {}", entry.bytes,
                            of_tensor, name_lengths(entry.box.shape), name_dtype(entry.dtype)));
  }

  if (!sharding.is_null()) {
    const std::string what = "the origin" + of_tensor;
    entry.box.offsets = as_lengths(member_of(member_of(sharding, name), "saved_offsets"), what);
    if (!entry.box.lies_within(Lengths(entry.box.shape.size(), element_limit))) refuse_header(what);
  }
  if (!own.is_null()) {
    const std::string what = "the whole shape" + of_tensor;
    entry.whole = as_lengths(member_of(member_of(own, "shapes"), name), what);
    if (!is_within_limits(*entry.whole) || !entry.box.lies_within(*entry.whole))
      refuse_header(what);
  }
  return entry;
}

void place_entries(std::vector<HeaderEntry>& entries, std::uint64_t start,
                   std::uint64_t file_size) {
  std::ranges::sort(
      entries, {}, [](const HeaderEntry& entry) { return std::pair(entry.position, entry.bytes); });
  std::uint64_t end = start;
  for (HeaderEntry& entry : entries) {
    if (entry.position != end - start) refuse_header("the place of tensor " + quote(entry.name));
    if (entry.bytes > file_size - end) {
      throw Error(fmt::format("is cut short: it ends after {} bytes, within tensor {}", file_size,
                              quote(entry.name)));
    }
    entry.position = end;
    end += entry.bytes;
  }
  if (end == file_size) return;
  throw Error(fmt::format("has {} stray bytes after {}", file_size - end,
                          entries.empty() ? "its header" : "tensor " + quote(entries.back().name)));
}

}  // namespace

std::string_view dtype_of(DataType type) {
  if (type == DataType::byte) type = DataType::uint8;
  return std::ranges::find(dtypes, std::optional(type), &Dtype::type)->name;
}

std::optional<DataType> type_of_dtype(std::string_view dtype) { return find_dtype(dtype).type; }

std::string name_dtype(std::string_view dtype) {
  const DataType type = type_of_dtype(dtype).value_or(DataType::byte);
  return std::string(type != DataType::byte ? name_of(type) : dtype);
}

std::size_t bits_of_dtype(std::string_view dtype) { return find_dtype(dtype).bits; }

void require_storable_name(const std::string& name) try {
  if (name == "__metadata__") throw Error("tensor " + quote(name) + " needs another name");
  static_cast<void>(nlohmann::json(name).dump());
} catch (const nlohmann::json::type_error&) {
  throw Error("the name of tensor " + quote(name) + " is not UTF-8");
}

std::string format_header(const FileHeader& header) {
  nlohmann::json all;
  nlohmann::json sharding = nlohmann::json::object();
  nlohmann::json shapes = nlohmann::json::object();
  std::uint64_t end = 0;
  for (const HeaderEntry& entry : header.entries) {
    require_storable_name(entry.name);
    all[entry.name] = {{"dtype", entry.dtype},
                       {"shape", entry.box.shape},
                       {"data_offsets", {end, end + entry.bytes}}};
    end += entry.bytes;
    sharding[entry.name]["saved_offsets"] = entry.box.offsets;
    shapes[entry.name] = entry.whole.value_or(entry.box.shape);
  }
  nlohmann::json& metadata = all["__metadata__"];
  metadata["format"] = "pt";  // transformers refuses a file with other metadata and without this.
  if (header.mark) {
    metadata["DCP_SHARDING_INFO"] = sharding.dump();
    metadata["cohort"] = nlohmann::json{
        {"version", checkpoint_version},
        {"save", header.mark->id},
        {"file", header.mark->file},
        {"files", header.mark->files},
        {"shapes", shapes}}.dump();
  }
  std::string text = all.dump();
  text.append(-text.size() % length_bytes, ' ');  // This aligns the data.
  if (text.size() > header_limit) {
    throw Error(fmt::format("{} tensors need a header of {} bytes, but the limit is {}",
                            header.entries.size(), text.size(), header_limit));
  }
  const auto length = std::bit_cast<std::array<char, length_bytes>>(std::uint64_t{text.size()});
  return std::string(length.begin(), length.end()) + text;
}

std::size_t header_size(std::string_view start, std::uint64_t file_size) {
  std::uint64_t length = 0;
  if (start.size() >= length_bytes) std::memcpy(&length, start.data(), length_bytes);
  if (start.starts_with("version ")) {
    throw Error("is a pointer of Git LFS, without the data; fetch that with `git lfs pull`");
  }
  if (length > header_limit) {
    throw Error(fmt::format("is not a safetensors file, or has a header of more than {} bytes",
                            header_limit));
  }
  if (length + length_bytes > file_size) {
    throw Error(fmt::format("is cut short: it ends after {} bytes, within its header", file_size));
  }
  return length + length_bytes;
}

FileHeader parse_header(std::string_view bytes, std::uint64_t file_size) {
  const nlohmann::json all = parse_object(bytes.substr(length_bytes), "its JSON");
  const nlohmann::json& metadata = member_of(all, "__metadata__");
  const nlohmann::json own = nested_object(metadata, "cohort");
  FileHeader header;
  if (!own.is_null()) header.mark = parse_mark(own);
  const nlohmann::json sharding = nested_object(metadata, "DCP_SHARDING_INFO");
  for (auto each = all.begin(); each != all.end(); ++each) {
    if (each.key() == "__metadata__") continue;
    header.entries.push_back(parse_entry(each.key(), each.value(), sharding, own));
  }
  place_entries(header.entries, bytes.size(), file_size);
  return header;
}

}  // namespace cohort::detail
