// Fine-tunes GPT-2 with data, sharded and tensor parallelism, in any mix. docs/gpt2.md shows how.
#include <sys/resource.h>

#include <chrono>
#include <cohort/torch.hpp>
#include <iomanip>
#include <iostream>

#include "arguments.hpp"
#include "model.hpp"

namespace gpt2 {
namespace {

using torch::optim::AdamW;

// The text as rows of `length` + 1 tokens: a sequence, and the token that follows it.
Tensor load_sequences(const Arguments& arguments, const Config& config) {
  const auto stored = cohort::list_sharded(arguments.tokens);
  if (!stored.contains("tokens") || stored.at("tokens").shape.size() != 1)
    throw std::runtime_error(arguments.tokens.string() + " is not a file from tokenise.py");
  const auto count = static_cast<std::int64_t>(stored.at("tokens").shape[0]);
  if (arguments.length > config.positions)
    throw std::runtime_error(c10::str("--length is at most ", config.positions, " for this model"));
  if (count <= arguments.batch * arguments.length) {
    throw std::runtime_error(c10::str("the text has ", count, " tokens, but a step takes ",
                                      (arguments.batch * arguments.length) + 1,
                                      "; lower --batch or --length"));
  }
  const Tensor tokens = torch::empty({count}, torch::kInt);
  cohort::load_sharded(arguments.tokens, cohort::StateDict().add("tokens", tokens));
  return tokens.unfold(0, arguments.length + 1, arguments.length);
}

// Each rank reads only its own pieces. The hub's models differ in their prefix.
void load_pretrained(Transformer& model, const std::filesystem::path& folder) {
  const char* prefix = cohort::list_sharded(folder).contains("wte.weight") ? "" : "transformer";
  cohort::load_sharded(folder, cohort::StateDict().add(prefix, model));
}

// One interface to the two ways of combining the groups' gradients.
class Updater {
 public:
  Updater(Transformer& model, const Arguments& arguments, const cohort::Communicator& data) {
    const torch::optim::AdamWOptions options(arguments.rate);
    if (arguments.shard) {
      sharded_.emplace(cohort::shard_optim<AdamW>(model, options, {}, data));
    } else {
      if (data.get_world_size() > 1) replica_ = cohort::auto_model(model, {}, data);
      plain_.emplace(model.parameters(), options);
    }
  }

  AdamW& optimizer() { return sharded_ ? *sharded_ : *plain_; }

  // Returns the gradient's norm.
  double update(const Tensor& loss) {
    loss.backward();
    const double norm = sharded_ ? sharded_->clip_grad_norm(1.0)
                                 : cohort::clip_grad_norm(plain_->param_groups()[0].params(), 1.0);
    // The norm is the same on all ranks, so all stop, and no checkpoint gets such weights.
    if (!std::isfinite(norm)) throw std::runtime_error("the gradient is not finite; lower --rate");
    optimizer().step();
    optimizer().zero_grad();
    return norm;
  }

