// The cohort command: parses the arguments and runs one subcommand.
#include <CLI/CLI.hpp>
#include <algorithm>
#include <cstdio>
#include <exception>

#include "bench/bench.hpp"
#include "check/check.hpp"
#include "checkpoint/checkpoint.hpp"
#include "cohort/info.hpp"
#include "command.hpp"
#include "info/info.hpp"
#include "os/text.hpp"
#include "report/report.hpp"
#include "run/run.hpp"
#include "spelling.hpp"

namespace {

using cohort::detail::cleaned;

// CLI11 would read 010 as octal.
std::string as_decimal(const std::string& text) {
  const std::string digits = cleaned(text);
  const auto number = cohort::detail::parse_integer(digits.substr(digits.starts_with('+') ? 1 : 0));
  if (!number) throw CLI::ValidationError(cohort::detail::quote(text) + " is not a whole number");
  return std::to_string(*number);
}

void declare(CLI::App& app, const cohort::cli::Argument& argument) {
  // CLI11 knows no names such as -np. `spell_out` replaces those.
  std::vector<std::string> names = cohort::detail::split(argument.names, ',');
  std::erase_if(names, [](const std::string& name) {
    return name.size() > 2 && name[0] == '-' && name[1] != '-';
  });
  const std::string list = cohort::detail::join(names, ",");
  const auto add = [&]<class T>(T* target) {
    if constexpr (std::is_same_v<T, bool>) {
      return app.add_flag(list, *target, argument.help);
    } else {
      CLI::Option* option = app.add_option(list, *target, argument.help);
      constexpr bool is_integer = std::is_same_v<T, int> || std::is_same_v<T, std::optional<int>>;
      if (!std::is_same_v<T, std::vector<std::string>>) option->take_last();
      return option->transform(
          [](const std::string& text) { return is_integer ? as_decimal(text) : cleaned(text); });
    }
  };
  CLI::Option* option = std::visit(add, argument.target)->required(argument.required);
  if (argument.help.empty()) option->group("");
}

}  // namespace

int main(int argc, char** argv) {
  const std::vector<cohort::cli::Command> commands{
      cohort::cli::check_command(),  cohort::cli::bench_command(),
      cohort::cli::run_command(),    cohort::cli::info_command(),
      cohort::cli::report_command(), cohort::cli::checkpoint_command(),
  };

  CLI::App app("Launch, inspect, check and time distributed jobs.", "cohort");
  app.set_version_flag("--version", cohort::version());
  app.require_subcommand(1);
  for (const auto& command : commands) {
    CLI::App* parser = app.add_subcommand(command.name, command.help);
    for (const auto& argument : command.arguments) declare(*parser, argument);
  }
  try {
    std::vector<std::string> words(argv + 1, argv + argc);
    if (!words.empty()) words[0] = cleaned(words[0]);
    const auto command =
        std::ranges::find(commands, words.empty() ? "" : words[0], &cohort::cli::Command::name);
    if (command != commands.end()) words = cohort::cli::spell_out(*command, words);
    std::ranges::reverse(words);
    app.parse(words);
    if (command == commands.end()) throw CLI::RequiredError("A subcommand");
    if (command->program != nullptr && command->program->empty())
      throw CLI::RequiredError("PROGRAM");
    return command->run();
  } catch (const cohort::cli::UsageError& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 2;
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : 2;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
  }
  return 1;
}
