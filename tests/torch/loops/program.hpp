// A training loop as plain data, drawn from a seed.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <random>
#include <set>
#include <string>
#include <vector>

#include "cohort/torch/reducer_options.hpp"

namespace cohort::test::loops {

/// Every layer maps rows of `width` doubles to such rows.
inline constexpr std::int64_t width = 8;

struct Layer {
  enum Kind {
    linear,
    convolution,  ///< Its memory format differs by rank.
    complex_linear,
    float_linear,
    embedding,   ///< Its gradient is sparse.
    expert,      ///< Each rank has its own weight, which the option `ignore` names.
    table,       ///< Constant buffers: a complex one, an expanded one, and an ignored sparse one.
    batch_norm,  ///< Each rank normalises its own rows, and tracks them in buffers.
    sync_batch_norm,
  };
  Kind kind = linear;
  bool frozen = false;
  std::optional<int> tied_to{};  ///< An earlier layer whose weight this one shares.
};

/// One use of a layer, or a segment that is recomputed by a nested backward.
struct Node {
  int id = 0;
  std::optional<int> layer{};
  std::vector<Node> segment{};
  bool is_branch = false;  ///< Each rank skips it in some passes.
};

/// What one rank does in one step.
struct Turn {
  enum Kind { backward, by_hand, empty_batch, joined };
  Kind kind = backward;
  std::optional<int> failing_pass{};
  int failing_node = 0;  ///< Backward throws at this node's input, or at the loss if it is 0.
};

struct Step {
  std::vector<Turn> turns;  ///< By rank.
  bool fails = false;
  bool fails_alike = false;  ///< Every rank with data fails, and at the same point.
  bool amends = false;       ///< After the exchange, the ranks change the gradient by hand.
};

enum class Wrapper { model, optimizer, both, sharded };

enum class Accumulation {
  counted,     ///< By `passes_per_step`.
  no_sync,     ///< All passes but the last.
  every_pass,  ///< Each pass makes an exchange.
  cut_short,   ///< `step()` comes before `passes_per_step` is reached.
};

/// A mistake that is put in on purpose. Only these programs may fail, and they must.
enum class Mistake {
  none,
  skips_without_find_unused,
  uncaught_failure,
  added_layer,
  unfrozen_layer,
  unknown_name,
  sparse_buffer,
};

struct Program {
  std::uint32_t seed = 0;
  int ranks = 2;
  Mistake mistake = Mistake::none;
  Wrapper wrapper = Wrapper::model;
  ReducerOptions options;
  Accumulation accumulation = Accumulation::counted;
  int passes = 1;
  std::vector<Layer> layers;
  std::vector<Node> nodes;
  std::vector<Step> steps;

  bool joins = false;
  bool keeps_zeroed_gradients = false;  ///< `zero_grad(false)`.
  bool zeroes_by_module = false;        ///< A sharded optimiser's own `zero_grad` is never called.
  bool clips = false;
  bool halves = false;          ///< The head's gradient is halved in place between passes.
  bool drops_steps = false;     ///< Every second step is begun, zeroed, and begun again.
  bool discards_pass = false;   ///< Each step begins with a pass that counts, and is zeroed.
  bool changes_format = false;  ///< Rank 1 changes its convolutions' memory format in step 1.
  enum Optimizer { plain, momentum, decay, adam } optimizer = plain;

  std::set<std::string> features;  ///< For the report, and to see that a sample has them all.

  [[nodiscard]] bool has(Layer::Kind kind) const {
    return std::ranges::count(layers, kind, &Layer::kind) != 0;
  }

  [[nodiscard]] bool skips(const Node& node, int step, int pass, int rank) const {
    if (mistake == Mistake::skips_without_find_unused) return node.layer == 0 && rank == 1;
    const auto mixed = (seed + (node.id * 31U) + (step * 977U) + (pass * 7919U) + (rank * 104729U));
    return node.is_branch && ((mixed * 2654435761U) >> 20U) % 2 == 0;
  }
};

/// Draws features freely, and leaves out only the combinations that the manual rules out or that
/// have no counterpart in one process.
class Generator {
 public:
  static Program draw(std::uint32_t seed) { return Generator(seed).program_; }

