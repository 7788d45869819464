// The state of libtorch's random numbers as bytes, for `RunProgress::random_state`.
#pragma once

#include <ATen/Context.h>
#include <torch/types.h>

#include <cstdint>
#include <mutex>
#include <string>
#include <vector>

#include "cohort/codec.hpp"

namespace cohort {
namespace detail {

inline std::vector<at::Generator> default_generators(at::Device device) {
  std::vector<at::Generator> generators{at::globalContext().defaultGenerator(at::kCPU)};
  if (!device.is_cpu()) generators.push_back(at::globalContext().defaultGenerator(device));
  return generators;
}

}  // namespace detail

/// Not collective. The state of this process's default generators, for the CPU and for `device`.
[[nodiscard]] inline std::string get_random_state(at::Device device = at::kCPU) {
  std::vector<std::vector<std::uint8_t>> states;
  for (at::Generator& generator : detail::default_generators(device)) {
    const std::lock_guard lock(generator.mutex());
    const at::Tensor state = generator.get_state();
    const std::uint8_t* const bytes = state.const_data_ptr<std::uint8_t>();
    states.emplace_back(bytes, bytes + state.numel());
  }
  return detail::encode(states);
}

/// Not collective. Restores what `get_random_state` has returned. An empty state changes nothing,
/// so a rank that the saving job did not have keeps its seed.
inline void set_random_state(const std::string& state, at::Device device = at::kCPU) {
  if (state.empty()) return;
  const auto states = detail::decode<std::vector<std::vector<std::uint8_t>>>(state);
  std::vector<at::Generator> generators = detail::default_generators(device);
  for (std::size_t i = 0; i < generators.size() && i < states.size(); ++i) {
    const std::lock_guard lock(generators[i].mutex());
    generators[i].set_state(at::tensor(states[i], at::kByte));
  }
}

}  // namespace cohort
