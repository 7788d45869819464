#include "training/shard_calls.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>

#include "checkpoint/safetensors.hpp"
#include "cohort/detail/tensor_calls.hpp"
#include "device/polling.hpp"
#include "device/staging_buffers.hpp"
#include "group/access.hpp"
#include "os/text.hpp"
#include "training/background_writer.hpp"

namespace cohort::detail {
namespace {

ShardOutline outline_shard(const Shard& shard) {
  const auto refusal = [&](const std::string& problem) {
    return Error(fmt::format("tensor {} {}", quote(shard.name), problem));
  };
  const bool is_replicated = shard.whole.empty();
  ShardOutline outline{shard.name,
                       shard.data.type(),
                       is_replicated ? shard.shape : shard.whole,
                       {shard.offsets, shard.shape},
                       is_replicated};
  if (is_replicated && shard.offsets.empty()) outline.box = Box::of(shard.shape);
  if (shard.name.empty()) throw refusal("needs a name");
  require_storable_name(shard.name);
  if (shard.data.type() > DataType::float64) throw refusal("has an unknown type");
  if (!is_within_limits(outline.whole)) {
    throw refusal(
        fmt::format("has more than {} dimensions or {} elements", dimension_limit, element_limit));
  }
  // An even split may leave the last ranks with nothing, at offsets beyond the end.
  if (shard.shape.size() == outline.whole.size() && std::ranges::count(shard.shape, 0) != 0) {
    outline.box =
        Box::of(volume_of(outline.whole) == 0 ? outline.whole : Lengths(outline.whole.size()));
  }
  if (!outline.box.lies_within(outline.whole)) {
    throw refusal(fmt::format(
        "has a piece of shape {} at the offsets {}, which {}", name_lengths(shard.shape),
        name_lengths(shard.offsets),
        is_replicated ? "needs a whole shape" : "does not fit into " + name_lengths(shard.whole)));
  }
  if (shard.data.count() != outline.box.volume()) {
    throw refusal(fmt::format("has {} elements, but its shape {} takes {}", shard.data.count(),
                              name_lengths(shard.shape), outline.box.volume()));
  }
  if (shard.data.data() == nullptr && shard.data.count() != 0) throw refusal("has a null pointer");
  return outline;
}

// What a step has returned, or else its error's text and the world rank that it blames.
using StepResult = std::tuple<std::string, std::optional<std::string>, int>;

}  // namespace

std::vector<ShardOutline> outline_shards(const std::vector<Shard>& shards) {
  std::vector<ShardOutline> outlines;
  outlines.reserve(shards.size());
  for (const Shard& shard : shards) outlines.push_back(outline_shard(shard));
  return outlines;
}

void await_shards(const std::vector<Shard>& shards, const Communicator& comm,
                  const CallOptions& options) {
  Group& group = Access::group(comm);
  Device awaited;
  for (const Shard& shard : shards) {
    if (shard.data.device() == Device{} || shard.data.count() == 0) continue;
    const DeviceRuntime runtime(group.job().accelerator(), shard.data.device());
    try {
      runtime.check_memory(shard.data.data());
    } catch (const Error&) {
      throw Error(
          fmt::format("tensor {}: {}", quote(shard.name), text_of(std::current_exception())));
    }
    if (std::exchange(awaited, shard.data.device()) == shard.data.device()) continue;
    const DeviceRuntime::Owned event = runtime.new_event();
    runtime.record(event, options.stream);
    poll_until(group.job().failure, [&] { return runtime.has_passed(event); });
    // A collective that has failed on the stream leaves garbage, which must not be saved.
    group.await_device_calls();
  }
}

void copy_with_device(const cohort_accelerator* accelerator, ConstBuffer from, Buffer to) {
  StagingLease staging(
      DeviceRuntime(accelerator, from.device() == Device{} ? to.device() : from.device()));
  staging->copy_through(from, to, FailureLatch());
}

CheckpointCall::CheckpointCall(std::string verb, std::filesystem::path folder, Communicator comm,
                               const CallOptions& options)
    : verb_(std::move(verb)),
      folder_(std::move(folder)),
      comm_(std::move(comm)),
      options_(options) {
  options_.stream = nullptr;
  BackgroundWriter::await_latest();
}

void CheckpointCall::run_everywhere(const std::function<void()>& action) const {
  static_cast<void>(consult_bytes(
      [&] {
        action();
        return std::string();
      },
      [](const Texts& requests) { return requests; }));
}

std::string CheckpointCall::describe(const std::string& cause) const {
  return fmt::format("cannot {} {}: {}", verb_, quote(folder_.native()), cause);
}

std::string CheckpointCall::consult_bytes(const std::function<std::string()>& ask,
                                          const std::function<Texts(const Texts&)>& decide) const {
  StepResult own;
  try {
    if (folder_.empty()) throw Error("the path is empty");
    own = {ask(), std::nullopt, -1};
  } catch (...) {
    const int rank = comm_.to_world_rank(comm_.get_rank());
    own = {"", fmt::format("on rank {}, {}", rank, text_of(std::current_exception())), rank};
  }
  const std::filesystem::path normal = (folder_ / "").lexically_normal();
  const Texts gathered = gather(encode(std::pair(normal, own)));

  Texts answers;
  try {
    Texts requests;
    for (const std::string& each : gathered) {
      auto [folder, result] = decode<std::pair<std::filesystem::path, StepResult>>(each);
      auto& [request, failure, blamed] = result;
      const int rank = comm_.to_world_rank(static_cast<int>(requests.size()));
      if (failure) throw Error(*failure, blamed);
      if (folder != normal) {
        throw Error(fmt::format("rank {} names the folder {} instead, but all ranks need the same",
                                rank, quote(folder.native())),
                    rank);
      }
      requests.push_back(std::move(request));
    }
    if (comm_.is_main_process()) answers = decide(requests);
    for (std::string& answer : answers) answer = encode(StepResult{answer, std::nullopt, -1});
  } catch (const std::exception& error) {
    const auto* known = dynamic_cast<const Error*>(&error);
    answers.assign(gathered.size(),
                   encode(StepResult{"", describe(text_of(std::current_exception())),
                                     known != nullptr ? known->rank() : -1}));
  }
  auto [answer, failure, blamed] = decode<StepResult>(scatter(answers));
  if (failure) throw Error(*failure, blamed);
  return std::move(answer);
}

// Empty except on rank 0.
CheckpointCall::Texts CheckpointCall::gather(const std::string& own) const {
  const std::size_t size = own.size();
  std::vector<std::size_t> sizes(comm_.get_world_size());
  call_on_tensors({Operation::all_gather, ConstBuffer(&size, 1), sizes,
                   fmt::format("to {} a checkpoint", verb_)},
                  comm_, options_);
  std::string all(comm_.is_main_process() ? std::reduce(sizes.begin(), sizes.end()) : 0, '\0');
  comm_.gather_v(own, all, sizes, 0, options_);
  Texts texts;
  for (std::size_t first = 0; first < all.size(); first += texts.back().size()) {
    texts.push_back(all.substr(first, sizes[texts.size()]));
  }
  return texts;
}

std::string CheckpointCall::scatter(const Texts& all) const {
  std::vector<std::size_t> sizes(comm_.get_world_size());
  for (std::size_t rank = 0; rank < all.size(); ++rank) sizes[rank] = all[rank].size();
  comm_.broadcast(sizes, 0, options_);
  std::string own(sizes[comm_.get_rank()], '\0');
  comm_.scatter_v(join(all, ""), own, sizes, 0, options_);
  return own;
}

}  // namespace cohort::detail
