#include "plugin/imports.hpp"

#include <link.h>

#include <cstring>
#include <fstream>

namespace cohort::detail {
namespace {

using Section = ElfW(Shdr);

class ElfFile {
 public:
  explicit ElfFile(const std::filesystem::path& path) {
    std::error_code error;
    const std::uintmax_t size = std::filesystem::file_size(path, error);
    if (error) return;
    size_ = size;
    stream_.open(path, std::ios::binary);
    const auto header = read<ElfW(Ehdr)>(0, sizeof(ElfW(Ehdr)));
    if (header.empty() || std::memcmp(header[0].e_ident, ELFMAG, SELFMAG) != 0) return;
    if (header[0].e_shentsize != sizeof(Section)) return;
    sections_ = read<Section>(header[0].e_shoff, header[0].e_shnum * sizeof(Section));
  }

  // The names of the entries in the section of one type. `name_of` gives an entry's offset in the
  // section's string table, or 0 to leave the entry out.
  template <class Entry, class NameOf>
  std::vector<std::string> names_in(std::uint32_t type, const NameOf& name_of) {
    std::vector<std::string> names;
    for (const Section& section : sections_) {
      if (section.sh_type != type || section.sh_link >= sections_.size()) continue;
      const Section& table = sections_[section.sh_link];
      std::vector<char> strings = read<char>(table.sh_offset, table.sh_size);
      strings.push_back('\0');
      for (const Entry& entry : read<Entry>(section.sh_offset, section.sh_size)) {
        const std::uint64_t offset = name_of(entry);
        if (offset != 0 && offset < strings.size()) names.emplace_back(&strings[offset]);
      }
    }
    return names;
  }

 private:
  // Empty unless the range lies within the file.
  template <class T>
  std::vector<T> read(std::uint64_t offset, std::uint64_t bytes) {
    if (offset > size_ || bytes > size_ - offset) return {};
    std::vector<T> items(bytes / sizeof(T));
    stream_.seekg(static_cast<std::streamoff>(offset));
    stream_.read(reinterpret_cast<char*>(items.data()),
                 static_cast<std::streamsize>(items.size() * sizeof(T)));
    if (!stream_) items.clear();
    return items;
  }

  std::ifstream stream_;
  std::uint64_t size_ = 0;
  std::vector<Section> sections_;
};

}  // namespace

Imports read_imports(const std::filesystem::path& file) {
  const auto needed = [](const ElfW(Dyn) & entry) {
    return entry.d_tag == DT_NEEDED ? entry.d_un.d_val : 0;
  };
  const auto undefined = [](const ElfW(Sym) & symbol) {
    return symbol.st_shndx == SHN_UNDEF ? symbol.st_name : 0;
  };
  ElfFile elf(file);
  return {elf.names_in<ElfW(Dyn)>(SHT_DYNAMIC, needed),
          elf.names_in<ElfW(Sym)>(SHT_DYNSYM, undefined)};
}

}  // namespace cohort::detail