 private:
  explicit Generator(std::uint32_t seed) : random_(seed) {
    program_.seed = seed;
    program_.ranks = 2 + static_cast<int>(seed % 3);
    choose_loop();
    choose_steps();
    choose_layers();
    choose_nodes();
    choose_optimizer();
    choose_changes_within_steps();
  }

  int below(int bound) { return static_cast<int>(random_() % bound); }

  // Whether the program gets a feature, which it does in so many percent of the draws.
  bool take(const char* feature, int percent, bool is_possible = true) {
    const bool taken = below(100) < percent && is_possible;
    if (taken) program_.features.insert(feature);
    return taken;
  }

  [[nodiscard]] bool is_correct() const { return program_.mistake == Mistake::none; }

  void choose_loop() {
    Program& p = program_;
    if (take("mistake", 100, p.seed % 13 == 0))
      p.mistake = static_cast<Mistake>(1 + (p.seed / 13 % 6));
    const bool can_shard =
        p.mistake != Mistake::skips_without_find_unused && p.mistake != Mistake::added_layer;
    if (take("shard_optim", 25, can_shard)) return choose_sharded_loop();
    const bool needs_module =
        p.mistake == Mistake::added_layer || p.mistake == Mistake::sparse_buffer;
    p.wrapper = take("auto_optim", 35, !needs_module)   ? Wrapper::optimizer
                : take("auto_model and auto_optim", 50) ? Wrapper::both
                                                        : Wrapper::model;
    if (take("sum", 45)) p.options.combine = Combine::sum;
    p.options.find_unused =
        !take("no find_unused", 25) && p.mistake != Mistake::skips_without_find_unused;
    if (take("small buckets", 75)) p.options.bucket_bytes = below(2) * 1200;
    p.options.gradient_as_bucket_view = !take("own memory", 25);
    p.options.broadcast_buffers = !take("buffers left alone", 20, !needs_module);
    p.keeps_zeroed_gradients = take("zero_grad(false)", 40);
    p.changes_format = take("format changed later", 30);
    p.joins = take("join", 25, p.options.find_unused && is_correct());

    if (take("accumulation", 55)) p.passes = 2 + below(2);
    p.accumulation =
        take("no_sync", 40, p.passes > 1 && p.wrapper != Wrapper::optimizer) ? Accumulation::no_sync
        : take("an exchange in each pass", 30, p.passes > 1)        ? Accumulation::every_pass
        : take("a step cut short", 20, p.wrapper != Wrapper::model) ? Accumulation::cut_short
                                                                    : Accumulation::counted;
    if (p.accumulation == Accumulation::counted) p.options.passes_per_step = p.passes;
    if (p.accumulation == Accumulation::cut_short) p.options.passes_per_step = p.passes + 1;
    sets_by_hand_ = take("gradients set by hand", 40,
                         p.wrapper != Wrapper::model && p.passes == 1 && is_correct());
    p.clips = take("clipping", 35, p.accumulation != Accumulation::cut_short && !sets_by_hand_);
  }

  void choose_sharded_loop() {
    Program& p = program_;
    p.wrapper = Wrapper::sharded;
    p.accumulation = Accumulation::every_pass;
    if (take("sum", 45)) p.options.combine = Combine::sum;
    if (take("small buckets", 75)) p.options.bucket_bytes = below(3) * 600 * below(9);
    p.options.broadcast_buffers =
        !take("buffers left alone", 20, p.mistake != Mistake::sparse_buffer);
    p.keeps_zeroed_gradients = take("zero_grad(false)", 40);
    p.zeroes_by_module = take("the module's zero_grad", 50);
    p.changes_format = take("format changed later", 30);
    if (take("accumulation", 55)) p.passes = 2 + below(2);
    sets_by_hand_ = take("gradients set by hand", 40, p.passes == 1 && is_correct());
    p.clips = take("clip_grad_norm", 50);
  }

