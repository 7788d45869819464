#include "plugin/loader.hpp"

#include <dlfcn.h>
#include <fmt/format.h>

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <map>
#include <mutex>
#include <set>

#include "cohort/dist_model.hpp"
#include "cohort/error.hpp"
#include "os/text.hpp"
#include "plugin/shared_object.hpp"

namespace cohort::detail {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view file_prefix = "libcohort_";
constexpr std::string_view file_suffix = ".so";

struct Registry {
  std::mutex mutex;
  std::map<std::string, Backend> by_name{{"serial", {"serial", "", serial_plugin()}}};
  std::map<std::string, Backend> by_path;
  std::map<const cohort_accelerator*, cohort_accelerator> accelerators;
};

// Never destroyed: scopes may still end while the process exits.
Registry& registry() {
  static auto* const instance = new Registry;
  return *instance;
}

bool is_name(std::string_view text) {
  const auto allowed = [](unsigned char c) { return std::isalnum(c) != 0 || c == '_' || c == '-'; };
  return !text.empty() && text.size() <= 64 && std::ranges::all_of(text, allowed);
}

Backend adopt_table(const cohort_plugin* plugin, const std::string& path) {
  const auto refuse = [&](const std::string& problem) {
    return Error(fmt::format("the plugin {} {}", path.empty() ? "to register" : path, problem));
  };
  if (plugin == nullptr) throw refuse("has no table");
  if (plugin->abi != COHORT_PLUGIN_ABI) {
    throw refuse(
        fmt::format("was built for plugin ABI version {}, but this cohort has version {}; "
                    "rebuild it against this release",
                    plugin->abi, COHORT_PLUGIN_ABI));
  }
  cohort_plugin table{};
  std::memcpy(&table, plugin, std::min<std::size_t>(plugin->size, sizeof table));
  const std::pair<const char*, bool> mandatory[] = {
      {"name", table.name != nullptr},
      {"create", table.create != nullptr},
      {"get_rank", table.get_rank != nullptr},
      {"get_local_rank", table.get_local_rank != nullptr},
      {"get_world_size", table.get_world_size != nullptr},
      {"submit", table.submit != nullptr},
      {"finalize", table.finalize != nullptr},
      {"destroy", table.destroy != nullptr}};
  for (const auto& [entry, present] : mandatory) {
    if (!present) throw refuse(fmt::format("lacks the mandatory entry \"{}\"", entry));
  }
  if (!is_name(table.name) || std::string_view(table.name) == "auto") {
    throw refuse("has the unusable name " + quote(table.name));
  }
  return {table.name, path, table};
}

// Replaces the plugin's table by a lasting copy of this release's size. Returns what is wrong with
// it, or nothing.
std::string adopt_accelerator(const cohort_accelerator*& given) {
  cohort_accelerator table{};
  std::memcpy(&table, given, std::min<std::size_t>(given->size, sizeof table));
  table.size = sizeof table;
  const std::pair<const char*, bool> mandatory[] = {
      {"name", table.name != nullptr},     {"count", table.count != nullptr},
      {"create", table.create != nullptr}, {"destroy", table.destroy != nullptr},
      {"copy", table.copy != nullptr},     {"record", table.record != nullptr},
      {"order", table.order != nullptr},   {"test", table.test != nullptr}};
  for (const auto& [entry, present] : mandatory) {
    if (!present) return fmt::format("its accelerator lacks the mandatory entry \"{}\"", entry);
  }
  if (table.memory < COHORT_MEMORY_CUDA || table.memory > COHORT_MEMORY_LAST_OWN) {
    return fmt::format("its accelerator's kind of memory is {}, but must be from {} to {}",
                       table.memory, int{COHORT_MEMORY_FIRST_OWN}, int{COHORT_MEMORY_LAST_OWN});
  }
  const std::lock_guard lock(registry().mutex);
  given = &registry().accelerators.try_emplace(given, table).first->second;
  return {};
}

Backend open_file(const fs::path& file) {
  const std::string path = file.lexically_normal();
  void* library = open_shared_object(path, "the plugin");
  void* entry = ::dlsym(library, "cohort_plugin_entry");
  if (entry == nullptr) {
    throw Error(
        fmt::format("{} is not a cohort plugin: it does not export cohort_plugin_entry; "
                    "is COHORT_EXPORT_BACKEND missing?",
                    path));
  }
  Backend backend = adopt_table(reinterpret_cast<decltype(&cohort_plugin_entry)>(entry)(), path);
  const std::lock_guard lock(registry().mutex);
  registry().by_path[path] = backend;
  return backend;
}

// An empty entry in the path does not mean the working directory.
std::vector<fs::path> search_path(const Settings& settings) {
  std::vector<fs::path> folders;
  for (const std::string& listed : split(settings.plugin_path.value_or(""), ':')) {
    for (fs::path& folder : resolve_path(listed)) folders.push_back(std::move(folder));
  }
  folders.push_back(library_folder());
  return folders;
}

[[noreturn]] void refuse_name(const std::string& name, const std::vector<std::string>& tried,
                              const Settings& settings) {
  const std::vector<std::string> known = backend_names(settings);
  std::vector<std::string> candidates = known;
  candidates.emplace_back("auto");
  // A bundled plugin that is not installed is still the likeliest thing to have been meant.
  for (const char* bundled : {"gloo", "horovod", "mpi", "nccl", "shm"}) {
    if (name != bundled) candidates.emplace_back(bundled);
  }
  throw Error(
      fmt::format("no backend named {}{}\n  found: {}\n  tried: {}", quote(name),
                  suggest(name, candidates), join(known, ", "),
                  tried.empty() ? "nothing, since that cannot be a name" : join(tried, ", ")));
}

}  // namespace

