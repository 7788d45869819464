// Finds backends by name and loads them.
#pragma once

#include <string>
#include <vector>

#include "cohort/plugin.h"
#include "plugin/folders.hpp"
#include "settings/settings.hpp"

namespace cohort::detail {

/// A loaded plugin. Plugins are never unloaded.
struct Backend {
  std::string name;
  std::string path;
  cohort_plugin table{};         ///< A copy, cut or zero-filled to this release's size.
  cohort_facts facts{};          ///< Its accelerator is such a copy too.
  std::vector<Backend> parts{};  ///< Of a composed backend.

  [[nodiscard]] bool has(cohort_backend_flag flag) const { return (facts.flags & flag) != 0; }
  [[nodiscard]] std::vector<std::string> setting_names() const;
};

/// The names of the registered backends and of the plugins on the search path, sorted.
std::vector<std::string> backend_names(const Settings& settings);

/// Loads a plugin by its name or path. Throws an `Error` that says where it looked.
Backend find_backend(const std::string& name, const Settings& settings);

/// Fills in the backend's facts. Returns why it cannot run here, or nothing.
std::string probe(Backend& backend);

/// `find_backend` and `probe`. It also throws if the backend cannot run.
Backend load_backend(const std::string& name, const Settings& settings);

/// What "auto" may choose from, best first.
std::vector<Backend> automatic_backends(const Settings& settings);

/// The plugins that this process has loaded so far and that can run, with their current facts.
std::vector<Backend> loaded_backends();

/// The built-in backend for a world of one.
cohort_plugin serial_plugin();

/// The built-in backend on the control plane's store. It cannot be chosen by name.
cohort_plugin store_plugin();

}  // namespace cohort::detail
