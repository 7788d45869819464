#include "cohort/gradient_sync.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cstring>
#include <functional>
#include <mutex>

#include "call/packing.hpp"
#include "cohort/coordinator.hpp"
#include "cohort/detail/replicas.hpp"
#include "device/stream_join.hpp"
#include "group/access.hpp"
#include "os/text.hpp"
#include "training/bucket_labels.hpp"
#include "training/exchange_setup.hpp"
#include "training/gradient_math.hpp"
#include "training/joining.hpp"

namespace cohort {
namespace {

// The first bucket is small so that traffic starts early in the backward pass.
constexpr std::size_t first_bucket_bytes = 1U << 20U;
constexpr std::size_t usual_bucket_bytes = 25U << 20U;
constexpr std::size_t alignment = 64;
constexpr std::size_t most_elements = std::size_t{1} << 48U;

struct Bucket {
  std::string name;
  DataType type = DataType::float32;
  std::size_t count = 0;
  std::vector<std::size_t> members;  // Indices of parameters.
  std::vector<std::size_t> starts;   // Where each one's gradient begins.

  Buffer data;
  Buffer sent;  // What travels: `data` itself, or its compressed copy.

  std::size_t ready_count = 0;
  bool started = false;
  Work work;
  // On a device: the streams on which its gradients were written in this step.
  std::optional<detail::StreamJoin> writers;
};

// Gradients arrive in about the reverse of the parameters' order. Types cannot share a bucket.
std::vector<Bucket> plan_buckets(const std::vector<Parameter>& parameters,
                                 std::optional<std::size_t> limit) {
  std::vector<Bucket> buckets;
  detail::Packer<DataType> packer(limit.value_or(usual_bucket_bytes),
                                  limit.value_or(first_bucket_bytes));
  for (std::size_t index = parameters.size(); index-- != 0;) {
    const Parameter& parameter = parameters[index];
    const std::size_t unit = alignment / size_of(parameter.type);
    const std::size_t padded = (parameter.count + unit - 1) / unit * unit;
    const std::size_t open = packer.add(parameter.type, padded * size_of(parameter.type));
    if (open == buckets.size()) buckets.emplace_back().type = parameter.type;
    Bucket& bucket = buckets[open];
    bucket.members.push_back(index);
    bucket.starts.push_back(bucket.count);
    bucket.count += padded;
  }
  // A bucket is full once its earliest parameter is, and they start in the order of this list.
  std::ranges::sort(buckets, std::greater(), [](const Bucket& b) { return b.members.back(); });
  for (std::size_t i = 0; i < buckets.size(); ++i) {
    Bucket& bucket = buckets[i];
    bucket.name = fmt::format("bucket {}: {:.200}", i, parameters[bucket.members.back()].name);
    if (bucket.members.size() > 1) {
      bucket.name += fmt::format(" to {:.200}", parameters[bucket.members.front()].name);
    }
  }
  return buckets;
}

void validate(const std::vector<Parameter>& parameters, const GradientSyncOptions& options) {
  if (options.passes_per_step < 1) {
    throw Error(fmt::format("GradientSync: passes_per_step must be at least 1, not {}",
                            options.passes_per_step));
  }
  for (const Parameter& parameter : parameters) {
    if (!is_floating(parameter.type) || parameter.count > most_elements) {
      throw Error(
          fmt::format("GradientSync: parameter {} is {} {}, but must be floating-point and "
                      "have at most 2^48 elements",
                      detail::quote(parameter.name), parameter.count, name_of(parameter.type)));
    }
  }
}

std::vector<std::string> describe(const std::vector<Parameter>& parameters,
                                  const GradientSyncOptions& options) {
  constexpr std::array combines{"average", "sum", "adasum"};
  constexpr std::array compressions{"none", "float16", "bfloat16"};
  std::vector<std::string> items{
      fmt::format("combine = {}", combines.at(static_cast<std::size_t>(options.combine))),
      fmt::format("compression = {}",
                  compressions.at(static_cast<std::size_t>(options.compression))),
      fmt::format("passes_per_step = {}", options.passes_per_step),
      fmt::format("find_unused = {}", options.find_unused),
      options.bucket_bytes ? fmt::format("buckets of {} bytes", *options.bucket_bytes)
                           : "the default buckets"};
  for (const Parameter& parameter : parameters) {
    items.push_back(fmt::format("parameter {} of {} {}", detail::quote(parameter.name),
                                parameter.count, name_of(parameter.type)));
  }
  return items;
}

void zero_on_host(Buffer buffer) {
  if (buffer.device() == Device{} && buffer.count() != 0) {
    std::memset(buffer.data(), 0, buffer.size_bytes());
  }
}

}  // namespace

class GradientSync::State {
 public:
  State(std::vector<Parameter> parameters, GradientSyncOptions options, const Communicator& comm,
        const CallOptions& call)
      : options_(std::move(options)),
        group_(comm),
        failure_(detail::Access::group(comm).job().failure),
        gradients_(parameters.size()) {
    validate(parameters, options_);
    const detail::TrainingSettings settings = detail::training_settings(comm);
    if (!options_.bucket_bytes) options_.bucket_bytes = settings.fusion_bytes;
    detail::require_agreement(comm, "GradientSync", describe(parameters, options_), call);

    // When a bucket starts depends on the rank, so its call cannot share a sequence with the
    // user's.
    group_ = detail::private_group(comm, "GradientSync", call);
    if (settings.negotiated && options_.combine != Combine::adasum) {
      coordinator_.emplace(group_, CoordinatorOptions{}, call);
    }
    buckets_ = plan_buckets(parameters, options_.bucket_bytes);
    provide_memory(call);
    for (Bucket& bucket : buckets_) {
      for (std::size_t i = 0; i < bucket.members.size(); ++i) {
        Parameter& parameter = parameters[bucket.members[i]];
        gradients_[bucket.members[i]] = {std::move(parameter.name),
                                         bucket.data.slice(bucket.starts[i], parameter.count),
                                         &bucket};
      }
    }
    usage_.resize((gradients_.size() / 8) + 1);
    const bool one_call_each = !coordinator_ && options_.combine != Combine::adasum;
    detail::Recorder& recorder = detail::Access::group(group_).recorder();
    labels_ = std::make_shared<detail::BucketLabels>(recorder, one_call_each ? buckets_.size() : 0);
    recorder.set_labeller(std::bind_front(&detail::BucketLabels::describe, labels_));
  }

