// `CheckpointManager`. The progress is stored as further tensors, whose names start with "cohort.".
#include "cohort/checkpoint_manager.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <set>

#include "checkpoint/reader.hpp"
#include "os/output_file.hpp"
#include "os/printing.hpp"
#include "os/text.hpp"
#include "training/save.hpp"

namespace cohort {
namespace {

namespace fs = std::filesystem;

// A `RunProgress` without the random state, as it is stored.
struct ProgressTensors {
  std::array<std::int64_t, 3> position{};  // The step, the epoch and the batch.
  double score = NAN;

  static constexpr const char* score_name = "cohort.score";

  std::vector<Shard> shards() {
    return {{"cohort.position", position, {position.size()}}, {score_name, {&score, 1}, {}}};
  }
};

std::string random_state_name(int rank) { return fmt::format("cohort.random_state.{}", rank); }

Shard random_state_shard(std::string& bytes, int rank) {
  return {random_state_name(rank), {bytes.data(), bytes.size(), DataType::byte}, {bytes.size()}};
}

std::string step_folder_name(std::uint64_t step) { return fmt::format("step-{:08}", step); }

// The folders below `root` that are named after a step, whether or not they hold a checkpoint.
std::map<std::uint64_t, fs::path> step_folders(const fs::path& root) {
  std::map<std::uint64_t, fs::path> folders;
  if (!fs::exists(root)) return folders;
  for (const fs::directory_entry& entry : fs::directory_iterator(root)) {
    const std::string name = entry.path().filename();
    const auto step = detail::parse_integer(name.substr(name.find('-') + 1));
    if (step && name == step_folder_name(*step) && entry.is_directory())
      folders.emplace(*step, root / name);
  }
  return folders;
}

std::map<std::uint64_t, fs::path> saved_steps(const fs::path& root) {
  std::map<std::uint64_t, fs::path> folders = step_folders(root);
  std::erase_if(folders, [](const auto& entry) {
    return std::ranges::none_of(detail::checkpoint_files(entry.second), detail::is_own_file);
  });
  return folders;
}

double stored_score(const fs::path& folder) try {
  const detail::Catalog catalog = detail::Catalog::read(folder);
  const char* name = ProgressTensors::score_name;
  double score = NAN;
  detail::PieceReader().read(name, catalog.find(name, DataType::float64, {}).pieces, sizeof score,
                             {}, reinterpret_cast<std::byte*>(&score));
  return score;
} catch (const Error&) {
  throw Error(fmt::format("in {}, {}", detail::quote(folder.native()),
                          detail::text_of(std::current_exception())));
}

// The steps that have a score, from the best to the worst.
std::vector<std::uint64_t> steps_by_score(const std::map<std::uint64_t, fs::path>& saved) {
  std::set<std::pair<double, std::uint64_t>> ranking;
  for (const auto& [step, folder] : saved) {
    if (const double score = stored_score(folder); !std::isnan(score))
      ranking.emplace(-score, step);
  }
  std::vector<std::uint64_t> steps;
  steps.reserve(ranking.size());
  for (const auto& entry : ranking) steps.push_back(entry.second);
  return steps;
}

// Also removes what interrupted saves have left, such as those of steps that never came again.
void remove_unkept(const fs::path& root, const CheckpointOptions& options) noexcept try {
  const std::map<std::uint64_t, fs::path> saved = saved_steps(root);
  std::set<std::uint64_t> kept;
  for (auto each = saved.rbegin(); each != saved.rend() && kept.size() < options.keep_last; ++each)
    kept.insert(each->first);
  if (options.keep_best != 0) {
    std::vector<std::uint64_t> best = steps_by_score(saved);
    best.resize(std::min(best.size(), options.keep_best));
    kept.insert(best.begin(), best.end());
  }
  for (const auto& [step, folder] : step_folders(root)) {
    detail::remove_leftovers(folder);
    if (saved.contains(step) ? !kept.contains(step) : fs::is_empty(folder))
      detail::discard_folder(folder);
  }
} catch (...) {
  detail::print_line("no old checkpoint was removed: " + detail::text_of(std::current_exception()));
}

}  // namespace

CheckpointManager::CheckpointManager(fs::path root, const CheckpointOptions& options,
                                     const Communicator& comm)
    : root_(std::move(root)), options_(options), comm_(comm) {
  if (root_.empty()) throw Error("CheckpointManager: the path is empty");
  if (options.keep_last == 0 && options.keep_best == 0)
    throw Error("CheckpointManager: keep_last and keep_best are both 0, so nothing would be kept");
}

fs::path CheckpointManager::save(const RunProgress& progress, const std::vector<Shard>& shards,
                                 const CallOptions& options) {
  wait();
  fs::path folder = root_ / step_folder_name(progress.step);
  const detail::CheckpointCall call("save", folder, comm_, options);
  const fs::path root = call.ask_first_rank([&] {
    if (progress.step > INT64_MAX) throw Error(fmt::format("a step is at most {}", INT64_MAX));
    if (options_.keep_last == 0 && !progress.score)
      throw Error("it has no score, and keep_last is 0, so it would not be kept");
    const auto saved = saved_steps(root_);
    if (!saved.empty() && saved.rbegin()->first > progress.step) {
      throw Error(
          fmt::format("{} is a later step; resume from it, remove it, or choose another "
                      "folder for this run",
                      detail::quote(saved.rbegin()->second.native())));
    }
    return detail::resolve_folder(root_);
  });

  ProgressTensors tensors{
      {static_cast<std::int64_t>(progress.step), static_cast<std::int64_t>(progress.epoch),
       static_cast<std::int64_t>(progress.batch)},
      progress.score.value_or(NAN)};
  std::string random_state = progress.random_state;
  std::vector<Shard> all = tensors.shards();
  if (!random_state.empty()) all.push_back(random_state_shard(random_state, comm_.get_rank()));
  all.insert(all.end(), shards.begin(), shards.end());

  auto save = std::make_unique<detail::Save>(
      folder, all, comm_, options, [root, kept = options_] { remove_unkept(root, kept); });
  options_.in_background ? save->write_in_background(SaveFrom::copy) : save->write();
  pending_ = PendingSave(std::move(save));
  if (!options_.in_background) wait();
  return folder;
}

void CheckpointManager::wait() { pending_.wait(); }

std::optional<fs::path> CheckpointManager::latest(const CallOptions& options) {
  wait();
  return detail::CheckpointCall("search", root_, comm_, options).ask_first_rank([&] {
    const auto saved = saved_steps(root_);
    return saved.empty() ? std::nullopt : std::optional(saved.rbegin()->second);
  });
}

std::optional<fs::path> CheckpointManager::best(const CallOptions& options) {
  wait();
  return detail::CheckpointCall("search", root_, comm_, options).ask_first_rank([&] {
    const auto saved = saved_steps(root_);
    const std::vector<std::uint64_t> steps = steps_by_score(saved);
    return steps.empty() ? std::nullopt : std::optional(saved.at(steps[0]));
  });
}

RunProgress CheckpointManager::load(const fs::path& folder, const std::vector<Shard>& shards,
                                    const CallOptions& options) {
  wait();
  ProgressTensors tensors;
  std::vector<Shard> all = tensors.shards();
  std::string random_state;
  const auto stored = list_sharded(folder, comm_, options);
  if (const auto own = stored.find(random_state_name(comm_.get_rank())); own != stored.end()) {
    random_state.resize(detail::volume_of(own->second.shape));
    all.push_back(random_state_shard(random_state, comm_.get_rank()));
  }
  all.insert(all.end(), shards.begin(), shards.end());
  load_sharded(folder, all, comm_, options);
  const auto [step, epoch, batch] = std::bit_cast<std::array<std::uint64_t, 3>>(tensors.position);
  return {step, epoch, batch,
          std::isnan(tensors.score) ? std::nullopt : std::optional(tensors.score),
          std::move(random_state)};
}

}  // namespace cohort
