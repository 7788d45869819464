// Runs a generated program in two ways: on ranks with cohort, and in one process without it.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <stdexcept>
#include <variant>
#include <vector>

#include "cohort/torch.hpp"
#include "torch/loops/network.hpp"

namespace cohort::test::loops {

// A large epsilon keeps Adam from magnifying the rounding in a gradient of nearly zero.
inline torch::optim::AdamOptions adam_options() {
  return torch::optim::AdamOptions(0.02).eps(0.01);
}

inline torch::optim::SGDOptions sgd_options(const Program& program) {
  return torch::optim::SGDOptions(0.02)
      .momentum(program.optimizer == Program::plain ? 0 : 0.8)
      .weight_decay(program.optimizer == Program::decay ? 0.1 : 0);
}

inline constexpr double max_norm = 0.3;

inline std::unique_ptr<torch::optim::Optimizer> make_optimizer(const Program& program,
                                                               const std::vector<Tensor>& all) {
  std::vector<Tensor> parameters;
  for (const Tensor& each : all) {
    const auto is_same = [&](const Tensor& other) { return other.is_same(each); };
    if (std::ranges::none_of(parameters, is_same)) parameters.push_back(each);
  }
  if (program.optimizer == Program::adam)
    return std::make_unique<torch::optim::Adam>(parameters, adam_options());
  return std::make_unique<torch::optim::SGD>(parameters, sgd_options(program));
}

/// Stands for clipping: the same change on all ranks, in place or as a new tensor.
inline void clip(const Program& program, const Network& network) {
  if (!program.clips) return;
  Tensor& first = network.blocks.front()->weight.mutable_grad();
  Tensor& last = network.blocks.back()->weight.mutable_grad();
  if (first.defined()) first.clamp_(-0.05, 0.05);
  if (last.defined()) last = last.tanh();
}

inline void halve_before_pass(const Program& program, int pass, const Network& network) {
  if (program.halves && pass != 0) network.blocks.back()->weight.grad().mul_(0.5);
}

/// What a rank adds to the head's gradient in a step that `amends`. Rank 0 adds nothing.
inline Tensor amendment(int rank) { return noise({width, width}, rank) * rank; }

inline std::vector<double> values_of(const std::vector<Tensor>& tensors) {
  std::vector<double> values;
  for (const Tensor& tensor : tensors) {
    const Tensor dense = tensor.detach().to_dense();
    const Tensor flat =
        (dense.is_complex() ? torch::view_as_real(dense) : dense).to(at::kDouble).contiguous();
    values.insert(values.end(), flat.data_ptr<double>(), flat.data_ptr<double>() + flat.numel());
  }
  return values;
}

/// The program in one process, which sees the rows of all ranks at once.
class Reference {
 public:
  explicit Reference(const Program& program) : program_(program) {
    for (int rank = 0; rank < program.ranks; ++rank) {
      networks_.push_back(std::make_shared<Network>(program, rank, false));
    }
    std::vector<Tensor> parameters;
    for (int rank = 0; rank < program.ranks; ++rank) {
      for (std::size_t layer = 0; layer < program.layers.size(); ++layer) {
        for (const Tensor& each : owner(layer, rank).parameters()) parameters.push_back(each);
      }
    }
    optimizer_ = make_optimizer(program, parameters);
    copy_buffers(0);
  }

  void train() {
    for (int step = 0; step < std::ssize(program_.steps); ++step) run_step(step);
  }

  /// The parameters and buffers that a rank should hold, layer by layer.
  [[nodiscard]] std::vector<double> state(int rank) const {
    std::vector<Tensor> tensors;
    for (std::size_t layer = 0; layer < program_.layers.size(); ++layer) {
      for (const Tensor& each : owner(layer, rank).parameters()) tensors.push_back(each);
      for (const Tensor& each : owner(layer, rank).buffers()) tensors.push_back(each);
    }
    return values_of(tensors);
  }

