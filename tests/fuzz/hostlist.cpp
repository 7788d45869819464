// The input is a Slurm host list, and also a list of task counts.
#include "launch/hostlist.hpp"

#include "cohort/error.hpp"
#include "fuzz.hpp"
#include "os/text.hpp"
#include "settings/settings.hpp"

using namespace cohort::detail;

void fuzz(std::string_view input) {
  const auto names_the_variable = [](const cohort::Error& error) {
    require(std::string_view(error.what()).starts_with("cohort: LIST is"),
            "an error names its cause");
  };
  std::vector<std::string> hosts;
  try {
    hosts = expand_hostlist("LIST", input);
  } catch (const cohort::Error& error) {
    names_the_variable(error);
  }
  require(hosts.size() <= rank_limit, "the hosts are limited");
  for (const std::string& host : hosts) require(!host.empty() && host.size() <= 255, "a name fits");
  if (hosts.size() < 100) {
    require(expand_hostlist("LIST", join(hosts, ",")) == hosts,
            "an expanded list is its own expansion");
  }
  try {
    const std::vector<int> counts = expand_counts("LIST", input);
    require(!counts.empty() && counts.size() <= rank_limit, "the counts are limited");
    for (const int count : counts) require(count >= 0, "no count is negative");
  } catch (const cohort::Error& error) {
    names_the_variable(error);
  }
}
