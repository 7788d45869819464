// For backend authors: C++ views of `cohort_call` and `cohort_host`, which plugin.h specifies.
// "Core" is libcohort, which loads the backend. An "instance" is the backend's object for one
// communicator.
#pragma once

#include <chrono>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>

#include "cohort/buffer.hpp"
#include "cohort/plugin.h"

namespace cohort {

class DistModel;

/// One validated operation. It borrows its buffers from the caller, and none of its methods throws.
/// `cohort_call` in plugin.h lists what core promises about it.
class Call {
 public:
  /// Borrows the descriptor, which is valid until the backend's method returns.
  explicit Call(const cohort_call& call) noexcept : call_(&call) {}

  /// What this rank contributes.
  [[nodiscard]] ConstBuffer input() const noexcept { return view(call_->input); }
  /// Where this rank's result goes.
  [[nodiscard]] Buffer output() const noexcept { return view(call_->output); }
  /// A reduction's operator.
  [[nodiscard]] Op op() const noexcept { return static_cast<Op>(call_->op); }
  /// The root, where the operation has one.
  [[nodiscard]] int root() const noexcept { return call_->root; }
  /// The rank that a send or an exchange sends to, or -1.
  [[nodiscard]] int destination() const noexcept { return call_->destination; }
  /// The rank that a recv or an exchange receives from, or -1.
  [[nodiscard]] int source() const noexcept { return call_->source; }
  /// The stream of a call on device memory, such as a `cudaStream_t`.
  [[nodiscard]] void* stream() const noexcept { return call_->stream; }

  /// The number of elements in the largest block between any two ranks. It is the same on all
  /// ranks.
  [[nodiscard]] std::size_t block_count() const noexcept { return call_->block_count; }
  /// For an operation that splits its input, evenly or not: the number of elements that go to
  /// `rank`.
  [[nodiscard]] std::size_t input_count(int rank) const noexcept {
    return call_->input_counts != nullptr ? call_->input_counts[rank] : call_->block_count;
  }
  /// For an operation that splits its output, evenly or not: the number of elements from `rank`.
  [[nodiscard]] std::size_t output_count(int rank) const noexcept {
    return call_->output_counts != nullptr ? call_->output_counts[rank] : call_->block_count;
  }

  /// The descriptor itself, with the signature and the timeout.
  [[nodiscard]] const cohort_call& raw() const noexcept { return *call_; }

 private:
  static Buffer view(const cohort_buffer& buffer) noexcept {
    return {buffer.data, buffer.count, static_cast<DataType>(buffer.type),
            Device{static_cast<Device::Kind>(buffer.memory), buffer.device}};
  }

  const cohort_call* call_;
};

/// Core's services for one instance. It is cheap to copy, and valid as long as the instance. Any
/// thread may use it, and none of its methods is collective.
class Host {
 public:
  /// Borrows the table.
  explicit Host(const cohort_host& host) noexcept : host_(&host) {}

  /// This process's rank in the instance's communicator.
  [[nodiscard]] int rank() const noexcept { return host_->rank; }
  /// The number of ranks in that communicator.
  [[nodiscard]] int world_size() const noexcept { return host_->world_size; }
  /// This rank's index among the communicator's ranks on its node.
  [[nodiscard]] int local_rank() const noexcept { return host_->local_rank; }
  /// The number of the communicator's ranks on this node.
  [[nodiscard]] int local_size() const noexcept { return host_->local_size; }
  /// The launcher's local rank of this process, or the ordinal in the setting `device_ids`.
  [[nodiscard]] int device_rank() const noexcept { return host_->device_rank; }
  /// The ordinal of this process's device, if it has `count` of them. Throws `std::runtime_error`
  /// if the user has chosen one that is not there.
  [[nodiscard]] int device_among(int count) const {
    if (host_->device_is_chosen == 0 || device_rank() < count) return device_rank() % count;
    throw std::runtime_error("the setting device_ids asks for device " +
                             std::to_string(device_rank()) + ", but this process sees only " +
                             std::to_string(count));
  }
  /// The index of a rank's node.
  [[nodiscard]] int node_of(int rank) const noexcept { return host_->nodes[rank]; }
  /// Whether this node is oversubscribed: it has more ranks than CPUs, so a wait should yield
  /// rather than spin.
  [[nodiscard]] bool crowded() const noexcept { return host_->crowded != 0; }
  /// A numeric address of this node that the other ranks can reach.
  [[nodiscard]] std::string address() const { return host_->address; }
  /// The job's timeout for one call. Core enforces it.
  [[nodiscard]] std::chrono::nanoseconds timeout() const noexcept {
    return std::chrono::nanoseconds(host_->timeout_ns);
  }