 private:
  [[nodiscard]] Block& owner(std::size_t layer, int rank) const {
    const Layer::Kind kind = program_.layers[layer].kind;
    const bool is_own = kind == Layer::expert || kind == Layer::table || kind == Layer::batch_norm;
    return *networks_[is_own ? rank : 0]->blocks[layer];
  }

  void copy_buffers(int source) {
    if (program_.wrapper == Wrapper::optimizer || !program_.options.broadcast_buffers) return;
    for (std::size_t layer = 0; layer < program_.layers.size(); ++layer) {
      for (int rank = 0; rank < program_.ranks; ++rank) {
        for (const auto member : {&Block::mean, &Block::variance, &Block::phase, &Block::shift}) {
          const Tensor& from = owner(layer, source).*member;
          if (from.defined()) (owner(layer, rank).*member).set_data(from.clone());
        }
      }
    }
  }

  void run_step(int index) {
    const Step& step = program_.steps[index];
    if (step.fails && !step.fails_alike) return;
    std::map<int, Network*> working;
    for (int rank = 0; rank < program_.ranks; ++rank) {
      if (step.turns[rank].kind <= Turn::by_hand) working[rank] = networks_[rank].get();
    }
    // Buffers come from the first rank that ran backward, or else the first that has not joined.
    auto source = std::ranges::find(step.turns, Turn::backward, &Turn::kind);
    if (source == step.turns.end()) {
      source =
          std::ranges::find_if(step.turns, [](const Turn& t) { return t.kind != Turn::joined; });
    }
    const auto source_rank = static_cast<int>(source - step.turns.begin());

    optimizer_->zero_grad(!program_.keeps_zeroed_gradients);
    for (int pass = 0; pass < program_.passes; ++pass) {
      halve_before_pass(program_, pass, *networks_[0]);
      const bool fails = source->failing_pass == pass;
      const Forward forward{program_, index,
                            pass,     *networks_[0],
                            working,  fails ? std::optional(source->failing_node) : std::nullopt};
      try {
        forward.loss().backward();
      } catch (const std::runtime_error&) {
        if (fails) return;
        throw;
      }
      if (program_.accumulation == Accumulation::every_pass) copy_buffers(source_rank);
    }
    copy_buffers(source_rank);
    adjust_gradients(step);
    program_.wrapper == Wrapper::sharded ? clip_by_norm() : clip(program_, *networks_[0]);
    optimizer_->step();
  }

  void clip_by_norm() const {
    std::vector<Tensor> gradients;
    for (std::size_t layer = 0; program_.clips && layer < program_.layers.size(); ++layer) {
      if (program_.layers[layer].kind == Layer::expert || program_.layers[layer].tied_to) continue;
      for (const Tensor& each : owner(layer, 0).parameters()) {
        if (each.grad().defined()) gradients.push_back(each.grad());
      }
    }
    double squares = 0;
    for (const double value : values_of(gradients)) squares += value * value;
    for (const Tensor& each : gradients)
      each.mul_(std::min(1.0, max_norm / (std::sqrt(squares) + 1e-6)));
  }

  void adjust_gradients(const Step& step) {
    const bool sums = program_.options.combine == Combine::sum;
    if (step.amends && sums) optimizer_->zero_grad();
    Tensor& head = networks_[0]->blocks.back()->weight.mutable_grad();
    for (int rank = 0; step.amends && rank < program_.ranks; ++rank) {
      head = head.defined() ? head + amendment(rank) : amendment(rank);
    }
    for (std::size_t layer = 0; layer < program_.layers.size(); ++layer) {
      if (program_.layers[layer].kind == Layer::expert) {
        for (int rank = 0; rank < program_.ranks; ++rank) {
          if (step.turns[rank].kind == Turn::joined) owner(layer, rank).zero_grad();
        }
      } else if (!sums && !program_.layers[layer].tied_to) {
        for (const Tensor& each : owner(layer, 0).parameters()) {
          if (each.grad().defined()) each.grad().div_(program_.ranks);
        }
      }
    }
  }

