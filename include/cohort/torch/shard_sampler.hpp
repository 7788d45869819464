// A libtorch sampler that yields this rank's share of each global batch, and tracks its position so
// that a job can resume.
#pragma once

#include <torch/data/samplers/base.h>
#include <torch/data/samplers/serialize.h>
#include <torch/serialize/archive.h>

#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include "cohort/detail/loader_passes.hpp"
#include "cohort/error.hpp"
#include "cohort/sampler.hpp"
#include "cohort/torch/version.hpp"

namespace cohort {
namespace detail {

template <class Dataset>
class ShardLoaderImpl;

// The next batch that the training loop has yet to get.
struct DataPosition {
  std::uint64_t epoch = 0;
  std::size_t batch = 0;

  friend bool operator==(const DataPosition&, const DataPosition&) = default;

  void save(torch::serialize::OutputArchive& archive) const {
    archive.write("epoch", c10::IValue(static_cast<std::int64_t>(epoch)));
    archive.write("batch", c10::IValue(static_cast<std::int64_t>(batch)));
  }

  static DataPosition load(torch::serialize::InputArchive& archive) {
    c10::IValue epoch;
    c10::IValue batch;
    if (!archive.try_read("epoch", epoch) || !archive.try_read("batch", batch) || !epoch.isInt() ||
        !batch.isInt() || batch.toInt() < 0) {
      throw Error("this archive does not hold the epoch and batch of a loader or a ShardSampler");
    }
    return {static_cast<std::uint64_t>(epoch.toInt()), static_cast<std::size_t>(batch.toInt())};
  }
};

// One pass over this rank's shares of an epoch. A share is first fetched, and later delivered to
// the training loop. A loader with workers fetches ahead, and may deliver out of order.
class EpochPass {
 public:
  struct Share {
    std::size_t number;  // The number of its global batch within the epoch.
    std::vector<std::size_t> indices;
    std::size_t padding;
    bool is_delivered = false;
  };

  EpochPass(std::shared_ptr<const DistributedSampler> sampler, DataPosition start,
            std::size_t global_size)
      : sampler_(std::move(sampler)), pass_{global_size, start.epoch, start.batch} {
    std::size_t number = start.batch;
    for (Batch& batch : sampler_->batches(start.epoch, global_size, start.batch)) {
      const std::size_t padding = count_padding(*sampler_, global_size, number, batch);
      if (!batch.indices.empty()) shares_.push_back({number, std::move(batch.indices), padding});
      ++number;
    }
  }

  std::optional<std::vector<std::size_t>> fetch() {
    if (fetched_ == shares_.size()) return std::nullopt;
    return shares_[fetched_++].indices;
  }

  // Records that the training loop has got the share that was fetched as number `index`. No index
  // means that the pass has ended.
  void deliver(std::optional<std::size_t> index) {
    report_once(!index);
    if (!index) {
      is_over_ = true;
      return;
    }
    shares_[*index].is_delivered = true;
    deliveries_.push_back(*index);
    while (first_undelivered_ < shares_.size() && shares_[first_undelivered_].is_delivered)
      ++first_undelivered_;
  }

  [[nodiscard]] DataPosition position() const {
    if (is_over_) return {pass_.epoch + 1, 0};
    return {pass_.epoch, first_undelivered_ == 0 ? pass_.first_batch
                                                 : shares_[first_undelivered_ - 1].number + 1};
  }

  [[nodiscard]] bool is_under_way() const { return !deliveries_.empty() && !is_over_; }
  [[nodiscard]] std::size_t fetched() const { return fetched_; }
  [[nodiscard]] std::size_t deliveries() const { return deliveries_.size(); }
  [[nodiscard]] const Share& delivery(std::size_t n) const { return shares_[deliveries_[n]]; }

 private:
  // Reports this pass to the control plane, which warns if the ranks are in different epochs. The
  // pass's `moment` is a digest of the collectives made before it. The report goes out once that
  // digest changes, which shows that the loop makes collectives, or else at the end of the pass.
  void report_once(bool at_end) {
    if (deliveries_.empty()) {
      pass_.moment = at_end ? 0 : current_moment(*sampler_);
    } else if (pass_.moment != 0) {
      const bool is_quiet = current_moment(*sampler_) == pass_.moment;
      if (is_quiet && !at_end) return;
      report_pass(*sampler_, pass_, is_quiet);
      pass_.moment = 0;
    }
  }

  std::shared_ptr<const DistributedSampler> sampler_;
  LoaderPass pass_;  // Its moment is 0 once there is nothing to report.
  std::vector<Share> shares_;
  std::vector<std::size_t> deliveries_;
  std::size_t fetched_ = 0;
  std::size_t first_undelivered_ = 0;
  bool is_over_ = false;
};

}  // namespace detail

/// A `DistributedSampler` as a libtorch sampler. The batch size that it is asked for is the global
/// one. Each pass over the loader is the next epoch, and an empty share is skipped. Pass it to
/// `auto_dataloader`. Nothing here is collective.
///
/// It stays linked to the loaders that `auto_dataloader` makes from it: `epoch`, `batch` and `save`
/// report the position of the one that advanced last, and `set_epoch` and `load` set that of all.
class ShardSampler : public torch::data::samplers::Sampler<> {
 public:
  /// To resume, name the first pass's epoch and the batch at which it starts.
  explicit ShardSampler(DistributedSampler sampler, std::uint64_t epoch = 0,
                        std::size_t first_batch = 0)
      : sampler_(std::make_shared<const DistributedSampler>(std::move(sampler))) {
    assign_to_copies({epoch, first_batch});
  }