  struct Gradient {
    std::string name;
    Buffer data;
    Bucket* bucket = nullptr;
    bool ready_in_pass = false;
    bool ready_in_step = false;
    bool used = false;
  };

  Gradient& at(std::size_t index) {
    if (index < gradients_.size()) return gradients_[index];
    throw Error(
        fmt::format("GradientSync: there is no parameter {} among {}", index, gradients_.size()));
  }

  void ready(std::size_t index, const CallOptions& call) {
    const std::lock_guard lock(mutex_);
    Gradient& target = at(index);
    if (target.ready_in_pass) {
      // The pass before may have ended with the job, or with its generation.
      detail::Access::group(group_).job().check();
      throw Error(
          fmt::format("GradientSync: parameter {} is ready twice in one pass; end each "
                      "backward pass with finish()",
                      detail::quote(target.name)));
    }
    Bucket& bucket = *target.bucket;
    if (bucket.writers) bucket.writers->add(call.stream);
    target.ready_in_pass = target.ready_in_step = true;
    if (pass_ + 1 < options_.passes_per_step || options_.combine == Combine::adasum) return;

    if (++bucket.ready_count != bucket.members.size()) return;
    if (coordinator_) return start(bucket, call);
    // The last bucket is left to finish(), whose thread would otherwise only wait for it.
    for (; next_ + 1 < buckets_.size(); ++next_) {
      if (buckets_[next_].ready_count != buckets_[next_].members.size()) break;
      start(buckets_[next_], call);
    }
  }

  void start_remaining(const CallOptions& call) {
    const std::lock_guard lock(mutex_);
    for (Bucket& bucket : buckets_) {
      if (!bucket.started) start(bucket, call);
    }
  }

  bool finish(bool early, const CallOptions& call) {
    const std::lock_guard lock(mutex_);
    if (!early && pass_ + 1 < options_.passes_per_step) {
      ++pass_;
      for (Gradient& each : gradients_) each.ready_in_pass = false;
      return false;
    }
    for (const Gradient& each : gradients_) {
      if (!each.ready_in_step && !options_.find_unused) {
        throw Error(
            fmt::format("GradientSync: parameter {} was not ready in this step; if the "
                        "model can skip parameters, set find_unused",
                        detail::quote(each.name)));
      }
    }
    try {
      exchange(true, call);
    } catch (const PeerError&) {
      detail::advise_join_if_left_early(failure_);
      throw;
    }
    return true;
  }

