// Programs and job scripts name the settings and their variables, so none may go or be renamed.
#include <gmock/gmock.h>

#include <string>
#include <vector>

#include "settings/settings.hpp"

namespace cohort {
namespace {

TEST(Exports, TheSettingsMatchTheList) {
  // Add a new setting here, once its name is meant for good.
  const std::vector<std::string> released{
      "abort_timeout", "backend",         "bind",        "checks",
      "device_ids",    "force_fallbacks", "grace",       "host_backend",
      "init_method",   "interface",       "log",         "master_addr",
      "master_port",   "min_ranks",       "nnodes",      "node_rank",
      "node_timeout",  "nproc_per_node",  "plugin_path", "replace_ranks",
      "stall_warning", "startup_timeout", "stop_grace",  "summary",
      "timeout",       "token",           "trace"};
  EXPECT_THAT(detail::setting_names(), testing::UnorderedElementsAreArray(released));
  EXPECT_EQ(detail::variable_of("min_ranks"), "COHORT_MIN_RANKS");
}

}  // namespace
}  // namespace cohort