  void choose_steps() {
    Program& p = program_;
    const bool has_failures = take("caught exceptions", 40, is_correct());
    const bool has_empty = take("empty batches", 15, p.options.find_unused && is_correct());
    p.steps.resize(3 + below(3), {std::vector<Turn>(p.ranks)});
    const int count = static_cast<int>(p.steps.size());
    const int longest = below(p.ranks);
    for (int rank = 0; rank < p.ranks; ++rank) {
      const int length = p.joins && rank != longest ? below(count + 1) : count;
      for (int step = 0; step < count; ++step) {
        Turn& turn = p.steps[step].turns[rank];
        if (sets_by_hand_ && below(2) == 0) turn.kind = Turn::by_hand;
        if (has_empty && rank != longest && below(3) == 0) turn.kind = Turn::empty_batch;
        if (step >= length) turn.kind = Turn::joined;
        all_ranks_work_ &= turn.kind == Turn::backward || turn.kind == Turn::by_hand;
      }
    }
    for (int index = 0; index + 1 < count; ++index) {
      Step& step = p.steps[index];
      const bool is_plain = std::ranges::count(step.turns, Turn::by_hand, &Turn::kind) == 0;
      step.amends = take("gradients changed after the exchange", 50,
                         is_plain && is_correct() && p.wrapper != Wrapper::model &&
                             p.wrapper != Wrapper::sharded && !p.joins && !p.clips &&
                             p.accumulation != Accumulation::cut_short);
      step.fails = has_failures && is_plain && below(2) == 0;
      step.fails_alike = step.fails && below(3) == 0;
      fails_ |= step.fails;
      fails_unlike_ |= step.fails && !step.fails_alike;
    }
    if (p.mistake == Mistake::uncaught_failure) p.steps[1].fails = fails_unlike_ = true;
  }

  void choose_layers() {
    Program& p = program_;
    p.layers.push_back({.frozen = p.mistake == Mistake::unfrozen_layer});
    for (int count = 1 + below(5); count != 0; --count) {
      Layer layer;
      // A failure at unlike points leaves the ranks at unlike places in their forward passes.
      layer.kind = take("SyncBatchNorm", 20, all_ranks_work_ && !fails_unlike_)
                       ? Layer::sync_batch_norm
                   : take("BatchNorm", 20, !fails_unlike_) ? Layer::batch_norm
                   : take("memory formats", 20)            ? Layer::convolution
                   : take("complex parameters", 12)        ? Layer::complex_linear
                   : take("sparse gradients", 15)          ? Layer::embedding
                   : take("ignored experts", 15)           ? Layer::expert
                   : take("constant buffers", 15)          ? Layer::table
                   : take("float32", 10)                   ? Layer::float_linear
                                                           : Layer::linear;
      if (take("tied weights", 40, layer.kind == Layer::linear && is_correct())) layer.tied_to = 0;
      layer.frozen = take("frozen weights", 15, !layer.tied_to);
      p.layers.push_back(layer);
    }
    if (p.mistake == Mistake::sparse_buffer) p.layers.push_back({Layer::table});
    p.layers.push_back({});  // The head, through which every pass reaches some parameter.
    stays_sparse_ = take("sparse on the wire", 60, p.has(Layer::embedding));

    // Tied weights are one parameter of the optimiser, and a `batch_norm` or a `table` has none.
    int parameter = 0;
    for (std::size_t index = 0; index < p.layers.size(); ++index) {
      const Layer& layer = p.layers[index];
      const std::string module = "layer" + std::to_string(index);
      const bool by_number = p.wrapper == Wrapper::optimizer;
      const std::string name = by_number ? "#" + std::to_string(parameter) : module;
      if (layer.kind == Layer::expert) p.options.ignore.push_back(name);
      if (layer.kind == Layer::embedding && stays_sparse_) p.options.sparse.push_back(name);
      if (layer.kind == Layer::table && !by_number && p.mistake != Mistake::sparse_buffer) {
        p.options.ignore.push_back(module + ".mask");
      }
      if (layer.kind == Layer::batch_norm || layer.kind == Layer::table || layer.tied_to) continue;
      parameter += layer.kind == Layer::sync_batch_norm ? 2 : 1;
    }
    if (p.mistake == Mistake::unknown_name) p.options.ignore.emplace_back("layer");
  }

