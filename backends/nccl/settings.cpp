// Reads the nccl backend's settings, and compares them between the ranks.
#include "backends/nccl/settings.hpp"

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>
#include <limits>
#include <sstream>
#include <stdexcept>
#include <utility>

#include "backends/nccl/library.hpp"

namespace cohort::nccl {
namespace {

// NCCL gives each channel one thread block, which it calls a CTA.
int most_ctas() { return loaded_version() < NCCL_VERSION(2, 25, 0) ? 32 : 64; }

std::string lower_case(std::string text) {
  for (char& c : text) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return text;
}

std::runtime_error bad_value(const std::string& name, const std::string& value,
                             const std::string& expected) {
  return std::runtime_error("the setting " + name + " is \"" + value + "\", but must be " +
                            expected);
}

std::optional<int> read_number(const Host& host, const std::string& name, int least, int most) {
  const std::optional<std::string> text = host.setting(name);
  if (!text) return std::nullopt;
  int value = 0;
  const char* end = text->data() + text->size();
  const auto [stop, error] = std::from_chars(text->data(), end, value);
  if (error == std::errc{} && stop == end && value >= least && value <= most) return value;
  throw bad_value(name, *text,
                  "a whole number from " + std::to_string(least) + " to " + std::to_string(most));
}

bool read_switch(const Host& host, const std::string& name, bool otherwise) {
  const std::optional<std::string> text = host.setting(name);
  if (!text) return otherwise;
  const std::string word = lower_case(*text);
  if (word == "on" || word == "1" || word == "true" || word == "yes") return true;
  if (word == "off" || word == "0" || word == "false" || word == "no") return false;
  throw bad_value(name, *text, "on or off");
}

// NCCL would silently ignore a field that it does not know.
void require_version(const std::string& name, int needed) {
  const std::string problem = "the setting " + name + " needs " + name_of_version(needed);
  if (const int loaded = loaded_version(); loaded < needed) {
    throw std::runtime_error(problem + ", but this process has loaded " + name_of_version(loaded));
  }
  if (NCCL_VERSION_CODE < needed) {
    throw std::runtime_error(problem + ", but cohort was built against " +
                             name_of_version(NCCL_VERSION_CODE));
  }
}

std::string text_of(std::optional<int> value) { return value ? std::to_string(*value) : "unset"; }

using NamedValues = std::array<std::pair<const char*, std::string>, 4>;

// NCCL does not compare these, and would hang or fail obscurely if they differed.
void compare_with_rank_0(const Host& host, const NamedValues& values) {
  if (host.rank() == 0) {
    std::string lines;
    for (const auto& [name, value] : values) lines += value + '\n';
    return host.store_set("settings", lines);
  }
  std::istringstream lines(host.store_get("settings"));
  for (const auto& [name, value] : values) {
    std::string theirs;
    std::getline(lines, theirs);
    if (theirs == value) continue;
    throw std::runtime_error("the setting " + std::string(name) + " is " + theirs +
                             " on rank 0, but " + value + " on rank " +
                             std::to_string(host.rank()) + "; give all ranks the same value");
  }
}

}  // namespace

Settings::Settings(const Host& host)
    : min_ctas_(read_number(host, "nccl_min_ctas", 1, most_ctas())),
      max_ctas_(read_number(host, "nccl_max_ctas", 1, most_ctas())),
      cga_cluster_size_(read_number(host, "nccl_cga_cluster_size", 0, 8)),
      traffic_class_(read_number(host, "nccl_traffic_class", 0, std::numeric_limits<int>::max())),
      net_(host.setting("nccl_net")),
      groups_share_(read_switch(host, "nccl_split_share", true)) {
  if (min_ctas_ && max_ctas_ && *min_ctas_ > *max_ctas_) {
    throw bad_value("nccl_min_ctas", text_of(min_ctas_),
                    "at most nccl_max_ctas, which is " + text_of(max_ctas_));
  }
  const auto is_control = [](unsigned char c) { return std::iscntrl(c) != 0; };
  if (net_ && (net_->empty() || std::ranges::any_of(*net_, is_control))) {
    throw bad_value("nccl_net", *net_, "the name of one of NCCL's networks, such as IB or Socket");
  }
  if (traffic_class_) require_version("nccl_traffic_class", NCCL_VERSION(2, 26, 2));
  compare_with_rank_0(host, {{{"nccl_min_ctas", text_of(min_ctas_)},
                              {"nccl_max_ctas", text_of(max_ctas_)},
                              {"nccl_net", lower_case(net_.value_or("unset"))},
                              {"nccl_split_share", groups_share_ ? "on" : "off"}}});
}

ncclConfig_t Settings::config() const {
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  config.splitShare = groups_share_ ? 1 : 0;
  if (min_ctas_) config.minCTAs = *min_ctas_;
  // NCCL refuses a minimum without a maximum.
  if (min_ctas_ || max_ctas_) config.maxCTAs = max_ctas_.value_or(most_ctas());
  if (cga_cluster_size_) config.cgaClusterSize = *cga_cluster_size_;
  if (net_) config.netName = net_->c_str();
#if NCCL_VERSION_CODE >= NCCL_VERSION(2, 26, 2)
  if (traffic_class_) config.trafficClass = *traffic_class_;
#endif
  return config;
}

}  // namespace cohort::nccl