  const Program& program_;
  std::vector<std::shared_ptr<Network>> networks_;
  std::unique_ptr<torch::optim::Optimizer> optimizer_;
};

/// The program on this rank.
class Trainer {
 public:
  explicit Trainer(const Program& program)
      : program_(program),
        network_(std::make_shared<Network>(program, rank_, true)),
        plain_(make_optimizer(program, network_->parameters())) {
    const bool is_sharded = program.wrapper == Wrapper::sharded;
    if (is_sharded) shard();
    if (!is_sharded && program.wrapper != Wrapper::optimizer)
      replica_ = auto_model(network_, program.options);
    if (!is_sharded && program.wrapper != Wrapper::model) {
      distributed_ = auto_optim(*plain_, replica_ ? ReducerOptions() : program.options);
    }
    if (program.mistake == Mistake::unfrozen_layer) network_->blocks[0]->weight.requires_grad_();
    if (program.mistake == Mistake::added_layer) {
      network_->register_module("added", torch::nn::Linear(1, 1));
    }
  }

  void train() {
    for (int index = 0; index < std::ssize(program_.steps); ++index) {
      const Step& step = program_.steps[index];
      if (step.turns[rank_].kind == Turn::joined) break;
      if (program_.changes_format && index == 1 && rank_ == 1) change_format();
      if (step.fails && program_.mistake == Mistake::none) {
        survive_step(index);
      } else {
        run_step(index);
      }
    }
    if (program_.joins && replica_) replica_->join([&] { update(); });
    if (program_.joins && !replica_) distributed_->join();
    if (replica_) replica_->check();
  }

  /// As `Reference::state`.
  [[nodiscard]] std::vector<double> state() const {
    std::vector<Tensor> tensors;
    for (const auto& block : network_->blocks) {
      for (const Tensor& each : block->parameters()) tensors.push_back(each);
      for (const Tensor& each : block->buffers()) tensors.push_back(each);
    }
    return values_of(tensors);
  }

 private:
  // The plain optimiser is left with the experts, which the sharded one ignores.
  void shard() {
    const ReducerOptions& given = program_.options;
    const ShardOptions options{given.combine,
                               given.bucket_bytes.value_or(ShardOptions().bucket_bytes),
                               given.broadcast_buffers, given.ignore};
    if (program_.optimizer == Program::adam) {
      sharded_.emplace(shard_optim<torch::optim::Adam>(network_, adam_options(), options));
    } else {
      sharded_.emplace(shard_optim<torch::optim::SGD>(network_, sgd_options(program_), options));
    }
    std::vector<Tensor> experts;
    for (std::size_t layer = 0; layer < program_.layers.size(); ++layer) {
      if (program_.layers[layer].kind == Layer::expert)
        experts.push_back(network_->blocks[layer]->weight);
    }
    plain_ = make_optimizer(program_, experts);
  }

  void with_sharded(const auto& action) { std::visit(action, *sharded_); }

  void zero_gradients() {
    const bool set_to_none = !program_.keeps_zeroed_gradients;
    plain_->zero_grad(set_to_none);
    if (program_.zeroes_by_module) return network_->zero_grad(set_to_none);
    if (sharded_) with_sharded([&](auto& optimizer) { optimizer.zero_grad(set_to_none); });
  }

  void halve(int pass) {
    if (!sharded_) return halve_before_pass(program_, pass, *network_);
    if (program_.halves && pass != 0)
      with_sharded(
          [](auto& optimizer) { optimizer.param_groups()[0].params().back().grad().mul_(0.5); });
  }

