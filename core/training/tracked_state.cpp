#include "training/tracked_state.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "cohort/detail/replicas.hpp"
#include "cohort/detail/tensor_calls.hpp"
#include "group/access.hpp"
#include "os/text.hpp"

namespace cohort::detail {

void TrackedState::add(const std::string& name, std::unique_ptr<Tracked> part) {
  if (std::ranges::count(parts_, name, &Part::name) != 0)
    throw Error(fmt::format("Elastic: {} is tracked already", quote(name)));
  parts_.push_back({name, std::move(part)});
}

std::vector<std::string> TrackedState::descriptions() const {
  std::vector<std::string> all;
  for (const auto& [name, tracked] : parts_) {
    for (const std::string& line : split(tracked->describe(), '\n'))
      all.push_back(fmt::format("{}: {}", quote(name), line));
  }
  return all;
}

std::string TrackedState::summary() const {
  constexpr std::size_t most_shown = 3;
  std::vector<std::string> lines = descriptions();
  if (lines.empty()) return "nothing";
  const std::uint64_t digest = stable_hash(encode(lines));
  if (lines.size() > most_shown) {
    const std::size_t more = lines.size() - most_shown;
    lines.resize(most_shown);
    lines.push_back(fmt::format("and {} more", more));
  }
  return fmt::format("{} (digest {:016x})", join(lines, ", "), digest);
}

std::vector<Buffer> TrackedState::buffers() const {
  std::vector<Buffer> all;
  for (const Part& part : parts_) {
    for (const Buffer& buffer : part.tracked->buffers()) all.push_back(buffer);
  }
  return all;
}

void TrackedState::take_as_initial(bool can_donate, bool can_regroup) {
  can_regroup_ = can_regroup;
  quality_ = can_donate ? Quality::initial : Quality::none;
  is_kept_ = false;
}

void TrackedState::synchronize(const Communicator& world, const CallOptions& options) {
  restore();
  require_agreement(world, "what Elastic tracks", descriptions(), options);
  struct Claim {
    Quality quality;
    std::uint64_t step;
  };
  // An initial state has no age: rank 0's counts, whatever step the others have loaded.
  const std::vector<Claim> claims = world.all_gather_value(Claim{quality_, step_}, options);
  const auto merit = [](const Claim& claim) {
    return std::pair(claim.quality, claim.quality == Quality::agreed ? claim.step : 0);
  };
  const Claim best = *std::ranges::max_element(claims, {}, merit);
  const int donor = static_cast<int>(std::ranges::max_element(claims, {}, merit) - claims.begin());
  if (best.quality == Quality::none) {
    Access::group(world).job().watchdog.fail(
        {Failure::Kind::peer, -1,
         "the job's state is lost: every rank that held it has gone, or was inside a commit that "
         "failed"});
  }

  // The donor comes first, so it is rank 0 of a group of these.
  std::vector<int> involved{donor};
  for (int rank = 0; rank < std::ssize(claims); ++rank) {
    const bool has_it = best.quality == Quality::agreed && merit(claims[rank]) == merit(best);
    if (rank != donor && !has_it) involved.push_back(rank);
  }
  if (involved.size() > 1 && involved.size() == claims.size()) {
    transfer(world, donor, best.step, options);
  } else if (involved.size() > 1) {
    if (const auto group = world.new_group(involved, options))
      transfer(*group, 0, best.step, options);
  }
  quality_ = Quality::agreed;
  keep();
}

void TrackedState::transfer(const Communicator& comm, int donor, std::uint64_t step,
                            const CallOptions& options) {
  const bool receives = comm.get_rank() != donor;
  std::vector<std::string> values(parts_.size());
  for (std::size_t i = 0; i < parts_.size() && !receives; ++i)
    values[i] = parts_[i].tracked->save();
  values = comm.broadcast_value(values, donor, options);

  // If the donor dies now, the job goes on from what the others had.
  const std::vector<Buffer> memory = buffers();
  if (receives && quality_ != Quality::none && can_regroup_)
    backup_.emplace(memory, options.stream);
  broadcast_packed(memory, "the state of an Elastic", donor, comm, options);
  Access::group(comm).await_device_calls();
  if (!receives) return;

  backup_.reset();
  quality_ = Quality::none;
  is_kept_ = false;
  for (std::size_t i = 0; i < parts_.size(); ++i) parts_[i].tracked->load(values[i]);
  step_ = step;
  quality_ = Quality::agreed;
}

void TrackedState::keep() {
  for (const Part& part : parts_) part.tracked->keep();
  is_kept_ = true;
}

void TrackedState::restore() {
  if (backup_) backup_->restore();
  backup_.reset();
  if (!is_kept_) return;
  for (const Part& part : parts_) part.tracked->roll_back();
}

void TrackedState::commit(const std::function<void()>& apply) {
  const Quality quality = std::exchange(quality_, Quality::none);
  apply();
  keep();
  quality_ = quality;
  ++step_;
}

}  // namespace cohort::detail
