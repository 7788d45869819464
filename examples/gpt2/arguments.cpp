#include "arguments.hpp"

#include <getopt.h>

#include <charconv>
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <limits>
#include <sstream>
#include <vector>

namespace gpt2 {
namespace {

constexpr const char* usage = R"(Usage: gpt2 [OPTION]... MODEL_FOLDER TOKENS
Fine-tunes a GPT-2 from the Hugging Face hub on the tokens that tokenise.py has written.

  --backend B     shm, gloo, mpi or any other (default: auto)
  --nproc N       spawn N ranks (default: join the launcher's job, or run alone)
  --tensor N      divide each layer among N ranks; the groups divide the batch (default: 1)
  --shard         divide the gradients and the optimiser's state among the groups too
  --bfloat16      train 16-bit weights through float32 copies; needs --shard
  --steps N       stop after step N (default: 100)
  --batch N       sequences in a step, on all ranks together (default: 8)
  --length N      tokens in a sequence (default: 128)
  --rate R        AdamW's learning rate (default: 5e-5)
  --dropout P     after the embedding and each branch of a block (default: 0)
  --seed S        for the shuffle and the dropout (default: 0)
  --output DIR    keep checkpoints and logs here, and resume from the latest checkpoint
  --save-every N  steps between checkpoints; the last step has one too (default: 100)
  --logits DIR    at the end, save the logits of the text's first sequence here
)";

[[noreturn]] void refuse(const std::string& problem) {
  if (!problem.empty()) std::fprintf(stderr, "gpt2: %s\n", problem.c_str());
  std::fputs(usage, stderr);
  std::exit(2);
}

// The value of the option that getopt has just found.
template <class T>
T number(T lowest, T highest = std::numeric_limits<T>::max()) {
  const std::string_view text = optarg;
  T value{};
  const auto [end, error] = std::from_chars(text.begin(), text.end(), value);
  if (error == std::errc() && end == text.end() && value >= lowest && value <= highest)
    return value;
  std::ostringstream problem;
  problem << "needs a " << (std::is_integral_v<T> ? "whole " : "") << "number from " << lowest;
  highest == std::numeric_limits<T>::max() ? problem << " up" : problem << " to " << highest;
  throw std::invalid_argument(problem.str() + ", not '" + optarg + "'");
}

struct Flag {
  const char* name;
  int value;  // As getopt says it.
  std::function<void()> take;
};

}  // namespace

Arguments parse_arguments(int argc, char** argv) {
  Arguments given;
  const std::vector<Flag> flags{
      {"backend", required_argument, [&] { given.backend = optarg; }},
      {"nproc", required_argument, [&] { given.nproc = number(1); }},
      {"tensor", required_argument, [&] { given.tensor = number(1); }},
      {"shard", no_argument, [&] { given.shard = true; }},
      {"bfloat16", no_argument, [&] { given.bfloat16 = true; }},
      {"steps", required_argument, [&] { given.steps = number<std::uint64_t>(0); }},
      {"batch", required_argument, [&] { given.batch = number(1); }},
      {"length", required_argument, [&] { given.length = number(1); }},
      {"rate", required_argument, [&] { given.rate = number(0.0); }},
      {"dropout", required_argument, [&] { given.dropout = number(0.0, 1.0); }},
      {"seed", required_argument, [&] { given.seed = number<std::uint64_t>(0); }},
      {"output", required_argument, [&] { given.output = optarg; }},
      {"save-every", required_argument, [&] { given.save_every = number(1); }},
      {"logits", required_argument, [&] { given.logits = optarg; }},
      {"help", no_argument, [] { std::exit(std::fputs(usage, stdout) < 0 ? 1 : 0); }}};
  std::vector<option> options(flags.size() + 1);
  for (int i = 0; i < std::ssize(flags); ++i)
    options[i] = {flags[i].name, flags[i].value, nullptr, i};
  for (int found = 0; (found = getopt_long(argc, argv, "", options.data(), nullptr)) != -1;) {
    if (found == '?') refuse("");
    try {
      flags[found].take();
    } catch (const std::invalid_argument& error) {
      refuse(std::string("--") + flags[found].name + ' ' + error.what());
    }
  }
  if (argc - optind != 2) refuse("name the model's folder and the file of tokens");
  if (given.bfloat16 && !given.shard)
    refuse("--bfloat16 needs --shard, which keeps float32 copies");
  given.model = argv[optind];
  given.tokens = argv[optind + 1];
  return given;
}

}  // namespace gpt2