  void choose_nodes() {
    Program& p = program_;
    const int head = static_cast<int>(p.layers.size()) - 1;
    std::vector<Node> uses(head);
    for (int layer = 0; layer < head; ++layer) uses[layer].layer = layer;
    while (take("a layer used twice", 40)) {
      // A norm's second use would change buffers that its first has saved for backward.
      const int layer = below(head);
      if (p.layers[layer].kind >= Layer::batch_norm) continue;
      uses.insert(uses.begin() + below(static_cast<int>(uses.size()) + 1), {.layer = layer});
    }
    // Every rank must run a `SyncBatchNorm` and its backward. `autograd::grad` leaves that out on a
    // rank where no trained layer precedes it.
    const bool needs_first_layer = sets_by_hand_ && p.has(Layer::sync_batch_norm);
    for (Node& use : uses) {
      const bool is_needed = p.layers[*use.layer].kind == Layer::sync_batch_norm ||
                             (use.layer == 0 && needs_first_layer);
      use.is_branch =
          take("unused branches", 25, p.options.find_unused && is_correct() && !is_needed);
    }
    uses.push_back({.layer = head});
    // `autograd::grad` cannot see into a segment.
    p.nodes = take("recomputed segments", 65, !sets_by_hand_) ? cut(uses, 0) : uses;
    number(p.nodes);

    for (Step& step : p.steps) {
      if (step.fails) choose_failures(step);
    }
  }

  std::vector<Node> cut(const std::vector<Node>& uses, int depth) {
    std::vector<Node> nodes;
    for (auto next = uses.begin(); next != uses.end();) {
      const auto end = next + 1 + below(std::min(3, static_cast<int>(uses.end() - next)));
      if (depth == 0 ? below(3) != 0 : take("nested segments", 30, depth < 3)) {
        nodes.push_back({.segment = cut({next, end}, depth + 1)});
      } else {
        nodes.insert(nodes.end(), next, end);
      }
      next = end;
    }
    return nodes;
  }

  void number(std::vector<Node>& nodes) {
    for (Node& node : nodes) {
      node.id = ++node_count_;
      number(node.segment);
    }
  }

  void choose_failures(Step& step) {
    const auto draw = [&] {
      return Turn{Turn::backward, below(program_.passes), below(node_count_ + 1)};
    };
    const Turn common = draw();
    int failing = 0;
    for (Turn& turn : step.turns) {
      if (turn.kind != Turn::backward) continue;
      if (failing != 0 && !step.fails_alike && take("a failure on some ranks only", 50)) continue;
      turn = step.fails_alike ? common : draw();
      ++failing;
    }
    // So that it is not always the first rank that is sure to fail.
    if (all_ranks_work_)
      std::ranges::rotate(step.turns, step.turns.begin() + below(program_.ranks));
  }

  void choose_optimizer() {
    Program& p = program_;
    // After a failure, the gradients that `zero_grad(false)` keeps depend on where it came. Only
    // plain SGD treats a zero gradient as it does none.
    if (fails_ && p.keeps_zeroed_gradients) return;
    p.optimizer = take("Adam", 25, !stays_sparse_ && !p.has(Layer::complex_linear)) ? Program::adam
                  : take("weight decay", 50, !stays_sparse_)                        ? Program::decay
                                                             : Program::momentum;
  }

  void choose_changes_within_steps() {
    Program& p = program_;
    p.halves = take("gradients changed between exchanges", 60,
                    p.accumulation == Accumulation::every_pass && all_ranks_work_);
    // A norm would count the rows of the dropped pass.
    const bool may_drop = all_ranks_work_ && !sets_by_hand_ && !p.has(Layer::batch_norm) &&
                          !p.has(Layer::sync_batch_norm);
    p.drops_steps =
        take("dropped steps", 50,
             may_drop && (p.options.passes_per_step > 1 || p.wrapper == Wrapper::sharded));
    p.discards_pass = take("a counted pass that is discarded", 40,
                           may_drop && !p.drops_steps && p.accumulation == Accumulation::counted);
    if (p.discards_pass) ++p.options.passes_per_step;
  }

  std::mt19937 random_;
  Program program_;
  int node_count_ = 0;
  bool sets_by_hand_ = false;
  bool all_ranks_work_ = true;
  bool fails_ = false;
  bool fails_unlike_ = false;
  bool stays_sparse_ = false;
};

}  // namespace cohort::test::loops