  void change_format() const {
    for (const Tensor& weight : network_->parameters()) {
      if (weight.dim() != 4) continue;
      weight.set_data(weight.detach().contiguous(
          weight.is_contiguous() ? at::MemoryFormat::ChannelsLast : at::MemoryFormat::Contiguous));
    }
  }

  // Every rank must see the failure: its own, or an error that names a rank that had one.
  void survive_step(int index) {
    const std::vector<Turn>& turns = program_.steps[index].turns;
    try {
      run_step(index);
    } catch (const Error& error) {
      const std::string text = error.what();
      if (error.rank() >= 0 && error.rank() != rank_ && turns.at(error.rank()).failing_pass &&
          text.find("rank " + std::to_string(error.rank())) != std::string::npos &&
          text.ends_with(planned_failure)) {
        return;
      }
      throw;
    } catch (const std::runtime_error& error) {
      if (turns[rank_].failing_pass && error.what() == std::string(planned_failure)) return;
      throw;
    }
    throw std::logic_error("step " + std::to_string(index) + " did not fail on this rank");
  }

  void run_step(int index) {
    const Step& step = program_.steps[index];
    zero_gradients();
    if (program_.discards_pass || (program_.drops_steps && index % 2 == 1 && !step.fails)) {
      run_pass(index, 0, {});
      zero_gradients();
    }
    for (int pass = 0; pass < program_.passes; ++pass) {
      halve(pass);
      run_pass(index, pass, step.turns[rank_]);
    }
    if (step.amends) {
      Tensor& head = network_->blocks.back()->weight.mutable_grad();
      if (program_.options.combine == Combine::sum) distributed_->zero_grad();
      if (rank_ != 0) head = head.defined() ? head.add_(amendment(rank_)) : amendment(rank_);
    }
    update();
  }

  void run_pass(int index, int pass, const Turn& turn) {
    const bool is_last = pass + 1 == program_.passes;
    if (turn.kind == Turn::empty_batch) {
      if (program_.accumulation == Accumulation::cut_short) return;  // `step()` does it.
      if (!is_last && program_.accumulation != Accumulation::every_pass) return;
      if (sharded_) return with_sharded([](auto& optimizer) { optimizer.synchronize(); });
      return replica_ ? replica_->synchronize() : distributed_->synchronize();
    }
    const Forward forward{
        program_,
        index,
        pass,
        *network_,
        {{rank_, network_.get()}},
        turn.failing_pass == pass ? std::optional(turn.failing_node) : std::nullopt};
    const Tensor loss = forward.loss();
    if (turn.kind == Turn::by_hand) {
      std::vector<Tensor> trained = network_->parameters();
      std::erase_if(trained, [](const Tensor& each) { return !each.requires_grad(); });
      const auto gradients = torch::autograd::grad({loss}, trained, {}, false, false, true);
      for (std::size_t i = 0; i < trained.size(); ++i) {
        if (gradients[i].defined()) trained[i].mutable_grad() = gradients[i];
      }
    } else if (program_.accumulation == Accumulation::no_sync && !is_last) {
      const Replica::NoSync local = replica_->no_sync();
      loss.backward();
    } else {
      loss.backward();
    }
  }

  void update() {
    if (sharded_) {
      with_sharded([&](auto& optimizer) {
        if (program_.clips) optimizer.clip_grad_norm(max_norm);
        optimizer.step();
      });
      plain_->step();
      return;
    }
    clip(program_, *network_);
    if (distributed_) {
      distributed_->step();
    } else {
      plain_->step();
    }
  }

  const Program& program_;
  int rank_ = get_rank();
  std::shared_ptr<Network> network_;
  std::unique_ptr<torch::optim::Optimizer> plain_;
  std::optional<Replica> replica_;
  std::optional<DistributedOptimizer> distributed_;
  std::optional<
      std::variant<ShardedOptimizer<torch::optim::SGD>, ShardedOptimizer<torch::optim::Adam>>>
      sharded_;
};

}  // namespace cohort::test::loops
