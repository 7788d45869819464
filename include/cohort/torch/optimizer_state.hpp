// The fields of the state that libtorch's element-wise optimisers keep for a parameter. Not public.
#pragma once

#include <torch/optim/adagrad.h>
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/rmsprop.h>
#include <torch/optim/sgd.h>

#include <cstdint>
#include <memory>
#include <string_view>
#include <utility>
#include <vector>

#include "cohort/error.hpp"

namespace cohort::detail {

// Throws `Error` for an optimiser that neither is libtorch's nor derives from one.
inline std::string_view kind_of(const torch::optim::Optimizer& optimizer) {
  if (dynamic_cast<const torch::optim::SGD*>(&optimizer) != nullptr) return "SGD";
  if (dynamic_cast<const torch::optim::Adam*>(&optimizer) != nullptr) return "Adam";
  if (dynamic_cast<const torch::optim::AdamW*>(&optimizer) != nullptr) return "AdamW";
  if (dynamic_cast<const torch::optim::RMSprop*>(&optimizer) != nullptr) return "RMSprop";
  if (dynamic_cast<const torch::optim::Adagrad*>(&optimizer) != nullptr) return "Adagrad";
  throw Error("a StateDict takes the optimisers SGD, Adam, AdamW, RMSprop and Adagrad");
}

// Whether a group with these options uses a field of its optimiser's state.
inline bool uses_field(const torch::optim::OptimizerOptions& options, std::string_view field) {
  if (const auto* adam = dynamic_cast<const torch::optim::AdamOptions*>(&options))
    return field != "max_exp_avg_sq" || adam->amsgrad();
  if (const auto* adam = dynamic_cast<const torch::optim::AdamWOptions*>(&options))
    return field != "max_exp_avg_sq" || adam->amsgrad();
  if (const auto* rms = dynamic_cast<const torch::optim::RMSpropOptions*>(&options))
    return field == "momentum_buffer" ? rms->momentum() > 0
                                      : field != "grad_avg" || rms->centered();
  return true;
}

// One parameter's state.
struct StateFields {
  enum class Use : std::uint8_t {
    copy,  // The fields are those of a copy, which shares its tensors with the optimiser's state.
    own,   // They are those of the optimiser's state itself, if it has one.
  };

  struct Field {
    const char* name;  // As in PyTorch.
    at::Tensor* tensor;
  };

  // If the optimiser has no state for `parameter` yet, the tensors are undefined. Throws as
  // `kind_of` does.
  StateFields(const torch::optim::Optimizer& optimizer, const at::Tensor& parameter,
              Use use = Use::copy) {
    namespace optim = torch::optim;
    const auto found = optimizer.state().find(parameter.unsafeGetTensorImpl());
    optim::OptimizerParamState* const own =
        found != optimizer.state().end() ? found->second.get() : nullptr;
    exists = own != nullptr;
    const std::string_view kind = kind_of(optimizer);
    if (kind == "Adam") {
      take_adam(typed<optim::AdamParamState>(own, use));
    } else if (kind == "AdamW") {
      take_adam(typed<optim::AdamWParamState>(own, use));
    } else if (kind == "SGD") {
      fields = {{"momentum_buffer", &typed<optim::SGDParamState>(own, use).momentum_buffer()}};
    } else if (kind == "RMSprop") {
      auto& rms = typed<optim::RMSpropParamState>(own, use);
      step = &rms.step();
      fields = {{"square_avg", &rms.square_avg()},
                {"momentum_buffer", &rms.momentum_buffer()},
                {"grad_avg", &rms.grad_avg()}};
    } else {
      auto& adagrad = typed<optim::AdagradParamState>(own, use);
      step = &adagrad.step();
      fields = {{"sum", &adagrad.sum()}};
      is_needed = true;
    }
  }

  std::unique_ptr<torch::optim::OptimizerParamState> state;  // Null if the optimiser owns it.
  std::vector<Field> fields;
  std::int64_t* step = nullptr;  // Null if the optimiser counts no steps.
  bool exists = false;
  bool is_needed = false;  // The optimiser does not make the state when it finds none.

 private:
  template <class State>
  State& typed(torch::optim::OptimizerParamState* own, Use use) {
    if (own != nullptr && use == Use::own) return dynamic_cast<State&>(*own);
    state = own != nullptr ? own->clone() : std::make_unique<State>();
    return dynamic_cast<State&>(*state);
  }

  template <class State>
  void take_adam(State& adam) {
    step = &adam.step();
    fields = {{"exp_avg", &adam.exp_avg()},
              {"exp_avg_sq", &adam.exp_avg_sq()},
              {"max_exp_avg_sq", &adam.max_exp_avg_sq()}};
  }
};

}  // namespace cohort::detail