 private:
  std::optional<cohort::ShardedOptimizer<AdamW>> sharded_;
  std::optional<cohort::Replica> replica_;
  std::optional<AdamW> plain_;
};

// Collective. The most memory that any rank has had.
long peak_mib() {
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  return cohort::all_reduce_value(usage.ru_maxrss / 1024, cohort::Op::max);
}

// Collective. One step on this group's share of a batch.
void take_step(Transformer& model, Updater& updater, const Tensor& sequences,
               const cohort::Batch& batch, const cohort::Communicator& data, std::uint64_t step,
               const cohort::RankLogger& log) {
  const auto start = std::chrono::steady_clock::now();
  const std::vector<std::int64_t> indices(batch.indices.begin(), batch.indices.end());
  const Tensor rows = sequences.index_select(0, torch::tensor(indices)).to(torch::kLong);
  // The groups' gradients are averaged, so each is weighted by its share of the batch.
  const double weight = 1.0 * indices.size() * data.get_world_size() / batch.global_size;
  const Tensor loss =
      model.words->cross_entropy(model.forward(rows.slice(1, 0, -1)), rows.slice(1, 1)) * weight;
  const double norm = updater.update(loss);
  const double mean = data.all_reduce_value(loss.item<double>(), cohort::Op::avg);
  const cohort::Seconds took = std::chrono::steady_clock::now() - start;
  log.info("step=", step, std::fixed, std::setprecision(5), " loss=", mean, " norm=", norm,
           std::setprecision(3), " seconds=", took.count(),
           " tokens/s=", std::lround(batch.global_size * (rows.size(1) - 1) / took.count()),
           " peak_MiB=", peak_mib());
}

void train(Transformer& model, const Tensor& sequences, const cohort::RankGrid& grid,
           const Arguments& arguments, const cohort::RankLogger& log) {
  const cohort::Communicator& data = grid["data"];
  Updater updater(model, arguments, data);
  cohort::StateDict state;
  state.add("model.transformer", model).add("optimizer", updater.optimizer());
  torch::manual_seed(arguments.seed + data.get_rank());

  cohort::RunProgress progress;
  std::optional<cohort::CheckpointManager> checkpoints;
  if (!arguments.output.empty()) checkpoints.emplace(arguments.output);
  if (const auto latest = checkpoints ? checkpoints->latest() : std::nullopt) {
    cohort::load_sharded(*latest, state);
    progress = checkpoints->load(*latest);
    // The groups may not be those of the saving job, and each must draw one dropout.
    cohort::set_random_state(grid["tensor"].broadcast_value(progress.random_state));
    updater.optimizer().param_groups()[0].options().set_lr(arguments.rate);
    log.info("resumed from ", latest->string());
  }

  const cohort::DistributedSampler sampler(sequences.size(0),
                                           {.seed = arguments.seed,
                                            .tail = cohort::Tail::drop,
                                            .rank = data.get_rank(),
                                            .world_size = data.get_world_size()});
  for (; progress.step < arguments.steps; ++progress.epoch, progress.batch = 0) {
    const auto batches = sampler.batches(progress.epoch, arguments.batch);
    while (progress.batch < batches.size() && progress.step < arguments.steps) {
      take_step(model, updater, sequences, batches[progress.batch++], data, ++progress.step, log);
      const bool is_due =
          progress.step % arguments.save_every == 0 || progress.step == arguments.steps;
      if (!checkpoints || !is_due) continue;
      progress.random_state = cohort::get_random_state();
      log.info("saved ", checkpoints->save(progress, state.shards()).string());
    }
  }
}

void run(const Arguments& arguments, const Config& config, const cohort::RankLogger& log) {
  const cohort::RankGrid grid({{"data"}, {"tensor", arguments.tensor}});
  const int groups = grid["data"].get_world_size();
  if (arguments.batch < groups)
    throw std::runtime_error(c10::str("--batch must be at least ", groups, ", one for each group"));
  const Tensor sequences = load_sequences(arguments, config);
  log.info("backend=", cohort::backend(), " data=", groups, " tensor=", arguments.tensor,
           " shard=", arguments.shard ? "yes" : "no", " sequences=", sequences.size(0));

  torch::manual_seed(arguments.seed);
  Transformer model(config, arguments.dropout, grid["tensor"]);
  load_pretrained(model, arguments.model);
  model.to(arguments.bfloat16 ? torch::kBFloat16 : torch::kFloat);
  train(model, sequences, grid, arguments, log);

  if (arguments.logits.empty()) return;
  const torch::NoGradGuard no_grad;
  model.eval();
  const Tensor first = sequences.slice(0, 0, 1).slice(1, 0, -1).to(torch::kLong);
  const Tensor logits = model.words->logits(model.forward(first))[0];
  cohort::save_sharded(arguments.logits, cohort::StateDict().add("logits", logits));
}

}  // namespace
}  // namespace gpt2

int main(int argc, char** argv) try {
  const gpt2::Arguments arguments = gpt2::parse_arguments(argc, argv);
  const gpt2::Config config(arguments.model / "config.json");
  const cohort::RankLogger log("gpt2", {.folder = arguments.output});
  cohort::Parallel parallel(arguments.backend, {.nproc_per_node = arguments.nproc});
  parallel.run([&](int /*local_rank*/) { gpt2::run(arguments, config, log); });
} catch (const std::exception& error) {
  std::cerr << "gpt2: " << error.what() << '\n';
  return 1;
}
