// The command line of the GPT-2 example.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

namespace gpt2 {

/// The text of --help describes each.
struct Arguments {
  std::filesystem::path model;
  std::filesystem::path tokens;
  std::filesystem::path output;
  std::filesystem::path logits;
  std::string backend = "auto";
  std::optional<int> nproc;
  int tensor = 1;
  bool shard = false;
  bool bfloat16 = false;
  std::uint64_t steps = 100;
  std::uint64_t save_every = 100;
  std::uint64_t seed = 0;
  std::int64_t batch = 8;
  std::int64_t length = 128;
  double rate = 5e-5;
  double dropout = 0;
};

/// Ends the process after --help or a mistake.
Arguments parse_arguments(int argc, char** argv);

}  // namespace gpt2
