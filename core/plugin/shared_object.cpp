#include "plugin/shared_object.hpp"

#include <dlfcn.h>
#include <fmt/format.h>

#include <algorithm>
#include <cctype>
#include <csignal>
#include <iostream>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>

#include "cohort/detail/limits.hpp"
#include "cohort/error.hpp"
#include "plugin/folders.hpp"
#include "plugin/imports.hpp"

namespace cohort::detail {
namespace {

namespace fs = std::filesystem;

struct CloseLibrary {
  void operator()(void* handle) const noexcept { ::dlclose(handle); }
};
using Library = std::unique_ptr<void, CloseLibrary>;

// Null unless the process has that library already.
Library find_loaded(const std::string& name) {
  return Library(::dlopen(name.c_str(), RTLD_LAZY | RTLD_NOLOAD));
}

// Whether a mangled name is in a C++ namespace or class other than std and cohort. Other symbols
// are replaced on purpose: malloc and operator new by allocators, MPI's functions by profilers.
bool belongs_to_a_cxx_library(std::string_view symbol) {
  if (!symbol.starts_with("_ZN")) return false;
  symbol.remove_prefix(symbol.starts_with("_ZNK") ? 4 : 3);
  return !symbol.empty() && std::isdigit(static_cast<unsigned char>(symbol[0])) != 0 &&
         !symbol.starts_with("6cohort");
}

// The file that holds a second copy of a C++ library that a shared object needs, as libtorch holds
// one of Gloo. The dynamic loader would prefer that copy, whose classes may have another layout.
std::optional<std::string> find_second_copy(const Imports& imports) {
  std::vector<Library> libraries;
  for (const std::string& symbol : imports.symbols) {
    if (!belongs_to_a_cxx_library(symbol)) continue;
    const void* const preferred = ::dlsym(RTLD_DEFAULT, symbol.c_str());
    if (preferred == nullptr) continue;
    if (libraries.empty()) {
      for (const std::string& name : imports.libraries) libraries.push_back(find_loaded(name));
    }
    bool is_own = false;
    bool may_have_another = false;
    for (const Library& library : libraries) {
      const void* const own = library ? ::dlsym(library.get(), symbol.c_str()) : nullptr;
      is_own |= own == preferred;
      may_have_another |= !library || own != nullptr;
    }
    Dl_info holder{};
    if (!is_own && may_have_another && ::dladdr(preferred, &holder) != 0) return holder.dli_fname;
  }
  return std::nullopt;
}

// Writes to a stream, not to its buffer, because the program may replace the buffer.
template <class Char>
class ForwardingBuffer final : public std::basic_streambuf<Char> {
 public:
  explicit ForwardingBuffer(std::basic_ostream<Char>& target) : target_(target) {}

 private:
  using Traits = std::char_traits<Char>;

  std::streamsize xsputn(const Char* text, std::streamsize count) override {
    target_.write(text, count);
    return count;
  }
  Traits::int_type overflow(Traits::int_type letter) override {
    if (letter != Traits::eof()) target_.put(Traits::to_char_type(letter));
    return Traits::not_eof(letter);
  }
  int sync() override {
    target_.flush();
    return 0;
  }

