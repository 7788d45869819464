// From the flags to the places where each worker's output goes.
#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <set>
#include <string>

#include "launch/launch.hpp"
#include "run/flags.hpp"
#include "run/relay.hpp"

namespace cohort::cli {

class Output {
 public:
  /// Throws an `Error` that names a bad flag.
  Output(const Flags& flags, const detail::Environment& environment);

  /// If not, the workers write to this process's streams directly.
  [[nodiscard]] bool needs_relay() const;

  /// Names the folder for the files of --tee and --redirects, and says where it is if no flag has.
  void choose_folder(const detail::NodePlan& plan);

  Relay::Ends connect(Relay& relay, const detail::NodePlan& plan, int local_rank) const;

 private:
  /// torchrun's choice of streams for each local rank: 1 for output, 2 for errors, 3 for both.
  struct Streams {
    int for_all = 0;
    std::map<int, int> by_rank{};

    [[nodiscard]] bool any() const { return for_all != 0 || !by_rank.empty(); }
    [[nodiscard]] bool has(int local_rank, int stream) const;
  };

  static Streams read_streams(const std::optional<Flags::Value>& value);
  [[nodiscard]] std::string prefix_for(int rank, int local_rank) const;

  Streams tee_;
  Streams redirects_;
  std::set<int> shown_;  ///< Empty for all local ranks.
  std::string role_;
  std::string prefix_template_;
  std::filesystem::path log_dir_;
  std::filesystem::path run_dir_;
  bool keeps_files_;
};

}  // namespace cohort::cli