  /// A copy starts at this sampler's position, and is independent from then on.
  ShardSampler(const ShardSampler& other) : ShardSampler(other, Linked()) {
    const detail::DataPosition now = latest();
    apply_assignment();
    shared_ = std::make_shared<Shared>();
    assignments_seen_ = 0;
    if (now != position_) pass_.reset();
    move_to(now);
  }
  ShardSampler& operator=(const ShardSampler& other) { return *this = ShardSampler(other); }
  ShardSampler(ShardSampler&&) = default;
  ShardSampler& operator=(ShardSampler&&) = default;

  /// The epoch of the next batch. After a whole pass, that is the next epoch.
  [[nodiscard]] std::uint64_t epoch() const { return latest().epoch; }

  /// The number of the next global batch within its epoch.
  [[nodiscard]] std::size_t batch() const { return latest().batch; }

  /// Makes the next pass start at this batch of this epoch.
  void set_epoch(std::uint64_t epoch, std::size_t first_batch = 0) {
    assign_to_copies({epoch, first_batch});
  }

  /// Moves on to the next epoch, unless this one has not begun. Throws `Error` for a new size.
  void reset(std::optional<std::size_t> new_size = std::nullopt) override {
    if (new_size) throw Error("a ShardSampler cannot change its size");
    apply_assignment();
    if (pass_ && follows_pass_ && pass_->is_under_way()) move_to({position_.epoch + 1, 0});
    pass_.reset();
  }

  /// This rank's share of the next global batch, or nothing at the end of the epoch.
  std::optional<std::vector<std::size_t>> next(std::size_t global_size) override {
    std::optional<std::vector<std::size_t>> indices = fetch(global_size);
    deliver(indices ? std::optional(pass_->fetched() - 1) : std::nullopt);
    return indices;
  }

  /// Writes `epoch()` and `batch()`.
  void save(torch::serialize::OutputArchive& archive) const override { latest().save(archive); }

  /// Resumes from where `save` was called. Throws `Error` if the archive holds something else.
  void load(torch::serialize::InputArchive& archive) override {
    assign_to_copies(detail::DataPosition::load(archive));
  }

 private:
  template <class Dataset>
  friend class detail::ShardLoaderImpl;

  // Makes the copy that a loader holds, which shares its `Shared` with the original.
  struct Linked {};
  ShardSampler(const ShardSampler& other, Linked /*tag*/)
      : sampler_(other.sampler_),
        shared_(other.shared_),
        assignments_seen_(other.assignments_seen_),
        position_(other.position_),
        pass_(other.pass_),
        follows_pass_(other.follows_pass_) {}

  // What a sampler shares with its loaders' copies, which may be on different threads.
  struct Shared {
    std::mutex mutex;
    detail::DataPosition latest;    // The position of the copy that advanced last.
    detail::DataPosition assigned;  // The position that `set_epoch` or `load` last gave all copies.
    std::uint64_t assignments = 0;  // How often that has happened.
  };

  [[nodiscard]] detail::DataPosition latest() const {
    const std::lock_guard lock(shared_->mutex);
    return shared_->latest;
  }

  // This copy's position, taking into account an assignment that it has not yet applied.
  [[nodiscard]] detail::DataPosition own_position() const {
    const std::lock_guard lock(shared_->mutex);
    return assignments_seen_ == shared_->assignments ? position_ : shared_->assigned;
  }

  void apply_assignment() {
    const std::lock_guard lock(shared_->mutex);
    if (std::exchange(assignments_seen_, shared_->assignments) == shared_->assignments) return;
    position_ = shared_->assigned;
    follows_pass_ = false;
  }

  void move_to(detail::DataPosition position) {
    const std::lock_guard lock(shared_->mutex);
    position_ = shared_->latest = position;
  }

  // Sets this copy's position. A pass that is in progress continues, but no longer updates it.
  void assign(detail::DataPosition position) {
    apply_assignment();
    follows_pass_ = false;
    move_to(position);
  }

  void assign_to_copies(detail::DataPosition position) {
    pass_.reset();
    const std::lock_guard lock(shared_->mutex);
    shared_->latest = shared_->assigned = position;
    ++shared_->assignments;
  }

  std::optional<std::vector<std::size_t>> fetch(std::size_t global_size) {
    if (!pass_) {
      apply_assignment();
      pass_.emplace(sampler_, position_, global_size);
      follows_pass_ = true;
    }
    return pass_->fetch();
  }

  void deliver(std::optional<std::size_t> index) {
    if (!pass_) return;
    pass_->deliver(index);
    apply_assignment();
    if (follows_pass_) move_to(pass_->position());
  }

  std::shared_ptr<const DistributedSampler> sampler_;
  std::shared_ptr<Shared> shared_ = std::make_shared<Shared>();
  std::uint64_t assignments_seen_ = 0;
  detail::DataPosition position_;
  std::optional<detail::EpochPass> pass_;
  bool follows_pass_ = false;  // Each delivery of `pass_` updates `position_`.
};

}  // namespace cohort
