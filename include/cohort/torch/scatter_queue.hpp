// The reduce-scatters of a sharded optimiser that are under way. Not public.
#pragma once

#include <algorithm>
#include <chrono>
#include <deque>
#include <thread>
#include <utility>
#include <vector>

#include "cohort/torch/shard_bucket.hpp"

namespace cohort::detail {

// Each call holds whole gradients, so their number is what bounds a rank's memory. Call the methods
// with grad mode off. On a device, they work on the current stream.
class ScatterQueue {
 public:
  ScatterQueue(Communicator group, Op op, std::size_t most_bytes, const CallOptions& call)
      : group_(std::move(group)),
        op_(op),
        most_bytes_(std::max<std::size_t>(most_bytes, 1 << 20)),
        call_(call) {}

  // Sends the bucket's local gradients. It first makes room, by waiting for earlier calls.
  void send(const ShardBucket& bucket) {
    if (group_.get_world_size() == 1) return bucket.keep_gradients();
    while (!calls_.empty() && (bytes_ > most_bytes_ ? await_oldest() : is_oldest_done()))
      finish_oldest();
    Call call{bucket, bucket.take_gradients(group_.get_world_size()),
              bucket.new_result(group_.get_rank())};
    call.work = bucket.start_scatter(call.in, call.out, op_, group_, call_);
    calls_.push_back(std::move(call));
    bytes_ += bucket.gradient_bytes;
  }

  // Matches the other ranks' calls for these buckets with zeros. It does not wait, and the results
  // are dropped.
  void send_blanks(std::span<const ShardBucket> buckets) {
    if (buckets.empty() || group_.get_world_size() == 1) return;
    const ShardBucket& largest =
        *std::ranges::max_element(buckets, {}, &ShardBucket::gradient_bytes);
    constexpr std::int64_t widest = 16;
    const auto bytes = static_cast<std::int64_t>(largest.gradient_bytes) / widest * widest + widest;
    const at::Tensor in = at::zeros({bytes}, largest.members[0]->slice.options().dtype(at::kByte));
    const at::Tensor out = at::empty_like(in);
    for (const ShardBucket& bucket : buckets) {
      const at::ScalarType type = bucket.members[0]->slice.scalar_type();
      Call call{{}, in.view(type), out.view(type)};
      call.work = bucket.start_scatter(call.in, call.out, op_, group_, call_);
      calls_.push_back(std::move(call));
    }
  }

  // Drops the results of the calls so far, when they come.
  void abandon() {
    for (Call& call : calls_) call.bucket.members.clear();
  }

  // Waits for all calls, and adds their results to the slices' gradients.
  void finish() {
    std::erase_if(on_device_, [](const Work& work) { return work.done(); });
    while (!calls_.empty()) finish_oldest();
    // Where waiting is often in vain, it soon gets short.
    patience_ = std::exchange(has_given_up_, false) ? patience_ / 4 : patience_ * 1.25;
    patience_ = std::clamp(patience_, least_patience, most_patience);
  }

 private:
  static constexpr Seconds least_patience{0.005};
  static constexpr Seconds most_patience{2};

  struct Call {
    ShardBucket bucket;
    at::Tensor in;
    at::Tensor out;
    Work work{};
  };

  [[nodiscard]] bool is_oldest_done() const {
    return calls_.front().in.is_cpu() && calls_.front().work.done();
  }

  // Another rank may hold a bucket back until the end of its pass, and meanwhile need this rank in
  // a collective of its own, such as SyncBatchNorm's. So the wait ends after a while, and then the
  // rest of this pass takes more memory instead. A device's stream waits in place of the host.
  bool await_oldest() {
    if (!calls_.front().in.is_cpu()) return true;
    const auto give_up = std::chrono::steady_clock::now() + patience_;
    while (!is_oldest_done()) {
      has_given_up_ |= std::chrono::steady_clock::now() > give_up;
      if (has_given_up_) return false;
      std::this_thread::sleep_for(std::chrono::microseconds(50));
    }
    return true;
  }

  void finish_oldest() {
    Call call = std::move(calls_.front());
    calls_.pop_front();
    bytes_ -= call.bucket.gradient_bytes;
    if (call.in.is_cpu()) {
      call.work.wait();
    } else {
      call.work.order_stream(handle_of(current_stream(call.in.device())));
      for (const at::Tensor* each : {&call.in, &call.out})
        note_use_on_current_stream(each->storage().data_ptr());
      on_device_.push_back(std::move(call.work));
    }
    call.bucket.accumulate(call.out);
    discard(call.in);
    discard(call.out);
  }

  Communicator group_;
  Op op_;
  std::size_t most_bytes_;
  CallOptions call_;
  std::deque<Call> calls_;
  std::size_t bytes_ = 0;
  Seconds patience_ = most_patience;
  bool has_given_up_ = false;  // In this pass.
  // Destroying a `Work` makes the host wait for it, so those of a device are kept until they are
  // done.
  std::vector<Work> on_device_;
};

}  // namespace cohort::detail