  // Takes part in one step with zeros, for a rank that has joined. False once all ranks have.
  bool step_without_data(const CallOptions& call) {
    const std::lock_guard lock(mutex_);
    if (!options_.find_unused) throw Error("GradientSync: join() needs the option find_unused");
    require_between_steps("join");
    return exchange(false, call);
  }

  void zero() {
    const std::lock_guard lock(mutex_);
    require_between_steps("zero");
    for (const Bucket& bucket : buckets_) zero_on_host(bucket.data);
  }

 private:
  [[nodiscard]] DataType sent_type(const Bucket& bucket) const {
    if (options_.compression == Compression::none || size_of(bucket.type) <= 2) return bucket.type;
    return options_.compression == Compression::float16 ? DataType::float16 : DataType::bfloat16;
  }

  // The buckets share one allocation, since each allocation is a collective call and may take one
  // of the process's limited memory mappings.
  void provide_memory(const CallOptions& call) {
    const auto bytes_of = [](const Bucket& bucket, DataType type) {
      return ((bucket.count * size_of(type)) + alignment - 1) / alignment * alignment;
    };
    std::size_t total = 0;
    for (const Bucket& bucket : buckets_) {
      if (!options_.allocator) total += bytes_of(bucket, bucket.type);
      if (sent_type(bucket) != bucket.type) total += bytes_of(bucket, sent_type(bucket));
      if (total > most_elements) throw Error("GradientSync: the gradients exceed 2^48 bytes");
    }
    if (total != 0 || !options_.allocator) memory_ = group_.allocate<std::byte>(total, call);

    std::byte* unused = memory_.data();
    const auto take = [&](const Bucket& bucket, DataType type) {
      return Buffer(std::exchange(unused, unused + bytes_of(bucket, type)), bucket.count, type);
    };
    for (Bucket& bucket : buckets_) {
      bucket.data = options_.allocator ? options_.allocator(group_, bucket.count, bucket.type)
                                       : take(bucket, bucket.type);
      if (bucket.data.count() != bucket.count || bucket.data.type() != bucket.type) {
        throw Error(
            "GradientSync: the allocator returned another count or type than it was asked for");
      }
      const bool compresses = sent_type(bucket) != bucket.type;
      if (bucket.data.device() != Device{} && (compresses || options_.combine == Combine::adasum)) {
        throw Error("GradientSync: compression and Adasum need gradients in host memory");
      }
      bucket.sent = compresses ? take(bucket, sent_type(bucket)) : bucket.data;
      if (bucket.data.device() == Device{}) continue;
      bucket.writers.emplace(detail::DeviceRuntime(
          detail::Access::group(group_).job().accelerator(), bucket.data.device()));
    }
  }

  void require_between_steps(std::string_view call) const {
    if (pass_ != 0 || std::ranges::any_of(gradients_, &Gradient::ready_in_step)) {
      throw Error(fmt::format(
          "GradientSync: {}() in the middle of a step would lose gradients; call flush() first",
          call));
    }
  }

  // Fills `sent`, and says how to reduce it. Dividing first keeps a float16 sum from overflowing.
  Reduction prepare_to_send(Bucket& bucket) {
    labels_->begin_step();
    bucket.started = true;
    const bool averages = options_.combine == Combine::average;
    const double share = averages ? 1.0 / group_.get_world_size() : 1;
    if (bucket.sent.type() != bucket.type) {
      detail::compress(bucket.data, bucket.sent, share);
      return Op::sum;
    }
    if (bucket.type == DataType::float16) return {Op::sum, share};
    return averages ? Op::avg : Op::sum;
  }

  void start(Bucket& bucket, CallOptions call) {
    // The last step's call is ordered with the application's stream, so the host need not wait.
    detail::Access::take(bucket.work);
    if (bucket.writers) call.stream = bucket.writers->behind_all(call.stream);
    const Reduction op = prepare_to_send(bucket);
    bucket.work = coordinator_ ? coordinator_->all_reduce(bucket.name, bucket.sent, op, call)
                               : group_.all_reduce_async(bucket.sent, op, call);
  }

