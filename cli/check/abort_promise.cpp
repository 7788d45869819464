#include "check/abort_promise.hpp"

#include <dlfcn.h>
#include <link.h>

#include <algorithm>
#include <cstddef>
#include <vector>

#include "cohort/plugin.h"
#include "os/text.hpp"

namespace cohort::check {
namespace {

std::vector<const cohort_plugin*> loaded_plugins() {
  std::vector<std::string> files;
  const auto list = [](dl_phdr_info* object, std::size_t /*size*/, void* names) {
    static_cast<std::vector<std::string>*>(names)->emplace_back(object->dlpi_name);
    return 0;
  };
  ::dl_iterate_phdr(list, &files);
  std::vector<const cohort_plugin*> tables;
  for (const std::string& file : files) {
    void* object = ::dlopen(file.c_str(), RTLD_LAZY | RTLD_NOLOAD);
    if (object == nullptr) continue;
    if (void* entry = ::dlsym(object, "cohort_plugin_entry")) {
      const cohort_plugin* table = reinterpret_cast<decltype(&cohort_plugin_entry)>(entry)();
      // Core also keeps the plugins loaded that it has refused.
      const bool is_valid = table != nullptr && table->size >= offsetof(cohort_plugin, probe) &&
                            table->abi == COHORT_PLUGIN_ABI && table->name != nullptr;
      if (is_valid) tables.push_back(table);
    }
    ::dlclose(object);
  }
  return tables;
}

AbortPromise promise_in(const cohort_plugin& table) {
  cohort_facts facts{};
  facts.size = sizeof facts;
  cohort_text ignored{};
  if (table.size > offsetof(cohort_plugin, probe) && table.probe != nullptr)
    table.probe(&facts, &ignored);
  if ((facts.flags & COHORT_OWN_WORLD) != 0) return AbortPromise::whole_jobs;
  if (table.size <= offsetof(cohort_plugin, abort) || table.abort == nullptr)
    return AbortPromise::none;
  return table.size > offsetof(cohort_plugin, submit_batch) ? AbortPromise::ends_calls
                                                            : AbortPromise::unknown;
}

}  // namespace

AbortPromise abort_promise_of(const std::string& backend) {
  const std::vector<std::string> parts = detail::split(backend, '+');
  AbortPromise weakest = AbortPromise::ends_calls;
  for (const cohort_plugin* table : loaded_plugins()) {
    if (std::ranges::count(parts, std::string(table->name)) != 0)
      weakest = std::max(weakest, promise_in(*table));
  }
  return weakest;
}

}  // namespace cohort::check
