// The collective calls that combine one backward pass's gradients for a sharded optimiser. Not
// public.
//
// A "round" reduce-scatters every bucket, in an order that the ranks agree on, and then merges a
// status. A rank sends zeros for a gradient that it lacks, and even after a failure, so the calls
// always match. The status tells when each gradient arrived, and the next round takes that order.
// So a bucket seldom waits for an earlier one, and few whole gradients exist at a time.
#pragma once

#include <torch/csrc/autograd/variable.h>

#include <algorithm>
#include <cstdint>
#include <limits>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "cohort/torch/failure_causes.hpp"
#include "cohort/torch/module_buffers.hpp"
#include "cohort/torch/scatter_queue.hpp"

namespace cohort::detail {

// Call its methods with grad mode off, from one thread at a time, and with no placeholder in place.
// On a device, they work on the current stream.
class ScatterRounds {
 public:
  // Borrows the parameters. Each round also copies `buffers`, from the first rank that ran a pass.
  ScatterRounds(std::span<ShardedParameter> parameters, ModuleBuffers buffers, Op op,
                std::size_t bucket_bytes, const Communicator& group, const CallOptions& call)
      : parameters_(parameters),
        buffers_(std::move(buffers)),
        bucket_bytes_(bucket_bytes),
        group_(group),
        call_(call),
        arrivals_(parameters.size()),
        queue_(group, op, bucket_bytes, call) {
    for (std::size_t index = parameters.size(); index-- != 0;) order_.push_back(&parameters[index]);
    buckets_ = ShardBucket::plan(order_, bucket_bytes_);
  }

  [[nodiscard]] const std::vector<ShardBucket>& buckets() const { return buckets_; }

  // Autograd has added to this parameter's local gradient. Sends the buckets that are complete.
  // `has_nested` says that the pass has begun a nested backward.
  void note_gradient(std::size_t index, bool has_nested) {
    open();
    has_ever_nested_ |= has_nested;
    Arrival& arrival = arrivals_[index];
    if (arrival.count++ == 0 && !arrival.is_sent)
      held_bytes_ += parameters_[index].gradient_bytes();
    arrival.time = ++clock_;
    while (sent_ < buckets_.size() && is_complete(buckets_[sent_])) send_next();
  }

  // Sends the remaining buckets. If this throws, call `abort`.
  void send_remaining() {
    open();
    has_new_buffers_ = buffers_.refresh();
    while (sent_ < buckets_.size()) send_next();
  }

  // Collective. Ends the round after `send_remaining`. If a rank has aborted it, the gradients are
  // dropped, and the result is the error to throw.
  [[nodiscard]] std::optional<Error> finish() {
    Status status = own_status();
    has_run_pass_ |= clock_ != 0;
    const std::vector<Arrival> arrivals = close();
    queue_.finish();
    group_.all_reduce(status.numbers, Op::max, call_);
    if (status.at(Status::aborted) != 0) {
      drop_gradients();
      return FailureCauses(group_, "").hear(call_);
    }
    send_late_parts(status);
    for (std::size_t index = 0; index < parameters_.size(); ++index) {
      if (status.at(Status::used, index) == 0 && !arrivals[index].had_gradient)
        parameters_[index].slice.mutable_grad().reset();
    }
    const int source = status.at(Status::first_with_pass);
    buffers_.broadcast(source == 0 ? 0 : group_.get_world_size() - source,
                       status.at(Status::new_buffers) != 0, group_, call_);
    if (source == 0) return std::nullopt;
    std::ranges::sort(order_, {}, [&](const ShardedParameter* each) {
      const std::ptrdiff_t index = each - parameters_.data();
      return std::pair(status.at(Status::time, index), -index);
    });
    buckets_ = ShardBucket::plan(order_, bucket_bytes_);
    return std::nullopt;
  }

  // On a rank that has failed, starts the calls that match the other ranks' round. It does not wait
  // for those ranks, since they may first need this one in another collective. The gradients are
  // dropped if the failure has `involved` these parameters on any rank.
  void abort(const std::string& cause, bool involved) {
    await_aborted();
    const std::size_t sent = sent_;
    close();
    queue_.abandon();
    if (involved) drop_gradients();
    queue_.send_blanks(std::span(buckets_).subspan(sent));
    Aborted& pending = aborted_.emplace(Status(parameters_.size()), FailureCauses(group_, cause));
    pending.status.at(Status::aborted) = 1;
    pending.status.at(Status::involved) = involved ? 1 : 0;
    pending.merging = group_.all_reduce_async(pending.status.numbers, Op::max, call_);
    pending.telling = pending.causes.tell(call_);
  }

  // Waits for the calls that `abort` has started. Returns whether the gradients were dropped.
  bool await_aborted() {
    if (!aborted_) return false;
    queue_.finish();
    aborted_->merging.wait();
    aborted_->telling.wait();
    const bool was_involved = aborted_->status.at(Status::involved) != 0;
    aborted_.reset();
    for (const ShardedParameter& each : parameters_) {
      if (was_involved) each.slice.mutable_grad().reset();
    }
    return was_involved;
  }

 private:
  // What has happened to one parameter in this round.
  struct Arrival {
    std::int32_t count = 0;     // How often autograd has added to it, as nested passes may.
    std::int32_t expected = 1;  // How often it did so the last time.
    std::int32_t time = 0;      // The value of `clock_` after the latest of those.
    bool is_sent = false;
    bool was_defined = false;   // It had a local gradient when it was sent.
    bool had_gradient = false;  // Its slice had one when the round began.
  };

