// Elastic: the loop around an application's steps. The ranks are the business of `Generations`, and
// the state that of `TrackedState`.
#include "cohort/elastic.hpp"

#include <fmt/format.h>

#include <utility>

#include "call/validation.hpp"
#include "cohort/detail/tensor_calls.hpp"
#include "group/compound_calls.hpp"
#include "os/text.hpp"
#include "scope/scope.hpp"
#include "training/silence.hpp"
#include "training/tracked_state.hpp"

namespace cohort {
namespace {

class TrackedBuffer final : public detail::Tracked {
 public:
  explicit TrackedBuffer(Buffer data) : data_(data) {}

  [[nodiscard]] std::string describe() const override {
    return fmt::format("{} {}{}", data_.count(), name_of(data_.type()),
                       data_.device() == Device{} ? "" : " on a device");
  }
  [[nodiscard]] std::vector<Buffer> buffers() override { return {data_}; }

 private:
  Buffer data_;
};

// Sets a flag while it lives.
class RaisedFlag {
 public:
  explicit RaisedFlag(bool& flag) : flag_(flag) { flag_ = true; }
  RaisedFlag(const RaisedFlag&) = delete;
  RaisedFlag& operator=(const RaisedFlag&) = delete;
  ~RaisedFlag() { flag_ = false; }

 private:
  bool& flag_;
};

// Collective, at the end of `run`. Ranks that have committed unequally often hold different states.
void require_same_step(std::uint64_t step) {
  detail::Group& group = detail::Access::group(detail::current());
  const std::vector<std::string> steps =
      all_gather_bytes(group, std::to_string(step), {}, detail::Purpose::results,
                       {.file = "cohort::Elastic::run", .line = 0});
  const auto other =
      std::ranges::find_if(steps, [&](const auto& each) { return each != steps[0]; });
  if (other == steps.end()) return;
  const int rank = static_cast<int>(other - steps.begin());
  group.job().watchdog.fail({detail::Failure::Kind::mismatch, rank,
                             fmt::format("Elastic::run has ended at step {} on rank 0, but at step "
                                         "{} on rank {}; all ranks must make the same commits",
                                         steps[0], *other, rank)});
}

// Whether any Elastic of this process is in `run`.
bool is_any_elastic_running = false;

}  // namespace

class Elastic::State {
 public:
  explicit State(std::uint64_t first_step) : tracked(first_step) {}

  void run(const std::function<void()>& body, const CallOptions& options) {
    if (is_any_elastic_running) throw Error("Elastic::run cannot be called inside another");
    const RaisedFlag any(is_any_elastic_running);
    const RaisedFlag running(is_running);
    const std::shared_ptr<detail::Scope> scope = detail::current_scope();
    generations_ = scope != nullptr ? scope->generations() : nullptr;
    tracked.take_as_initial(generations_ == nullptr || !generations_->is_newcomer(),
                            generations_ != nullptr);
    if (generations_ == nullptr) {
      tracked.synchronize(world(), options);
      return body();
    }

    const detail::Registration sigterm = generations_->leave_on_sigterm();
    generations_->offer(tracked.summary());
    try {
      generations_->agree([&] {
        detail::follow_rank_in_silence(world().is_main_process());
        tracked.synchronize(world(), options);
        generations_->require_enough_ranks();
        body();
        require_same_step(tracked.step());
      });
    } catch (const Error&) {
      tracked.restore();
      throw;
    }
  }

  void commit(const std::function<void()>& apply) {
    if (!is_running) throw Error("Elastic::commit was called outside Elastic::run");
    if (is_committing_) throw Error("Elastic::commit cannot be called inside another");
    detail::Group& group = detail::Access::group(detail::current());
    group.await_device_calls();
    const detail::Activity& activity = group.job().watchdog.activity;
    const unsigned waits = activity.waits();
    {
      const RaisedFlag committing(is_committing_);
      tracked.commit(apply);
    }
    if (activity.waits() != waits && !std::exchange(has_warned_, true)) {
      detail::warn_on_first_rank(
          "a call was made during Elastic::commit; if a rank is lost in such a call, so is the "
          "job's "
          "state, so make it before the commit",
          world());
    }
    if (generations_ != nullptr) generations_->count_commit();
  }

  detail::TrackedState tracked;
  bool is_running = false;

 private:
  detail::Generations* generations_ = nullptr;  ///< Only while it runs in an elastic job.
  bool is_committing_ = false;
  bool has_warned_ = false;
};

Elastic::Elastic(std::uint64_t first_step) : state_(std::make_unique<State>(first_step)) {}

Elastic::~Elastic() = default;

void detail::track(Elastic& elastic, const std::string& name, std::unique_ptr<Tracked> part) {
  if (elastic.state_->is_running) {
    throw Error(fmt::format("Elastic: {} must be tracked before run, so that a newcomer has it too",
                            quote(name)));
  }
  elastic.state_->tracked.add(name, std::move(part));
}

void Elastic::track(const std::string& name, Buffer data) {
  try {
    detail::Request request{Operation::broadcast, {}, data, data, {}, 0};
    detail::validate(request, 0, 1);
  } catch (const Error&) {
    throw Error(fmt::format("Elastic: {} cannot be tracked: {}", detail::quote(name),
                            detail::text_of(std::current_exception())));
  }
  detail::track(*this, name, std::make_unique<TrackedBuffer>(data));
}

void Elastic::run(const std::function<void()>& body, const CallOptions& options) {
  state_->run(body, options);
}

void Elastic::commit(const std::function<void()>& apply) { state_->commit(apply); }

std::uint64_t Elastic::step() const noexcept { return state_->tracked.step(); }

// NOLINTNEXTLINE(readability-convert-member-functions-to-static): it reads best beside `step`.
std::uint64_t Elastic::generation() const { return cohort::generation(); }

}  // namespace cohort
