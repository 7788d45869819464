#include "backends/gloo/gloo_model.hpp"

#include <gloo/barrier.h>
#include <gloo/broadcast.h>
#include <gloo/config.h>

#include "backends/gloo/messages.hpp"
#include "backends/gloo/ring.hpp"

namespace cohort::gloo_backend {
namespace {

// With fewer bytes than this for each rank, a broadcast is quicker down Gloo's tree, which has few
// steps, than around the ring, which keeps every link busy. So is any broadcast within one node.
// Both ways move the same bytes in all.
constexpr std::size_t tree_bytes_per_rank = 32 << 10;

// Sends `to(peer)` straight to each rank, and fills `from(peer)` from each, all at once.
template <class To, class From>
void move_directly(Mesh& mesh, const To& to, const From& from) {
  const SigpipeBlocker sigpipe_blocker;
  Messages messages(mesh);
  for (int distance = 1; distance < mesh.size; ++distance) {
    const int source = (mesh.rank + mesh.size - distance) % mesh.size;
    if (const Buffer data = from(source); data.count() != 0) messages.start_receive(data, source);
  }
  for (int distance = 1; distance < mesh.size; ++distance) {
    const int destination = (mesh.rank + distance) % mesh.size;
    if (const ConstBuffer data = to(destination); data.count() != 0)
      messages.start_send(data, destination);
  }
  copy_block(to(mesh.rank), from(mesh.rank));
  messages.finish_all();
}

}  // namespace

GlooModel::GlooModel(const Host& host) : host_(host) {
  const auto* parent = static_cast<const GlooModel*>(host.parent());
  mesh_ = Mesh::connect(host, parent != nullptr ? parent->mesh_.get() : nullptr);
  ring_ = std::make_unique<Ring>(host, *mesh_);
}

GlooModel::~GlooModel() = default;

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
  // Up to this size, the many steps of the ring cost more than core's eager round, which sends
  // all of the data in each of a few steps.
  capabilities.eager_bytes = host_.world_size() <= 4 ? 256 << 10 : 64 << 10;
}

void GlooModel::abort() noexcept { mesh_->abort(); }

void GlooModel::barrier(const Call& /*call*/) {
  const SigpipeBlocker sigpipe_blocker;
  gloo::BarrierOptions options(mesh_);
  gloo::barrier(options);
}

void GlooModel::all_reduce(const Call& call) {
  const SigpipeBlocker sigpipe_blocker;
  ring_->all_reduce(call.input(), call.output(), call.op());
}

void GlooModel::reduce(const Call& call) {
  const SigpipeBlocker sigpipe_blocker;
  ring_->reduce_scatter(Blocks::single(call.input().count(), call.root(), host_.world_size()),
                        call.input(), call.output(), call.op());
}

void GlooModel::reduce_scatter(const Call& call) {
  const SigpipeBlocker sigpipe_blocker;
  ring_->reduce_scatter(Blocks::of_input(call, host_.world_size()), call.input(), call.output(),
                        call.op());
}

void GlooModel::broadcast(const Call& call) {
  const SigpipeBlocker sigpipe_blocker;
  const Buffer data = call.output();
  const bool spans_nodes = host_.local_size() < host_.world_size();
  if (spans_nodes && data.count() >= tree_bytes_per_rank * host_.world_size()) {
    const Blocks blocks = Blocks::single(data.count(), call.root(), host_.world_size());
    return ring_->all_gather(blocks, blocks.of(data, host_.rank()), data);
  }
  gloo::BroadcastOptions options(mesh_);
  options.setOutput(static_cast<std::uint8_t*>(data.data()), data.count());
  options.setRoot(call.root());
  gloo::broadcast(options);
}

void GlooModel::all_gather(const Call& call) {
  const SigpipeBlocker sigpipe_blocker;
  const Blocks blocks = Blocks::of_output(call, host_.world_size());
  ring_->all_gather(blocks, call.input(), call.output());
}

void GlooModel::gather(const Call& call) {
  const Blocks blocks = Blocks::of_output(call, host_.world_size());
  const bool is_root = host_.rank() == call.root();
  move_directly(
      *mesh_, [&](int peer) { return peer == call.root() ? call.input() : ConstBuffer(); },
      [&](int peer) { return is_root ? blocks.of(call.output(), peer) : Buffer(); });
}

void GlooModel::scatter(const Call& call) {
  const Blocks blocks = Blocks::of_input(call, host_.world_size());
  const bool is_root = host_.rank() == call.root();
  move_directly(
      *mesh_, [&](int peer) { return is_root ? blocks.of(call.input(), peer) : ConstBuffer(); },
      [&](int peer) { return peer == call.root() ? call.output() : Buffer(); });
}

void GlooModel::all_to_all(const Call& call) {
  const Blocks sent = Blocks::of_input(call, host_.world_size());
  const Blocks received = Blocks::of_output(call, host_.world_size());
  move_directly(
      *mesh_, [&](int peer) { return sent.of(call.input(), peer); },
      [&](int peer) { return received.of(call.output(), peer); });
}

void GlooModel::send(const Call& call) { transfer(call, slot_of(SlotPrefix::transfer)); }

void GlooModel::recv(const Call& call) { transfer(call, slot_of(SlotPrefix::transfer)); }

void GlooModel::exchange(const Call& call) { transfer(call, slot_of(SlotPrefix::exchange)); }

void GlooModel::transfer(const Call& call, std::uint64_t slot) {
  const SigpipeBlocker sigpipe_blocker;
  std::unique_ptr<gloo::transport::UnboundBuffer> receiving;
  if (call.source() >= 0) {
    receiving = mesh_->createUnboundBuffer(call.output().data(), call.output().count());
    receiving->recv(call.source(), slot);
  }
  if (call.destination() >= 0) {
    const auto sending = mesh_->createUnboundBuffer(call.raw().input.data, call.input().count());
    sending->send(call.destination(), slot);
    sending->waitSend();
  }
  if (receiving != nullptr) receiving->waitRecv();
}

}  // namespace cohort::gloo_backend
