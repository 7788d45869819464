// The sizes of a GPT-2, from the config.json that the Hugging Face hub has for it.
#pragma once

#include <cstdint>
#include <filesystem>
#include <fstream>
#include <nlohmann/json.hpp>
#include <stdexcept>
#include <string>

namespace gpt2 {

struct Config {
  /// Throws for a variant that the example does not compute.
  explicit Config(const std::filesystem::path& path) try {
    std::ifstream file(path);
    if (!file) throw std::runtime_error("cannot open it; download the model into this folder");
    const auto json = nlohmann::json::parse(file);
    const nlohmann::json supported{{"model_type", "gpt2"},
                                   {"activation_function", "gelu_new"},
                                   {"scale_attn_weights", true},
                                   {"scale_attn_by_inverse_layer_idx", false},
                                   {"tie_word_embeddings", true}};
    for (auto each = supported.begin(); each != supported.end(); ++each) {
      if (json.value(each.key(), each.value()) != each.value())
        throw std::runtime_error(each.key() + " must be " + each.value().dump());
    }
    const auto size = [&](const std::string& key) {
      const nlohmann::json& value = json.at(key);
      if (!value.is_number_unsigned() || value == 0)
        throw std::runtime_error(key + " must be a whole number above 0");
      return value.get<std::int64_t>();
    };
    vocabulary = size("vocab_size");
    positions = size("n_positions");
    width = size("n_embd");
    heads = size("n_head");
    layers = size("n_layer");
    inner = json.value("n_inner", nlohmann::json()).is_null() ? 4 * width : size("n_inner");
    epsilon = json.value("layer_norm_epsilon", 1e-5);
    if (width % heads != 0) throw std::runtime_error("n_head must divide n_embd");
  } catch (const std::exception& error) {
    throw std::runtime_error(path.string() + ": " + error.what());
  }

  std::int64_t vocabulary;
  std::int64_t positions;
  std::int64_t width;
  std::int64_t heads;
  std::int64_t layers;
  std::int64_t inner;
  double epsilon;
};

}  // namespace gpt2
