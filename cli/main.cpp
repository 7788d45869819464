// The cohort command: parses the arguments and runs one subcommand.
#include <CLI/CLI.hpp>
#include <algorithm>
#include <cstdio>
#include <exception>

#include "bench/bench.hpp"
#include "check/check.hpp"
#include "cohort/info.hpp"
#include "command.hpp"
#include "info/info.hpp"
#include "report/report.hpp"
#include "run/run.hpp"

namespace {

void declare(CLI::App& app, const cohort::cli::Argument& argument) {
  const auto add = [&]<class T>(T* target) {
    if constexpr (std::is_same_v<T, bool>) {
      return app.add_flag(argument.names, *target, argument.help);
    } else {
      return app.add_option(argument.names, *target, argument.help);
    }
  };
  std::visit(add, argument.target)->required(argument.required);
}

// The parser would take "[1,2]" for a list and drop "--", so it is kept away from another program's
// arguments: they start after "--", or else at the first word that is no option of ours.
void parse_with_program(CLI::App& app, const cohort::cli::Command& command, int argc, char** argv) {
  const auto is_mark = [](std::string_view word) { return word == "--"; };
  char** const end = argv + argc;
  char** const mark = std::find_if(argv, end, is_mark);
  const CLI::App* parser = app.get_subcommand(command.name)->prefix_command();
  app.parse(static_cast<int>(mark - argv), argv);
  std::vector<std::string>& program = *command.program = parser->remaining();
  if (!program.empty() && program.front().starts_with('-')) {
    throw CLI::ExtrasError(std::vector{program.front()});
  }
  program.insert(program.end(), program.empty() && mark != end ? mark + 1 : mark, end);
  if (program.empty()) throw CLI::RequiredError("PROGRAM");
}

}  // namespace

int main(int argc, char** argv) {
  const std::vector<cohort::cli::Command> commands{
      cohort::cli::check_command(), cohort::cli::bench_command(),  cohort::cli::run_command(),
      cohort::cli::info_command(),  cohort::cli::report_command(),
  };

  CLI::App app("Launch, inspect, check and time distributed jobs.", "cohort");
  app.set_version_flag("--version", cohort::version());
  app.require_subcommand(1);
  for (const auto& command : commands) {
    CLI::App* parser = app.add_subcommand(command.name, command.help);
    for (const auto& argument : command.arguments) declare(*parser, argument);
  }
  try {
    const auto launcher = std::find_if(commands.begin(), commands.end(), [&](const auto& command) {
      return command.program != nullptr && argc > 1 && command.name == argv[1];
    });
    if (launcher != commands.end()) {
      parse_with_program(app, *launcher, argc, argv);
    } else {
      app.parse(argc, argv);
    }
    for (const auto& command : commands) {
      if (app.got_subcommand(command.name)) return command.run();
    }
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : 2;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
  }
  return 1;
}