  /// In a group's constructor, the instance that it is made from; null for the world.
  [[nodiscard]] DistModel* parent() const noexcept {
    return static_cast<DistModel*>(host_->parent);
  }
  /// For a group, the rank that each of its ranks has in the parent. It is empty for the world.
  [[nodiscard]] std::span<const int> parent_ranks() const noexcept {
    return {host_->parent_ranks,
            host_->parent_ranks != nullptr ? static_cast<std::size_t>(world_size()) : 0};
  }

  /// Writes one line to standard error if the `log` setting admits the level.
  void log(cohort_log_level level, const std::string& message) const {
    host_->log(host_->context, level, message.c_str());
  }

  /// The value of a setting that the backend has listed in `probe`, or nothing if it is unset.
  [[nodiscard]] std::optional<std::string> setting(const std::string& name) const {
    const char* value = host_->setting(host_->context, name.c_str());
    return value != nullptr ? std::optional<std::string>(value) : std::nullopt;
  }

  /// Throws `std::runtime_error` once the job has failed. A constructor that waits for other ranks
  /// must poll it.
  void check_job() const {
    cohort_text error;
    check(host_->check_job(host_->context, &error), error);
  }

  /// Puts at most `COHORT_STORE_VALUE_LIMIT` bytes in the key-value store that this communicator's
  /// ranks share. The store's methods throw `std::runtime_error` once the job has failed.
  void store_set(const std::string& key, std::string_view value) const {
    cohort_text error;
    check(host_->store_set(host_->context, key.c_str(), value.data(), value.size(), &error), error);
  }

  /// Waits until the key is set, and returns its value. A value of more than `expected_size` bytes
  /// costs a second request.
  [[nodiscard]] std::string store_get(const std::string& key,
                                      std::size_t expected_size = 16384) const {
    std::string value;
    std::size_t size = expected_size;
    do {
      value.resize(size);
      cohort_text error;
      check(
          host_->store_get(host_->context, key.c_str(), value.data(), value.size(), &size, &error),
          error);
    } while (size > value.size());
    value.resize(size);
    return value;
  }

  /// Removes a key if it exists. Core removes what is left when the communicator ends.
  void store_delete(const std::string& key) const {
    cohort_text error;
    check(host_->store_delete(host_->context, key.c_str(), &error), error);
  }

  /// Reduces `count` elements of `inputs`, in their order, and writes the result to each of
  /// `outputs`. An output may also be an input.
  void reduce(std::span<void* const> outputs, std::span<const void* const> inputs,
              std::size_t count, DataType type, Op op) const {
    host_->reduce(outputs.data(), outputs.size(), inputs.data(), inputs.size(), count,
                  static_cast<int>(type), static_cast<int>(op));
  }

  /// The table itself.
  [[nodiscard]] const cohort_host& raw() const noexcept { return *host_; }

 private:
  static void check(int status, const cohort_text& error) {
    if (status != COHORT_PLUGIN_OK) throw std::runtime_error(error.text);
  }

  const cohort_host* host_;
};

}  // namespace cohort
