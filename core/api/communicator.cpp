// The public methods. Each operation becomes a Request, whose fields are in this order: operation,
// options, input, output, reduction, root or peer, input counts, output counts.
#include "cohort/communicator.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "call/description.hpp"
#include "group/access.hpp"
#include "group/compound_calls.hpp"

namespace cohort {
namespace {

Work start(detail::Group& group, detail::Request&& request) {
  return detail::Access::handle(group.call_async(request));
}

detail::Request with_tag(detail::Request request, int tag) {
  request.tag = tag;
  return request;
}

std::size_t bytes_to_allocate(std::size_t count, DataType type, const CallOptions& options) {
  constexpr std::size_t byte_limit = std::size_t{1} << 46U;
  if (type > DataType::float64) {
    throw Error(
        fmt::format("allocate at {}: the type is unknown", detail::name_call_site(options)));
  }
  if (count > byte_limit / size_of(type)) {
    throw Error(fmt::format("allocate at {}: {} elements of {} are more than the limit of 64 TiB",
                            detail::name_call_site(options), count, name_of(type)));
  }
  return count * size_of(type);
}

}  // namespace

using detail::Purpose;

// Queries.

int Communicator::get_rank() const { return group().topology().rank; }
int Communicator::get_world_size() const { return group().topology().size(); }
int Communicator::get_nproc_per_node() const { return group().topology().local_size; }
int Communicator::get_nnodes() const { return group().topology().node_count; }
int Communicator::get_node_rank() const { return group().topology().nodes[get_rank()]; }
bool Communicator::is_main_process() const { return get_rank() == 0; }
std::vector<int> Communicator::ranks_on_node() const { return group().topology().ranks_on_node(); }
std::string Communicator::backend() const { return group().job().backend.name; }
Device Communicator::device() const { return group().job().device; }
Support Communicator::support(Operation operation) const {
  return group().capabilities().support(operation);
}
Support Communicator::support(DataType type, Op op) const {
  return group().capabilities().support(type, op);
}

int Communicator::get_local_rank() const {
  const detail::Topology& topology = group().topology();
  return topology.is_world() ? group().job().placement.local_rank : topology.local_rank;
}

int Communicator::to_world_rank(int rank) const {
  if (rank < 0 || rank >= get_world_size()) {
    throw Error(
        fmt::format("to_world_rank was given rank {}, but this communicator has ranks 0 to {}",
                    rank, get_world_size() - 1));
  }
  return group().topology().members[rank];
}

std::optional<int> Communicator::from_world_rank(int world_rank) const {
  const std::vector<int>& members = group().topology().members;
  const auto found = std::find(members.begin(), members.end(), world_rank);
  if (found == members.end()) return std::nullopt;
  return static_cast<int>(found - members.begin());
}

void Communicator::set_name(const std::string& name) const {
  constexpr std::size_t longest = 200;
  if (name.size() > longest) {
    throw Error(
        fmt::format("a group's name may have {} bytes at most, not {}", longest, name.size()));
  }
  group().name().set(name);
}

// Blocking operations.

void Communicator::barrier(const CallOptions& options) const {
  group().call({Operation::barrier, options});
}

void Communicator::all_reduce(Buffer data, Reduction op, const CallOptions& options) const {
  group().call({Operation::all_reduce, options, data, data, op});
}

void Communicator::all_reduce(ConstBuffer in, Buffer out, Reduction op,
                              const CallOptions& options) const {
  group().call({Operation::all_reduce, options, in, out, op});
}

void Communicator::all_reduce_list(const std::vector<Buffer>& buffers, Reduction op,
                                   const CallOptions& options) const {
  group().call({Operation::all_reduce, options, {}, {}, op, -1, {}, {}, Purpose::list, buffers});
}

void Communicator::broadcast(Buffer data, int root, const CallOptions& options) const {
  group().call({Operation::broadcast, options, data, data, {}, root});
}

void Communicator::broadcast(ConstBuffer in, Buffer out, int root,
                             const CallOptions& options) const {
  group().call({Operation::broadcast, options, in, out, {}, root});
}

void Communicator::reduce(Buffer data, Reduction op, int root, const CallOptions& options) const {
  group().call({Operation::reduce, options, data, data, op, root});
}

void Communicator::reduce(ConstBuffer in, Buffer out, Reduction op, int root,
                          const CallOptions& options) const {
  group().call({Operation::reduce, options, in, out, op, root});
}

void Communicator::all_gather(ConstBuffer in, Buffer out, const CallOptions& options) const {
  group().call({Operation::all_gather, options, in, out});
}

void Communicator::all_gather_v(ConstBuffer in, Buffer out, Counts counts,
                                const CallOptions& options) const {
  group().call({Operation::all_gather_v, options, in, out, {}, -1, {}, counts});
}

void Communicator::gather(ConstBuffer in, Buffer out, int root, const CallOptions& options) const {
  group().call({Operation::gather, options, in, out, {}, root});
}

void Communicator::gather_v(ConstBuffer in, Buffer out, Counts counts, int root,
                            const CallOptions& options) const {
  group().call({Operation::gather_v, options, in, out, {}, root, {}, counts});
}

void Communicator::scatter(ConstBuffer in, Buffer out, int root, const CallOptions& options) const {
  group().call({Operation::scatter, options, in, out, {}, root});
}

void Communicator::scatter_v(ConstBuffer in, Buffer out, Counts counts, int root,
                             const CallOptions& options) const {
  group().call({Operation::scatter_v, options, in, out, {}, root, counts});
}

void Communicator::reduce_scatter(ConstBuffer in, Buffer out, Reduction op,
                                  const CallOptions& options) const {
  group().call({Operation::reduce_scatter, options, in, out, op});
}

void Communicator::reduce_scatter_v(ConstBuffer in, Buffer out, Counts counts, Reduction op,
                                    const CallOptions& options) const {
  group().call({Operation::reduce_scatter_v, options, in, out, op, -1, counts});
}

void Communicator::all_to_all(ConstBuffer in, Buffer out, const CallOptions& options) const {
  group().call({Operation::all_to_all, options, in, out});
}

void Communicator::all_to_all_v(ConstBuffer in, Buffer out, Counts in_counts, Counts out_counts,
                                const CallOptions& options) const {
  group().call({Operation::all_to_all_v, options, in, out, {}, -1, in_counts, out_counts});
}

void Communicator::send(ConstBuffer in, int destination, const CallOptions& options) const {
  group().call({Operation::send, options, in, {}, {}, destination});
}

void Communicator::recv(Buffer out, int source, const CallOptions& options) const {
  group().call({Operation::recv, options, {}, out, {}, source});
}

void Communicator::send_recv(ConstBuffer in, int destination, Buffer out, int source,
                             const CallOptions& options) const {
  group().send_recv({Operation::send, options, in, {}, {}, destination},
                    {Operation::recv, options, {}, out, {}, source});
}

// Async operations.

Work Communicator::barrier_async(const CallOptions& options) const {
  return start(group(), {Operation::barrier, options});
}

Work Communicator::all_reduce_async(Buffer data, Reduction op, const CallOptions& options) const {
  return start(group(), {Operation::all_reduce, options, data, data, op});
}

Work Communicator::all_reduce_async(AsyncInput in, Buffer out, Reduction op,
                                    const CallOptions& options) const {
  return start(group(), {Operation::all_reduce, options, in, out, op});
}

Work Communicator::all_reduce_list_async(const std::vector<Buffer>& buffers, Reduction op,
                                         const CallOptions& options) const {
  return start(group(),
               {Operation::all_reduce, options, {}, {}, op, -1, {}, {}, Purpose::list, buffers});
}

Work Communicator::broadcast_async(Buffer data, int root, const CallOptions& options) const {
  return start(group(), {Operation::broadcast, options, data, data, {}, root});
}

Work Communicator::broadcast_async(AsyncInput in, Buffer out, int root,
                                   const CallOptions& options) const {
  return start(group(), {Operation::broadcast, options, in, out, {}, root});
}

Work Communicator::reduce_async(Buffer data, Reduction op, int root,
                                const CallOptions& options) const {
  return start(group(), {Operation::reduce, options, data, data, op, root});
}

Work Communicator::reduce_async(AsyncInput in, Buffer out, Reduction op, int root,
                                const CallOptions& options) const {
  return start(group(), {Operation::reduce, options, in, out, op, root});
}

Work Communicator::all_gather_async(AsyncInput in, Buffer out, const CallOptions& options) const {
  return start(group(), {Operation::all_gather, options, in, out});
}

Work Communicator::all_gather_v_async(AsyncInput in, Buffer out, Counts counts,
                                      const CallOptions& options) const {
  return start(group(), {Operation::all_gather_v, options, in, out, {}, -1, {}, counts});
}

Work Communicator::gather_async(AsyncInput in, Buffer out, int root,
                                const CallOptions& options) const {
  return start(group(), {Operation::gather, options, in, out, {}, root});
}

Work Communicator::gather_v_async(AsyncInput in, Buffer out, Counts counts, int root,
                                  const CallOptions& options) const {
  return start(group(), {Operation::gather_v, options, in, out, {}, root, {}, counts});
}

Work Communicator::scatter_async(AsyncInput in, Buffer out, int root,
                                 const CallOptions& options) const {
  return start(group(), {Operation::scatter, options, in, out, {}, root});
}

Work Communicator::scatter_v_async(AsyncInput in, Buffer out, Counts counts, int root,
                                   const CallOptions& options) const {
  return start(group(), {Operation::scatter_v, options, in, out, {}, root, counts});
}

Work Communicator::reduce_scatter_async(AsyncInput in, Buffer out, Reduction op,
                                        const CallOptions& options) const {
  return start(group(), {Operation::reduce_scatter, options, in, out, op});
}

Work Communicator::reduce_scatter_v_async(AsyncInput in, Buffer out, Counts counts, Reduction op,
                                          const CallOptions& options) const {
  return start(group(), {Operation::reduce_scatter_v, options, in, out, op, -1, counts});
}

Work Communicator::all_to_all_async(AsyncInput in, Buffer out, const CallOptions& options) const {
  return start(group(), {Operation::all_to_all, options, in, out});
}

Work Communicator::all_to_all_v_async(AsyncInput in, Buffer out, Counts in_counts,
                                      Counts out_counts, const CallOptions& options) const {
  return start(group(), {Operation::all_to_all_v, options, in, out, {}, -1, in_counts, out_counts});
}

Work Communicator::send_async(AsyncInput in, int destination, const CallOptions& options) const {
  return start(group(), {Operation::send, options, in, {}, {}, destination});
}

Work Communicator::recv_async(Buffer out, int source, const CallOptions& options) const {
  return start(group(), {Operation::recv, options, {}, out, {}, source});
}

Work Communicator::send_recv_async(AsyncInput in, int destination, Buffer out, int source,
                                   const CallOptions& options) const {
  return detail::Access::handle(
      group().send_recv_async({Operation::send, options, in, {}, {}, destination},
                              {Operation::recv, options, {}, out, {}, source}));
}

// Messages with tags.

void Communicator::send_tagged(ConstBuffer in, int destination, int tag,
                               const CallOptions& options) const {
  group().send_tagged(with_tag({Operation::send, options, in, {}, {}, destination}, tag), true);
}

int Communicator::recv_tagged(Buffer out, int source, int tag, const CallOptions& options) const {
  int sender = source;
  group()
      .recv_tagged(with_tag({Operation::recv, options, {}, out, {}, source}, tag), &sender, true)
      ->wait();
  return sender;
}

Work Communicator::send_tagged_async(AsyncInput in, int destination, int tag,
                                     const CallOptions& options) const {
  return detail::Access::handle(group().send_tagged(
      with_tag({Operation::send, options, in, {}, {}, destination}, tag), false));
}

Work Communicator::recv_tagged_async(Buffer out, int source, int tag, int* sender,
                                     const CallOptions& options) const {
  return detail::Access::handle(group().recv_tagged(
      with_tag({Operation::recv, options, {}, out, {}, source}, tag), sender, false));
}

// Values, groups and memory.

void Communicator::broadcast_bytes(std::string& bytes, const char* type, int root,
                                   const CallOptions& options) const {
  detail::broadcast_bytes(group(), bytes, type, root, options);
}

std::vector<std::string> Communicator::all_gather_bytes(const std::string& bytes, const char* type,
                                                        const CallOptions& options) const {
  return detail::all_gather_bytes(group(), bytes, type, Purpose::value, options);
}

std::optional<Communicator> Communicator::new_group(const std::vector<int>& ranks,
                                                    const CallOptions& options) const {
  auto made = group().make_subgroup({.operation = Operation::barrier,
                                     .options = options,
                                     .purpose = Purpose::new_group,
                                     .ranks = ranks},
                                    [&] { return ranks; });
  return made != nullptr ? std::optional(Communicator(std::move(made))) : std::nullopt;
}

Communicator Communicator::new_group_among(const std::vector<int>& ranks,
                                           const CallOptions& options) const {
  return Communicator(group().make_subgroup_among({.operation = Operation::barrier,
                                                   .options = options,
                                                   .purpose = Purpose::new_group,
                                                   .ranks = ranks}));
}

std::optional<Communicator> Communicator::split(int color, int key,
                                                const CallOptions& options) const {
  const std::array ours{color, key};
  std::vector<int> all(2 * static_cast<std::size_t>(get_world_size()));
  const auto same_color = [&] {
    std::vector<int> ranks;
    for (int rank = 0; rank < get_world_size(); ++rank) {
      if (color >= 0 && all[2 * rank] == color) ranks.push_back(rank);
    }
    std::ranges::sort(ranks, {}, [&](int rank) { return std::pair(all[(2 * rank) + 1], rank); });
    return ranks;
  };
  auto made = group().make_subgroup({.operation = Operation::all_gather,
                                     .options = options,
                                     .in = ours,
                                     .out = all,
                                     .purpose = Purpose::split},
                                    same_color);
  return made != nullptr ? std::optional(Communicator(std::move(made))) : std::nullopt;
}

Communicator Communicator::node_group(const CallOptions& options) const {
  return split(get_node_rank(), 0, options).value();
}

Communicator Communicator::cross_node_group(const CallOptions& options) const {
  return split(group().topology().local_rank, get_node_rank(), options).value();
}

std::shared_ptr<void> Communicator::allocate_elements(std::size_t count, DataType type,
                                                      const CallOptions& options) const {
  return detail::allocate(group(), bytes_to_allocate(count, type, options), options);
}

DeviceAllocation Communicator::allocate_device(std::size_t count, DataType type,
                                               const CallOptions& options) const {
  group().job().check();
  auto memory = detail::allocate_device(group(), bytes_to_allocate(count, type, options), options);
  return {std::move(memory), count, type, device()};
}

}  // namespace cohort