  std::basic_ostream<Char>& target_;
};

// Like the standard streams themselves, these objects are never destroyed.
template <class Char>
void construct_if_shadowed(void* runtime, const char* symbol, std::basic_ostream<Char>& stream) {
  void* const original = ::dlsym(runtime, symbol);
  if (original == nullptr || original == &stream) return;
  // Otherwise libcohort was built on another C++ runtime than the program.
  if (::dlsym(RTLD_DEFAULT, symbol) != &stream) return;
  new (original) std::basic_ostream<Char>(new ForwardingBuffer<Char>(stream));
}

// A program that names `std::cout` usually holds that object itself, by a copy relocation, and the
// one in libstdc++ is then never constructed. RTLD_DEEPBIND binds a library to the latter. This
// constructs each such output stream, so that it writes to the program's.
void construct_shadowed_streams() {
  static std::once_flag once;
  std::call_once(once, [] {
    void* const runtime = ::dlopen("libstdc++.so.6", RTLD_LAZY | RTLD_NOLOAD);
    if (runtime == nullptr) return;
    construct_if_shadowed(runtime, "_ZSt4cout", std::cout);
    construct_if_shadowed(runtime, "_ZSt4cerr", std::cerr);
    construct_if_shadowed(runtime, "_ZSt4clog", std::clog);
    construct_if_shadowed(runtime, "_ZSt5wcout", std::wcout);
    construct_if_shadowed(runtime, "_ZSt5wcerr", std::wcerr);
    construct_if_shadowed(runtime, "_ZSt5wclog", std::wclog);
  });
}

// The program's rpath, LD_LIBRARY_PATH and the system's folders, in the dynamic loader's order.
std::vector<fs::path> library_search_path() {
  const Library program(::dlopen(nullptr, RTLD_LAZY));
  Dl_serinfo sizes{};
  if (!program || ::dlinfo(program.get(), RTLD_DI_SERINFOSIZE, &sizes) != 0) return {};
  std::vector<Dl_serinfo> storage((sizes.dls_size / sizeof sizes) + 1, sizes);
  if (::dlinfo(program.get(), RTLD_DI_SERINFO, storage.data()) != 0) return {};
  const Dl_serpath* const entries = storage[0].dls_serpath;
  std::vector<fs::path> folders(sizes.dls_cnt);
  for (std::size_t i = 0; i < folders.size(); ++i) folders[i] = entries[i].dls_name;
  return folders;
}

// The dynamic loader takes a relative folder of its search path from the working directory. This
// loads the libraries that it would have found there before the program changed directory.
void preload_from_starting_folder(const Imports& imports, int flags, std::set<std::string>& seen) {
  std::error_code ignored;
  if (starting_folder().empty() || starting_folder() == fs::current_path(ignored)) return;
  const std::vector<fs::path> folders = library_search_path();
  for (const std::string& name : imports.libraries) {
    if (!seen.insert(name).second || find_loaded(name)) continue;
    const auto folder = std::ranges::find_if(folders, [&](const fs::path& each) {
      return fs::exists(starting_folder() / each / name, ignored);
    });
    if (folder == folders.end()) continue;
    const fs::path file = starting_folder() / *folder / name;
    preload_from_starting_folder(read_imports(file), flags, seen);
    // If this fails, loading the object that needs the library reports it.
    if (!fs::exists(*folder / name, ignored)) ::dlopen(file.c_str(), flags);
  }
}

// While it lives, nothing takes over the signals that ask a process to end. UCX, which many MPIs
// link, takes SIGHUP as it is loaded, even if "auto" then chooses another backend.
class KeptSignals {
 public:
  KeptSignals() {
    for (auto& [signal, action] : kept_) ::sigaction(signal, nullptr, &action);
  }
  KeptSignals(const KeptSignals&) = delete;
  KeptSignals& operator=(const KeptSignals&) = delete;
  ~KeptSignals() {
    for (const auto& [signal, action] : kept_) ::sigaction(signal, &action, nullptr);
  }

 private:
  std::map<int, struct sigaction> kept_{{SIGHUP, {}}, {SIGINT, {}}, {SIGQUIT, {}}, {SIGTERM, {}}};
};

// The dynamic loader tells why it failed only in words, and sets no errno.
std::string with_remedy(const std::string& reason) {
  const auto says = [&](const std::string& words) { return reason.find(words) != reason.npos; };
  std::string remedy;
  if (says(std::generic_category().message(EMFILE))) {
    remedy = name_limit(EMFILE);
  } else if (says("failed to map") || says("cannot map") || says("annot allocate")) {
    remedy = name_memory_limit();
  } else if (says("cannot open shared object")) {
    remedy = "install that dependency, or add its folder to LD_LIBRARY_PATH";
  }
  return remedy.empty() ? reason : reason + "; " + remedy;
}

}  // namespace

void* open_shared_object(const fs::path& file, std::string_view what) {
  // An object that is loaded already has been bound for good.
  if (Library loaded = find_loaded(file)) return loaded.release();
  const auto refuse = [&](const std::string& cause) {
    return Error(fmt::format("cannot load {} {}: {}", what, file.native(), cause));
  };
  const Imports imports = read_imports(file);
  int flags = RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE;
  // RTLD_DEEPBIND puts the object's own libraries first. It is used only where it must be, since it
  // also hides the program's malloc and operator new from them.
  if (const std::optional<std::string> holder = find_second_copy(imports)) {
    // AddressSanitizer and ThreadSanitizer end the process if dlopen is given RTLD_DEEPBIND.
    if (::dlsym(RTLD_DEFAULT, "__interceptor_dlopen") != nullptr) {
      throw refuse(*holder +
                   " holds a second copy of a library that it needs, and the sanitizer forbids "
                   "keeping the two apart; link that library into it statically");
    }
    construct_shadowed_streams();
    flags |= RTLD_DEEPBIND;
  }
  const KeptSignals kept;
  std::set<std::string> seen;
  preload_from_starting_folder(imports, flags, seen);
  void* const handle = ::dlopen(file.c_str(), flags);
  if (handle == nullptr) throw refuse(with_remedy(::dlerror()));
  return handle;
}

}  // namespace cohort::detail
