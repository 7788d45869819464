#include "arguments.hpp"

#include <getopt.h>

#include <array>
#include <charconv>
#include <cstdio>
#include <cstdlib>

namespace fashion {
namespace {

constexpr const char* usage = R"(Usage: fashion_mnist [OPTION]...
Trains a 784-256-10 network, data-parallel, and tests it.

  --backend B     shm, gloo, mpi, horovod or any other (default: auto)
  --nproc N       spawn N ranks (default: join the launcher's job, or run alone)
  --epochs E      passes over the training images (default: 3)
  --seed S        for the first weights and the shuffle (default: 0)
  --data DIR      a folder of IDX files, gzipped or plain (default: Debian's dataset-fashion-mnist)
  --show-steps N  print the loss of each of the first N steps
)";

[[noreturn]] void refuse(const std::string& problem) {
  if (!problem.empty()) std::fprintf(stderr, "fashion_mnist: %s\n", problem.c_str());
  std::fputs(usage, stderr);
  std::exit(2);
}

template <class T>
T number(const std::string& name, const std::string& text, T lowest) {
  T value{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc() || end != text.data() + text.size() || value < lowest) {
    refuse(name + " needs a whole number from " + std::to_string(lowest) + " up, not '" + text +
           "'");
  }
  return value;
}

}  // namespace

Arguments parse_arguments(int argc, char** argv) {
  const std::array<option, 8> options{{{"backend", required_argument, nullptr, 'b'},
                                       {"nproc", required_argument, nullptr, 'n'},
                                       {"epochs", required_argument, nullptr, 'e'},
                                       {"seed", required_argument, nullptr, 's'},
                                       {"data", required_argument, nullptr, 'd'},
                                       {"show-steps", required_argument, nullptr, 'l'},
                                       {"help", no_argument, nullptr, 'h'},
                                       {}}};
  Arguments arguments;
  for (int found = 0; (found = getopt_long(argc, argv, "h", options.data(), nullptr)) != -1;) {
    if (found == 'b') arguments.backend = optarg;
    if (found == 'n') arguments.nproc = number("--nproc", optarg, 1);
    if (found == 'e') arguments.epochs = number("--epochs", optarg, 1);
    if (found == 's') arguments.seed = number("--seed", optarg, std::uint64_t{0});
    if (found == 'd') arguments.data = optarg;
    if (found == 'l') arguments.show_steps = number("--show-steps", optarg, 0);
    if (found == '?') refuse("");
    if (found == 'h') {
      std::fputs(usage, stdout);
      std::exit(0);
    }
  }
  if (optind != argc) refuse(std::string("unexpected argument '") + argv[optind] + "'");
  return arguments;
}

}  // namespace fashion
