// The options and COHORT_* variables of one scope, parsed once. settings.cpp holds the table.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "cohort/options.hpp"
#include "os/environment.hpp"
#include "os/printing.hpp"

namespace cohort::detail {

/// The most ranks in a job.
inline constexpr int rank_limit = 65536;

/// What each worker of a spawn or of `cohort run` is confined to.
enum class Bind { none, cores, numa };

struct Settings {
  std::optional<int> nproc_per_node;
  std::optional<int> nnodes;
  std::optional<int> node_rank;
  std::optional<std::string> master_addr;
  std::optional<int> master_port;
  std::optional<std::string> init_method;
  std::optional<int> min_ranks;  ///< Makes the job elastic.
  int replace_ranks = 0;
  Seconds timeout{1800};
  Seconds startup_timeout{1800};  ///< Follows `timeout` unless it is set.
  Seconds node_timeout{60};
  Seconds stall_warning{60};
  Seconds grace{2};
  Seconds stop_grace{30};
  Seconds abort_timeout{30};
  bool checks = true;
  bool force_fallbacks = false;
  std::optional<std::string> backend;
  std::optional<std::string> host_backend;
  std::vector<int> device_ids;  ///< One for all ranks, or one for each local rank.
  Bind bind = Bind::none;
  std::optional<std::string> plugin_path;
  std::optional<std::string> interface;
  std::optional<std::string> token;
  std::optional<std::string> trace;
  bool summary = false;
  Log log;

  /// What was set, by name, as text. It includes the options that only a backend can know.
  std::map<std::string, std::string> given;

  /// The device that the user has chosen for a local rank. Throws `Error` if the list is too short.
  [[nodiscard]] std::optional<int> device_of(int local_rank) const;
};

/// An option wins over its variable. Throws an `Error` that names a bad or contradictory value.
Settings resolve_settings(const Options& options, const Environment& environment);

/// A positive time, such as "90" or "500ms". Otherwise it throws an `Error` that names `source`.
Seconds parse_time(const std::string& source, const std::string& text);

/// The values of a backend's own settings. Throws if an option is neither core's nor one of
/// `names`.
std::map<std::string, std::string> backend_settings(const Settings& settings,
                                                    const std::vector<std::string>& names,
                                                    const Environment& environment);

/// The names of all of core's settings.
std::vector<std::string> setting_names();

/// "COHORT_NODE_RANK" for "node_rank".
std::string variable_of(const std::string& setting);

/// Whether Kubernetes made the variable. For a service named x, it gives every pod X_SERVICE_HOST,
/// X_PORT=tcp://ADDRESS:PORT and more of the kind.
bool describes_a_service(const std::string& variable, const Environment& environment);

/// Maps each COHORT_* variable that looks like a misspelt setting to a hint, as in "; did you mean
/// X?". The others may be the user's or a plugin's own, and are left out.
std::map<std::string, std::string> misspelt_variables(const Environment& environment);

}  // namespace cohort::detail
