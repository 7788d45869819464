// What saving and loading a checkpoint share: checking shards, reaching their memory, and letting
// rank 0 decide for all ranks.
#pragma once

#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include "call/buffers.hpp"
#include "checkpoint/save_plan.hpp"
#include "cohort/plugin.h"
#include "cohort/sharded.hpp"

namespace cohort::detail {

/// The most bytes of a device's memory that are on the host at a time.
inline constexpr std::size_t device_chunk_bytes = scratch_limit;

/// Throws an `Error` that names the tensor if a shard contradicts itself.
std::vector<ShardOutline> outline_shards(const std::vector<Shard>& shards);

/// Returns once the work on `options.stream` is done, if any shard is on a device.
void await_shards(const std::vector<Shard>& shards, const Communicator& comm,
                  const CallOptions& options);

/// Copies bytes from a device to the host or back, and waits. It is ordered on no stream.
void copy_with_device(const cohort_accelerator* accelerator, ConstBuffer from, Buffer to);

/// One collective call on a checkpoint. Whichever rank fails in one of its steps, all of them throw
/// the same `Error`, which starts with "cannot <verb> <folder>".
class CheckpointCall {
 public:
  /// Waits until this process has written its part of the save in the background, if there is one.
  CheckpointCall(std::string verb, std::filesystem::path folder, Communicator comm,
                 const CallOptions& options);

  /// Each rank makes a request. Rank 0 turns all of them into an answer for each rank.
  template <class Ask, class Decide>
  [[nodiscard]] auto consult(const Ask& ask, const Decide& decide) const {
    using Request = std::invoke_result_t<Ask>;
    using Answer = typename std::invoke_result_t<Decide, std::vector<Request>>::value_type;
    return decode<Answer>(consult_bytes([&] { return encode(ask()); },
                                        [&](const std::vector<std::string>& requests) {
                                          std::vector<std::string> answers;
                                          for (const Answer& each :
                                               decide(decode_each<Request>(requests)))
                                            answers.push_back(encode(each));
                                          return answers;
                                        }));
  }

  /// What `find()` returns on rank 0, once all ranks have arrived.
  template <class Find>
  [[nodiscard]] auto ask_first_rank(const Find& find) const {
    std::invoke_result_t<Find> found{};
    static_cast<void>(consult([] { return 0; },
                              [&](const std::vector<int>& ranks) {
                                found = find();
                                return ranks;
                              }));
    return comm_.broadcast_value(found, 0, options_);
  }

  /// Runs `action` on every rank, and returns once all have.
  void run_everywhere(const std::function<void()>& action) const;

  [[nodiscard]] const std::filesystem::path& folder() const { return folder_; }
  [[nodiscard]] const Communicator& comm() const { return comm_; }
  /// The text of an error of this call.
  [[nodiscard]] std::string describe(const std::string& cause) const;

 private:
  using Texts = std::vector<std::string>;

  [[nodiscard]] std::string consult_bytes(const std::function<std::string()>& ask,
                                          const std::function<Texts(const Texts&)>& decide) const;
  [[nodiscard]] Texts gather(const std::string& own) const;
  [[nodiscard]] std::string scatter(const Texts& all) const;

  std::string verb_;
  std::filesystem::path folder_;
  Communicator comm_;
  CallOptions options_;
};

}  // namespace cohort::detail
