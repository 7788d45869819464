#include "backends/gloo/gloo_model.hpp"

#include <gloo/allgather.h>
#include <gloo/allgatherv.h>
#include <gloo/allreduce.h>
#include <gloo/alltoall.h>
#include <gloo/alltoallv.h>
#include <gloo/barrier.h>
#include <gloo/broadcast.h>
#include <gloo/config.h>
#include <gloo/gather.h>
#include <gloo/reduce.h>
#include <gloo/scatter.h>
#include <gloo/types.h>

#include <array>
#include <cstring>

#include "backends/gloo/mesh.hpp"

namespace cohort::gloo_backend {
namespace {

// Gloo matches a send with a receive by a tag that it calls a slot. Its own collectives use the
// slot prefixes from 1 to 8, so these cannot collide with them.
constexpr std::uint8_t exchange_prefix = 0x40;
constexpr std::uint8_t message_prefix = 0x41;

constexpr std::size_t reduce_scratch_bytes = 4 << 20;

// Gloo takes no const pointer, though it only reads its inputs.
std::uint8_t* bytes_of(ConstBuffer buffer) {
  return static_cast<std::uint8_t*>(const_cast<void*>(buffer.data()));
}

template <class Count>
std::vector<Count> counts_of(const Call& call, std::size_t (Call::*count_for)(int) const noexcept,
                             int ranks) {
  std::vector<Count> counts(ranks);
  for (int rank = 0; rank < ranks; ++rank)
    counts[rank] = static_cast<Count>((call.*count_for)(rank));
  return counts;
}

}  // namespace

GlooModel::GlooModel(const Host& host) : host_(host) {
  const auto* parent = static_cast<const GlooModel*>(host.parent());
  mesh_ = Mesh::connect(host, parent != nullptr ? parent->mesh_.get() : nullptr);
}

BackendFacts GlooModel::probe() {
  return {.version = "Gloo " + std::to_string(GLOO_VERSION_MAJOR) + '.' +
                     std::to_string(GLOO_VERSION_MINOR) + '.' + std::to_string(GLOO_VERSION_PATCH),
          .priority = 10};
}

void GlooModel::capabilities(cohort_capabilities& capabilities) const {
  // Gloo resets its connections as it closes them.
  capabilities.flags = COHORT_CLOSES_TOGETHER;
  // Gloo's framing holds some sizes in ints.
  capabilities.max_bytes = 1 << 30;
  // Up to this size, the many steps of Gloo's ring cost more than core's eager round, which sends
  // all of the data in each of a few steps.
  capabilities.eager_bytes = host_.world_size() <= 4 ? 256 << 10 : 64 << 10;
}

void GlooModel::abort() noexcept { mesh_->abort(); }

// The element type only gives Gloo a size. The arithmetic is cohort's, since Gloo has no bfloat16
// or bitwise operators, and its float16 is faulty.
template <class Options>
void GlooModel::set_reduction(Options& options, ConstBuffer in, void* out, Op op) const {
  const auto set_buffers = [&]<class T>(T /*width*/) {
    if (in.data() != out) options.setInput(reinterpret_cast<T*>(bytes_of(in)), in.count());
    options.setOutput(static_cast<T*>(out), in.count());
  };
  switch (size_of(in.type())) {
    case 1:
      set_buffers(std::uint8_t{});
      break;
    case 2:
      set_buffers(std::uint16_t{});
      break;
    case 4:
      set_buffers(std::uint32_t{});
      break;
    default:
      set_buffers(std::uint64_t{});
  }
  options.setReduceFunction(
      [this, type = in.type(), op](void* result, const void* a, const void* b, std::size_t count) {
        host_.reduce(std::array{result}, std::array{a, b}, count, type, op);
      });
}

void GlooModel::barrier(const Call& /*call*/) {
  const SigpipeBlocker sigpipe_blocker;
  gloo::BarrierOptions options(mesh_);
  gloo::barrier(options);
}

void GlooModel::all_reduce(const Call& call) {
  const SigpipeBlocker sigpipe_blocker;
  gloo::AllreduceOptions options(mesh_);
  set_reduction(options, call.input(), call.output().data(), call.op());
  gloo::allreduce(options);
}

// Gloo's reduce needs an output buffer on every rank, not only on the root. Reducing in chunks
// bounds the scratch memory that this takes.
void GlooModel::reduce(const Call& call) {
  const SigpipeBlocker sigpipe_blocker;
  const ConstBuffer in = call.input();
  const bool is_root = host_.rank() == call.root();
  const std::size_t chunk = reduce_scratch_bytes / size_of(in.type());
  if (!is_root)
    scratch_.resize(std::max(scratch_.size(), std::min(in.size_bytes(), reduce_scratch_bytes)));
  for (std::size_t first = 0; first < in.count(); first += chunk) {
    gloo::ReduceOptions options(mesh_);
    set_reduction(options, in.slice(first, std::min(chunk, in.count() - first)),
                  is_root ? call.output().slice(first, 0).data() : scratch_.data(), call.op());
    options.setRoot(call.root());
    gloo::reduce(options);
  }
}

void GlooModel::broadcast(const Call& call) {
  const SigpipeBlocker sigpipe_blocker;
  gloo::BroadcastOptions options(mesh_);
  options.setOutput(bytes_of(call.output()), call.output().count());
  options.setRoot(call.root());
  gloo::broadcast(options);
}

void GlooModel::all_gather(const Call& call) {
  const SigpipeBlocker sigpipe_blocker;
  const std::size_t block = call.block_count();
  std::memmove(bytes_of(call.output()) + (block * host_.rank()), call.input().data(), block);
  gloo::AllgatherOptions options(mesh_);
  options.setOutput(bytes_of(call.output()), call.output().count());
  gloo::allgather(options);
}

void GlooModel::all_gather_v(const Call& call) {
  const SigpipeBlocker sigpipe_blocker;
  std::size_t own = 0;
  for (int rank = 0; rank < host_.rank(); ++rank) own += call.output_count(rank);
  if (const ConstBuffer in = call.input(); in.count() != 0)
    std::memmove(bytes_of(call.output()) + own, in.data(), in.count());
  gloo::AllgathervOptions options(mesh_);
  options.setOutput(bytes_of(call.output()),
                    counts_of<std::size_t>(call, &Call::output_count, host_.world_size()));
  gloo::allgatherv(options);
}

void GlooModel::gather(const Call& call) {
  const SigpipeBlocker sigpipe_blocker;
  gloo::GatherOptions options(mesh_);
  options.setInput(bytes_of(call.input()), call.block_count());
  if (host_.rank() == call.root())
    options.setOutput(bytes_of(call.output()), call.output().count());
  options.setRoot(call.root());
  gloo::gather(options);
}

void GlooModel::scatter(const Call& call) {
  const SigpipeBlocker sigpipe_blocker;
  gloo::ScatterOptions options(mesh_);
  if (host_.rank() == call.root()) {
    std::vector<std::uint8_t*> blocks(host_.world_size());
    for (std::size_t rank = 0; rank < blocks.size(); ++rank)
      blocks[rank] = bytes_of(call.input()) + (rank * call.block_count());
    options.setInputs(std::move(blocks), call.block_count());
  }
  options.setOutput(bytes_of(call.output()), call.block_count());
  options.setRoot(call.root());
  gloo::scatter(options);
}

void GlooModel::all_to_all(const Call& call) {
  const SigpipeBlocker sigpipe_blocker;
  gloo::AlltoallOptions options(mesh_);
  options.setInput(bytes_of(call.input()), call.input().count());
  options.setOutput(bytes_of(call.output()), call.output().count());
  gloo::alltoall(options);
}

void GlooModel::all_to_all_v(const Call& call) {
  const SigpipeBlocker sigpipe_blocker;
  gloo::AlltoallvOptions options(mesh_);
  options.setInput(bytes_of(call.input()),
                   counts_of<std::int64_t>(call, &Call::input_count, host_.world_size()));
  options.setOutput(bytes_of(call.output()),
                    counts_of<std::int64_t>(call, &Call::output_count, host_.world_size()));
  gloo::alltoallv(options);
}

void GlooModel::send(const Call& call) { transfer(call, message_prefix); }

void GlooModel::recv(const Call& call) { transfer(call, message_prefix); }

void GlooModel::exchange(const Call& call) { transfer(call, exchange_prefix); }

void GlooModel::transfer(const Call& call, std::uint8_t slot_prefix) {
  const SigpipeBlocker sigpipe_blocker;
  const auto slot = gloo::Slot::build(slot_prefix, 0);
  std::unique_ptr<gloo::transport::UnboundBuffer> receiving;
  if (call.source() >= 0) {
    receiving = mesh_->createUnboundBuffer(call.output().data(), call.output().count());
    receiving->recv(call.source(), slot);
  }
  if (call.destination() >= 0) {
    const auto sending = mesh_->createUnboundBuffer(bytes_of(call.input()), call.input().count());
    sending->send(call.destination(), slot);
    sending->waitSend();
  }
  if (receiving != nullptr) receiving->waitRecv();
}

}  // namespace cohort::gloo_backend
