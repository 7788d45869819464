// The cohort command: parses the arguments and runs one subcommand.
#include <CLI/CLI.hpp>
#include <cstdio>
#include <exception>

#include "cohort/info.hpp"
#include "command.hpp"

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

}  // namespace

int main(int argc, char** argv) {
  const std::vector<cohort::cli::Command> commands{};

  CLI::App app("Launch, inspect, check and time distributed jobs.", "cohort");
  app.set_version_flag("--version", cohort::version());
  app.require_subcommand(1);
  for (const auto& command : commands) {
    CLI::App* parser = app.add_subcommand(command.name, command.help);
    for (const auto& argument : command.arguments) declare(*parser, argument);
  }
  try {
    app.parse(argc, argv);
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
