// The flags of `cohort run`: its own, torchrun's and horovodrun's. flags.cpp holds the tables.
#pragma once

#include <array>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "command.hpp"
#include "os/environment.hpp"

namespace cohort::cli {

/// A flag is named here by its last name, without the dashes: "nproc-per-node".
class Flags {
 public:
  struct Value {
    std::string text;
    std::string source;  ///< The flag or variable that gave it, for messages.
    bool is_typed;       ///< Whether that was a flag.

    /// SOURCE is "text"
    [[nodiscard]] std::string phrase() const;
  };

  /// The settings that place a node in a job. Each is also a flag.
  static constexpr std::array place_settings{"nproc_per_node", "nnodes", "node_rank", "master_addr",
                                             "master_port"};

  /// For the parser, which fills this object.
  std::vector<Argument> arguments();
  static std::vector<std::pair<std::string, std::string>> refused();

  /// Once it is filled: takes what was not typed from cohort's settings, or else from torchrun's
  /// PET_* variables.
  void complete(const detail::Environment& environment);

  /// The last two throw an `Error` that names a bad value.
  [[nodiscard]] std::optional<Value> get(const std::string& name) const;
  [[nodiscard]] std::string text(const std::string& name, const std::string& otherwise = "") const;
  [[nodiscard]] std::optional<int> number(const std::string& name, int lowest, int highest) const;
  [[nodiscard]] bool is_on(const std::string& name) const;

  /// The variables that some flags merely stand for.
  [[nodiscard]] detail::Environment variables() const;

  /// The program and its arguments.
  std::vector<std::string> program;

 private:
  std::map<std::string, std::optional<std::string>> typed_;
  std::map<std::string, bool> switches_;
  std::vector<std::string> interfaces_;  ///< The one flag whose repeats add up.
  std::map<std::string, Value> values_;
};

}  // namespace cohort::cli