  // The ranks merge it by taking the maximum of each number.
  struct Status {
    enum OfRound : std::uint8_t {
      aborted,
      involved,
      new_buffers,
      first_with_pass,  // The number of ranks less this rank, if it has run a backward pass.
      round_fields,
    };
    enum OfParameter : std::uint8_t {
      used,
      late,  // It got a further local gradient after it was sent.
      time,
      parameter_fields,
    };

    explicit Status(std::size_t parameters)
        : numbers(std::size_t{round_fields} + (parameters * parameter_fields)) {}
    std::int32_t& at(OfRound field) { return numbers[field]; }
    std::int32_t& at(OfParameter field, std::size_t index) {
      return numbers[std::size_t{round_fields} + (index * parameter_fields) + field];
    }

    std::vector<std::int32_t> numbers;
  };

  struct Aborted {
    Aborted(Status own, FailureCauses texts) : status(std::move(own)), causes(std::move(texts)) {}
    Status status;
    FailureCauses causes;
    Work merging;
    Work telling;
  };

  Arrival& arrival_of(const ShardedParameter* each) { return arrivals_[each - parameters_.data()]; }

  void open() {
    if (std::exchange(is_open_, true)) return;
    await_aborted();
    for (const ShardedParameter& each : parameters_)
      arrival_of(&each).had_gradient = each.slice.grad().defined();
  }

  // Returns what has happened in the round.
  std::vector<Arrival> close() {
    std::vector<Arrival> ended = arrivals_;
    for (Arrival& arrival : arrivals_)
      arrival = {.expected = arrival.count != 0 ? arrival.count : arrival.expected};
    is_open_ = false;
    sent_ = held_bytes_ = 0;
    clock_ = 0;
    return ended;
  }

  // A wrong guess costs only time or memory, since what comes late is sent at the end.
  bool is_complete(const ShardBucket& bucket) {
    return std::ranges::all_of(bucket.members, [&](const ShardedParameter* each) {
      if (arrival_of(each).count >= arrival_of(each).expected) return true;
      // A parameter that is in no graph is skipped, unless a nested backward may yet reach it. Even
      // then it is not waited for once other gradients pile up behind it.
      const bool may_be_hidden = has_ever_nested_ || !has_run_pass_;
      return (!may_be_hidden || held_bytes_ > 2 * bucket_bytes_) &&
             !torch::autograd::impl::try_get_grad_accumulator(each->parameter);
    });
  }

  void send_next() {
    const ShardBucket& bucket = buckets_[sent_];
    for (const ShardedParameter* each : bucket.members) {
      Arrival& arrival = arrival_of(each);
      arrival.is_sent = true;
      arrival.was_defined = each->parameter.grad().defined();
      if (arrival.count != 0) held_bytes_ -= each->gradient_bytes();
    }
    queue_.send(bucket);
    ++sent_;
  }

  Status own_status() {
    Status status(parameters_.size());
    status.at(Status::involved) = 1;
    status.at(Status::new_buffers) = has_new_buffers_ ? 1 : 0;
    if (clock_ != 0)
      status.at(Status::first_with_pass) = group_.get_world_size() - group_.get_rank();
    for (std::size_t index = 0; index < parameters_.size(); ++index) {
      const Arrival& arrival = arrivals_[index];
      const bool is_late = parameters_[index].parameter.grad().defined();
      status.at(Status::late, index) = is_late ? 1 : 0;
      status.at(Status::used, index) = is_late || arrival.was_defined ? 1 : 0;
      // What any rank's pass has skipped goes last from now on.
      status.at(Status::time, index) = arrival.count == 0 && clock_ != 0
                                           ? std::numeric_limits<std::int32_t>::max()
                                           : arrival.time;
    }
    return status;
  }

  void send_late_parts(Status& status) {
    std::vector<ShardedParameter*> late = order_;
    std::erase_if(late, [&](const ShardedParameter* each) {
      return status.at(Status::late, each - parameters_.data()) == 0;
    });
    if (late.empty()) return;
    for (const ShardBucket& bucket : ShardBucket::plan(late, bucket_bytes_)) queue_.send(bucket);
    queue_.finish();
  }

  void drop_gradients() {
    for (ShardedParameter& each : parameters_) {
      each.clear_local_gradient();
      each.slice.mutable_grad().reset();
    }
  }

  std::span<ShardedParameter> parameters_;
  ModuleBuffers buffers_;
  std::size_t bucket_bytes_;
  Communicator group_;
  CallOptions call_;
  std::vector<ShardedParameter*> order_;
  std::vector<ShardBucket> buckets_;

  bool has_run_pass_ = false;
  bool has_ever_nested_ = false;

  bool is_open_ = false;
  bool has_new_buffers_ = false;
  std::vector<Arrival> arrivals_;
  std::int32_t clock_ = 0;      // Counts the gradients that autograd has produced in this round.
  std::size_t sent_ = 0;        // The number of buckets that have been sent.
  std::size_t held_bytes_ = 0;  // Of the gradients that wait for their bucket's turn.
  ScatterQueue queue_;
  std::optional<Aborted> aborted_;
};

}  // namespace cohort::detail