std::vector<std::string> backend_names(const Settings& settings) {
  std::set<std::string> names;
  for (const fs::path& folder : search_path(settings)) {
    std::error_code ignored;
    for (const auto& entry : fs::directory_iterator(folder, ignored)) {
      const std::string stem = entry.path().stem();
      if (stem.starts_with(file_prefix) && entry.path().extension() == file_suffix) {
        names.insert(stem.substr(file_prefix.size()));
      }
    }
  }
  const std::lock_guard lock(registry().mutex);
  for (const auto& [name, backend] : registry().by_name) names.insert(name);
  return {names.begin(), names.end()};
}

Backend find_backend(const std::string& name, const Settings& settings) {
  if (const std::lock_guard lock(registry().mutex); registry().by_name.contains(name)) {
    return registry().by_name.at(name);
  }
  std::error_code ignored;
  if (name.find('/') != std::string::npos) {
    for (const fs::path& file : resolve_path(name)) {
      if (fs::exists(file, ignored)) return open_file(file);
    }
    throw Error("there is no plugin at " + quote(name));
  }
  std::vector<std::string> tried;
  if (!is_name(name)) refuse_name(name, tried, settings);
  for (const fs::path& folder : search_path(settings)) {
    const fs::path file = folder / fmt::format("{}{}{}", file_prefix, name, file_suffix);
    tried.push_back(file);
    if (!fs::exists(file, ignored)) continue;
    Backend backend = open_file(file);
    if (backend.name == name) return backend;
    throw Error(fmt::format("the plugin {} calls itself {}; its name must match its file's",
                            backend.path, quote(backend.name)));
  }
  for (const std::string& known : backend_names(settings)) {
    if (known != name && lowercase(known) == lowercase(name)) return find_backend(known, settings);
  }
  refuse_name(name, tried, settings);
}

std::string probe(Backend& backend) {
  backend.facts = {};
  backend.facts.size = sizeof backend.facts;
  cohort_text error{};
  if (backend.table.probe != nullptr && backend.table.probe(&backend.facts, &error) != 0)
    return error.text[0] != '\0' ? error.text : "its probe failed";
  return backend.facts.accelerator != nullptr ? adopt_accelerator(backend.facts.accelerator) : "";
}

std::vector<std::string> Backend::setting_names() const {
  std::vector<std::string> names = split(facts.settings != nullptr ? facts.settings : "", ' ');
  for (const Backend& part : parts) {
    for (std::string& name : part.setting_names()) names.push_back(std::move(name));
  }
  return names;
}

Backend load_backend(const std::string& name, const Settings& settings) {
  Backend backend = find_backend(name, settings);
  if (const std::string problem = probe(backend); !problem.empty()) {
    throw Error(fmt::format("the backend {} cannot run here: {}", quote(backend.name), problem));
  }
  return backend;
}

std::vector<Backend> automatic_backends(const Settings& settings) {
  std::vector<Backend> backends;
  for (const std::string& name : backend_names(settings)) {
    try {
      Backend backend = load_backend(name, settings);
      if (backend.facts.priority > 0) backends.push_back(std::move(backend));
    } catch (const Error&) {
      settings.log.debug("auto passes over a backend: " + text_of(std::current_exception()));
    }
  }
  std::ranges::sort(backends, [](const Backend& a, const Backend& b) {
    return std::tie(b.facts.priority, a.name) < std::tie(a.facts.priority, b.name);
  });
  return backends;
}

std::vector<Backend> loaded_backends() {
  std::vector<Backend> backends;
  {
    const std::lock_guard lock(registry().mutex);
    for (const auto* loaded : {&registry().by_name, &registry().by_path}) {
      for (const auto& [key, backend] : *loaded) backends.push_back(backend);
    }
  }
  std::vector<Backend> runnable;
  for (Backend& backend : backends) {
    if (probe(backend).empty()) runnable.push_back(std::move(backend));
  }
  return runnable;
}

}  // namespace cohort::detail

int cohort_register_plugin(const cohort_plugin* plugin, cohort_text* error) {
  using namespace cohort::detail;
  cohort_text unread;
  return guarded(error != nullptr ? error : &unread, [&] {
    const Backend backend = adopt_table(plugin, "");
    const std::lock_guard lock(registry().mutex);
    registry().by_name[backend.name] = backend;
  });
}
