// How a subcommand describes itself. Only main.cpp sees the argument parser, which is slow to
// compile.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <variant>
#include <vector>

namespace cohort::cli {

struct Argument {
  /// "-n,--nproc-per-node" for an option, "backend" for a positional. An option's last name has two
  /// dashes.
  std::string names;
  /// Where the value goes. A bool makes a flag.
  std::variant<bool*, int*, std::string*, std::optional<int>*, std::optional<std::string>*,
               std::vector<std::string>*>
      target;
  /// Without it, the argument is left out of --help.
  std::string help;
  bool required = false;
};

struct Command {
  std::string name;
  std::string help;
  std::vector<Argument> arguments;
  /// Returns the exit status. It owns what the arguments point to. An exception is printed and
  /// gives status 1.
  std::function<int()> run;
  /// If set, it gets another program and its arguments, exactly as they follow the options.
  std::vector<std::string>* program = nullptr;
  /// Options of other tools that this command refuses, each with what to do instead. Their names
  /// are written as an argument's.
  std::vector<std::pair<std::string, std::string>> refused{};
};

}  // namespace cohort::cli
