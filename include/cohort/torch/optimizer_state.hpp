// The fields of the state that libtorch's element-wise optimisers keep for a parameter. Not public.
#pragma once

#include <torch/optim/adagrad.h>
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/rmsprop.h>
#include <torch/optim/sgd.h>

#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "cohort/error.hpp"

namespace cohort::detail {

// One parameter's state.
struct StateFields {
  enum class Use : std::uint8_t {
    copy,  // The fields are those of a copy, which shares its tensors with the optimiser's state.
    own,   // They are those of the optimiser's state itself, if it has one.
  };

  struct Field {
    const char* name;  // As in PyTorch.
    at::Tensor* tensor;
    bool is_optional = false;  // Only some options of the optimiser use it.
  };

  // If the optimiser has no state for `parameter` yet, the tensors are undefined. Throws `Error`
  // for an optimiser that is not libtorch's.
  StateFields(const torch::optim::Optimizer& optimizer, const at::Tensor& parameter,
              Use use = Use::copy) {
    namespace optim = torch::optim;
    const auto found = optimizer.state().find(parameter.unsafeGetTensorImpl());
    optim::OptimizerParamState* const own =
        found != optimizer.state().end() ? found->second.get() : nullptr;
    exists = own != nullptr;
    if (dynamic_cast<const optim::Adam*>(&optimizer) != nullptr) {
      take_adam(typed<optim::AdamParamState>(own, use));
    } else if (dynamic_cast<const optim::AdamW*>(&optimizer) != nullptr) {
      take_adam(typed<optim::AdamWParamState>(own, use));
    } else if (dynamic_cast<const optim::SGD*>(&optimizer) != nullptr) {
      fields = {{"momentum_buffer", &typed<optim::SGDParamState>(own, use).momentum_buffer()}};
    } else if (dynamic_cast<const optim::RMSprop*>(&optimizer) != nullptr) {
      auto& rms = typed<optim::RMSpropParamState>(own, use);
      step = &rms.step();
      fields = {{"square_avg", &rms.square_avg()},
                {"momentum_buffer", &rms.momentum_buffer(), true},
                {"grad_avg", &rms.grad_avg(), true}};
    } else if (dynamic_cast<const optim::Adagrad*>(&optimizer) != nullptr) {
      auto& adagrad = typed<optim::AdagradParamState>(own, use);
      step = &adagrad.step();
      fields = {{"sum", &adagrad.sum()}};
      is_needed = true;
    } else {
      throw Error("a StateDict takes the optimisers SGD, Adam, AdamW, RMSprop and Adagrad");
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
              {"max_exp_avg_sq", &adam.max_exp_avg_sq(), true}};
  }
};

}  // namespace cohort::detail