  // Completes every bucket and ends the step. Returns whether any rank was active.
  bool exchange(bool active, const CallOptions& call) {
    for (const Gradient& each : gradients_) {
      if (!each.ready_in_step) zero_on_host(each.data);
    }
    for (Bucket& bucket : buckets_) {
      if (bucket.started) continue;
      if (coordinator_ || bucket.data.device() != Device{}) {
        start(bucket, call);
      } else if (const Reduction op = prepare_to_send(bucket);
                 options_.combine == Combine::adasum) {
        labels_->set_bucket(&bucket - buckets_.data());
        detail::adasum(group_, bucket.sent, bucket.starts, call);
        labels_->set_bucket(-1);
      } else {
        group_.all_reduce(bucket.sent, op, call);
      }
    }
    for (Bucket& bucket : buckets_) {
      bucket.data.device() != Device{} ? bucket.work.order_stream(call.stream) : bucket.work.wait();
      if (bucket.sent.type() != bucket.type) detail::expand(bucket.sent, bucket.data);
      bucket.ready_count = 0;
      bucket.started = false;
    }
    next_ = 0;
    pass_ = 0;
    labels_->end_step();
    return share_usage(active, call);
  }

  // Finds the parameters that any rank has used: one bit for each, and one more for being active.
  bool share_usage(bool active, const CallOptions& call) {
    const auto bit = [](std::size_t index) { return static_cast<std::uint8_t>(1U << (index % 8)); };
    std::ranges::fill(usage_, 0);
    for (std::size_t i = 0; i <= gradients_.size(); ++i) {
      if (i < gradients_.size() ? gradients_[i].ready_in_step : active) usage_[i / 8] |= bit(i);
    }
    if (options_.find_unused) group_.all_reduce(usage_, Op::bit_or, call);
    for (std::size_t i = 0; i < gradients_.size(); ++i) {
      gradients_[i].used = (usage_[i / 8] & bit(i)) != 0;
      gradients_[i].ready_in_pass = gradients_[i].ready_in_step = false;
    }
    return (usage_.back() & bit(gradients_.size())) != 0;
  }

  GradientSyncOptions options_;
  Communicator group_;
  const detail::FailureLatch& failure_;
  Allocation<std::byte> memory_;
  std::optional<Coordinator> coordinator_;
  std::vector<Bucket> buckets_;
  std::vector<Gradient> gradients_;
  std::vector<std::uint8_t> usage_;
  std::shared_ptr<detail::BucketLabels> labels_;

  std::mutex mutex_;
  int pass_ = 0;
  std::size_t next_ = 0;  // Without a coordinator, buckets start in order. This one is next.
};

GradientSync::GradientSync(std::vector<Parameter> parameters, const GradientSyncOptions& options,
                           const Communicator& comm, const CallOptions& call)
    : state_(std::make_unique<State>(std::move(parameters), options, comm, call)) {}

GradientSync::GradientSync(GradientSync&& other) noexcept = default;
GradientSync& GradientSync::operator=(GradientSync&& other) noexcept = default;
GradientSync::~GradientSync() = default;

GradientSync::State& GradientSync::state() const {
  if (!state_) throw Error("this GradientSync was moved from");
  return *state_;
}

Buffer GradientSync::buffer(std::size_t index) const { return state().at(index).data; }

Buffer GradientSync::host_buffer(std::size_t index, DataType type) const {
  const State::Gradient& gradient = state().at(index);
  if (gradient.data.type() != type || gradient.data.device() != Device{}) {
    throw Error(fmt::format("GradientSync: parameter {} is not {} in host memory; use buffer()",
                            detail::quote(gradient.name), name_of(type)));
  }
  return gradient.data;
}

void GradientSync::ready(std::size_t index, const CallOptions& options) {
  state().ready(index, options);
}

bool GradientSync::finish(const CallOptions& options) { return state().finish(false, options); }

void GradientSync::flush(const CallOptions& options) { state().finish(true, options); }

bool GradientSync::used(std::size_t index) const { return state().at(index).used; }

void GradientSync::zero() { state().zero(); }

void GradientSync::join(const std::function<void()>& update, const CallOptions& options) {
  while (state().step_without_data(options)) {
    if (update) update();
  }
}

void detail::start_remaining_buckets(GradientSync& sync, const CallOptions& options) {
  sync.state().start_remaining(options);
}

}  // namespace cohort
