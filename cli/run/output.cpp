#include "run/output.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "cohort/error.hpp"
#include "os/system.hpp"
#include "os/text.hpp"

namespace cohort::cli {

using namespace detail;

Output::Output(const Flags& flags, const Environment& environment)
    : tee_(read_streams(flags.get("tee"))),
      redirects_(read_streams(flags.get("redirects"))),
      role_(flags.text("role", "default")),
      log_dir_(expand_home(flags.text("log-dir"))),
      keeps_files_(log_dir_ != "/dev/null") {
  if (const auto filter = flags.get("local-ranks-filter")) {
    for (const std::string& rank : split(filter->text, ',')) {
      shown_.insert(parse_bounded("a rank in " + filter->source, cleaned(rank), 0, rank_limit - 1));
    }
  }
  if (flags.is_on("no-prefix")) return;
  const auto given = lookup(environment, "TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE");
  prefix_template_ = flags.text("log-line-prefix-template", given.value_or("[rank ${rank}]")) + ' ';
}

Output::Streams Output::read_streams(const std::optional<Flags::Value>& value) {
  Streams streams;
  if (!value) return streams;
  const auto number = [&](const std::string& text, int highest) {
    const auto parsed = parse_integer(cleaned(text));
    if (parsed >= 0 && parsed <= highest) return static_cast<int>(parsed.value());
    throw Error(value->phrase() +
                ", but must be 0 for no stream, 1 for output, 2 for errors or 3 for both, or give "
                "those by local rank, as in 0:3,1:2");
  };
  if (value->text.find(':') == std::string::npos) return {number(value->text, 3)};
  for (const std::string& pair : split(value->text, ',')) {
    const auto colon = std::min(pair.find(':'), pair.size() - 1);
    streams.by_rank[number(pair.substr(0, colon), rank_limit)] = number(pair.substr(colon + 1), 3);
  }
  return streams;
}

bool Output::Streams::has(int local_rank, int stream) const {
  const auto own = by_rank.find(local_rank);
  return ((own != by_rank.end() ? own->second : for_all) & stream) != 0;
}

bool Output::needs_relay() const {
  return !prefix_template_.empty() || !log_dir_.empty() || !shown_.empty() || tee_.any() ||
         redirects_.any();
}

void Output::choose_folder(const NodePlan& plan) {
  if (!keeps_files_ || (!tee_.any() && !redirects_.any())) return;
  const std::string suffix = random_token().substr(0, 8);
  std::filesystem::path base = log_dir_;
  if (base.empty()) {
    base = std::filesystem::temp_directory_path() / ("cohort_" + suffix);
    std::filesystem::create_directory(base);
    std::filesystem::permissions(base, std::filesystem::perms::owner_all);
    print_line("the workers' logs are in " + base.native());
  }
  std::string name = plan.job_id.empty() ? "none" : plan.job_id.substr(0, 200);
  std::ranges::replace(name, '/', '_');
  run_dir_ = base / (name + '_' + suffix);
}

std::string Output::prefix_for(int rank, int local_rank) const {
  std::string prefix = prefix_template_;
  for (const auto& [name, value] : Environment{{"${rank}", std::to_string(rank)},
                                               {"${local_rank}", std::to_string(local_rank)},
                                               {"${role_name}", role_},
                                               {"${hostname}", host_name()}}) {
    for (auto at = prefix.find(name); at != prefix.npos;
         at = prefix.find(name, at + value.size())) {
      prefix.replace(at, name.size(), value);
    }
  }
  return prefix;
}

Relay::Ends Output::connect(Relay& relay, const NodePlan& plan, int local_rank) const {
  const int rank = plan.first_rank() + local_rank;
  const auto route_of = [&](int stream, const char* file) {
    const bool is_copied = tee_.has(local_rank, stream);
    const bool is_redirected = redirects_.has(local_rank, stream);
    const bool is_shown = shown_.empty() || shown_.contains(local_rank);
    Relay::Route route{is_shown && (is_copied || !is_redirected), prefix_for(rank, local_rank)};
    if (!keeps_files_) return route;
    if (!log_dir_.empty()) route.files.push_back(log_dir_ / fmt::format("rank_{}.log", rank));
    if (is_copied || is_redirected) {
      route.files.push_back(run_dir_ /
                            fmt::format("attempt_{}/{}/{}", plan.restart_count, local_rank, file));
    }
    return route;
  };
  return relay.add(route_of(1, "stdout.log"), route_of(2, "stderr.log"));
}

}  // namespace cohort::cli
