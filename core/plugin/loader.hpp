// Finds backends by name and loads them.
#pragma once

#include <string>
#include <vector>

#include "cohort/plugin.h"
#include "plugin/folders.hpp"
#include "settings/settings.hpp"

namespace cohort::detail {

/// A loaded plugin that can run here. Plugins are never unloaded.
struct Backend {
  std::string name;
  std::string path;
  cohort_plugin table{};  ///< A copy, cut or zero-filled to this release's size.
  cohort_facts facts{};
  std::vector<Backend> parts{};  ///< Of a composed backend.

  [[nodiscard]] bool has(cohort_backend_flag flag) const { return (facts.flags & flag) != 0; }
  [[nodiscard]] std::vector<std::string> setting_names() const;
};

/// `name` may be a plugin's path. Throws an `Error` that says where it looked, or why the backend
/// cannot be used.
Backend load_backend(const std::string& name, const Settings& settings);

/// What "auto" may choose from, best first.
std::vector<Backend> automatic_backends(const Settings& settings);

/// The plugins that this process has loaded so far and that can run, with their current facts.
std::vector<Backend> loaded_backends();

/// The world of one.
cohort_plugin serial_plugin();

}  // namespace cohort::detail
