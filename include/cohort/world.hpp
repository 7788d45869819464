// The communicator of all ranks, and free functions that forward to it. communicator.hpp says for
// each whether it is collective, what it borrows and what it throws.
//
// Outside a scope (see `Parallel`) they act as if this process were the only rank, except that an
// operation throws `Error` if a launcher has announced several ranks.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "cohort/communicator.hpp"

namespace cohort {
namespace detail {
// `world()` without the cost of a new handle.
COHORT_API const Communicator& current();
}  // namespace detail

/// The communicator of all ranks of the open scope. Not collective. The handle throws `Error` on
/// use once that scope has ended, or its elastic job has regrouped.
[[nodiscard]] inline Communicator world() { return detail::current(); }

[[nodiscard]] inline int get_rank() { return detail::current().get_rank(); }
[[nodiscard]] inline int get_world_size() { return detail::current().get_world_size(); }
[[nodiscard]] inline int get_local_rank() { return detail::current().get_local_rank(); }
[[nodiscard]] inline int get_nproc_per_node() { return detail::current().get_nproc_per_node(); }
[[nodiscard]] inline int get_nnodes() { return detail::current().get_nnodes(); }
[[nodiscard]] inline int get_node_rank() { return detail::current().get_node_rank(); }
[[nodiscard]] inline bool is_main_process() { return detail::current().is_main_process(); }
[[nodiscard]] inline std::string backend() { return detail::current().backend(); }
[[nodiscard]] inline Device device() { return detail::current().device(); }

/// How often an elastic job (see `Elastic`) has regrouped before its current world; 0 in any other.
[[nodiscard]] COHORT_API std::uint64_t generation();

inline void barrier(const CallOptions& options = {}) { detail::current().barrier(options); }
inline void all_reduce(Buffer data, Reduction op = Op::sum, const CallOptions& options = {}) {
  detail::current().all_reduce(data, op, options);
}
inline void all_reduce(ConstBuffer in, Buffer out, Reduction op = Op::sum,
                       const CallOptions& options = {}) {
  detail::current().all_reduce(in, out, op, options);
}
inline void all_reduce_list(const std::vector<Buffer>& buffers, Reduction op = Op::sum,
                            const CallOptions& options = {}) {
  detail::current().all_reduce_list(buffers, op, options);
}
inline void broadcast(Buffer data, int root = 0, const CallOptions& options = {}) {
  detail::current().broadcast(data, root, options);
}
inline void broadcast(ConstBuffer in, Buffer out, int root = 0, const CallOptions& options = {}) {
  detail::current().broadcast(in, out, root, options);
}
inline void reduce(Buffer data, Reduction op = Op::sum, int root = 0,
                   const CallOptions& options = {}) {
  detail::current().reduce(data, op, root, options);
}
inline void reduce(ConstBuffer in, Buffer out, Reduction op = Op::sum, int root = 0,
                   const CallOptions& options = {}) {
  detail::current().reduce(in, out, op, root, options);
}
inline void all_gather(ConstBuffer in, Buffer out, const CallOptions& options = {}) {
  detail::current().all_gather(in, out, options);
}
inline void all_gather_v(ConstBuffer in, Buffer out, Counts counts,
                         const CallOptions& options = {}) {
  detail::current().all_gather_v(in, out, counts, options);
}
inline void gather(ConstBuffer in, Buffer out, int root = 0, const CallOptions& options = {}) {
  detail::current().gather(in, out, root, options);
}
inline void gather_v(ConstBuffer in, Buffer out, Counts counts, int root = 0,
                     const CallOptions& options = {}) {
  detail::current().gather_v(in, out, counts, root, options);
}
inline void scatter(ConstBuffer in, Buffer out, int root = 0, const CallOptions& options = {}) {
  detail::current().scatter(in, out, root, options);
}
inline void scatter_v(ConstBuffer in, Buffer out, Counts counts, int root = 0,
                      const CallOptions& options = {}) {
  detail::current().scatter_v(in, out, counts, root, options);
}
inline void reduce_scatter(ConstBuffer in, Buffer out, Reduction op = Op::sum,
                           const CallOptions& options = {}) {
  detail::current().reduce_scatter(in, out, op, options);
}
inline void reduce_scatter_v(ConstBuffer in, Buffer out, Counts counts, Reduction op = Op::sum,
                             const CallOptions& options = {}) {
  detail::current().reduce_scatter_v(in, out, counts, op, options);
}
inline void all_to_all(ConstBuffer in, Buffer out, const CallOptions& options = {}) {
  detail::current().all_to_all(in, out, options);
}
inline void all_to_all_v(ConstBuffer in, Buffer out, Counts in_counts, Counts out_counts,
                         const CallOptions& options = {}) {
  detail::current().all_to_all_v(in, out, in_counts, out_counts, options);
}
inline void send(ConstBuffer in, int destination, const CallOptions& options = {}) {
  detail::current().send(in, destination, options);
}
inline void recv(Buffer out, int source, const CallOptions& options = {}) {
  detail::current().recv(out, source, options);
}
inline void send_recv(ConstBuffer in, int destination, Buffer out, int source,
                      const CallOptions& options = {}) {
  detail::current().send_recv(in, destination, out, source, options);
}

inline Work barrier_async(const CallOptions& options = {}) {
  return detail::current().barrier_async(options);
}
inline Work all_reduce_async(Buffer data, Reduction op = Op::sum, const CallOptions& options = {}) {
  return detail::current().all_reduce_async(data, op, options);
}
inline Work all_reduce_async(AsyncInput in, Buffer out, Reduction op = Op::sum,
                             const CallOptions& options = {}) {
  return detail::current().all_reduce_async(in, out, op, options);
}
inline Work all_reduce_list_async(const std::vector<Buffer>& buffers, Reduction op = Op::sum,
                                  const CallOptions& options = {}) {
  return detail::current().all_reduce_list_async(buffers, op, options);
}
inline Work broadcast_async(Buffer data, int root = 0, const CallOptions& options = {}) {
  return detail::current().broadcast_async(data, root, options);
}
inline Work broadcast_async(AsyncInput in, Buffer out, int root = 0,
                            const CallOptions& options = {}) {
  return detail::current().broadcast_async(in, out, root, options);
}
inline Work reduce_async(Buffer data, Reduction op = Op::sum, int root = 0,
                         const CallOptions& options = {}) {
  return detail::current().reduce_async(data, op, root, options);
}
inline Work reduce_async(AsyncInput in, Buffer out, Reduction op = Op::sum, int root = 0,
                         const CallOptions& options = {}) {
  return detail::current().reduce_async(in, out, op, root, options);
}
inline Work all_gather_async(AsyncInput in, Buffer out, const CallOptions& options = {}) {
  return detail::current().all_gather_async(in, out, options);
}
inline Work all_gather_v_async(AsyncInput in, Buffer out, Counts counts,
                               const CallOptions& options = {}) {
  return detail::current().all_gather_v_async(in, out, counts, options);
}
inline Work gather_async(AsyncInput in, Buffer out, int root = 0, const CallOptions& options = {}) {
  return detail::current().gather_async(in, out, root, options);
}
inline Work gather_v_async(AsyncInput in, Buffer out, Counts counts, int root = 0,
                           const CallOptions& options = {}) {
  return detail::current().gather_v_async(in, out, counts, root, options);
}
inline Work scatter_async(AsyncInput in, Buffer out, int root = 0,
                          const CallOptions& options = {}) {
  return detail::current().scatter_async(in, out, root, options);
}
inline Work scatter_v_async(AsyncInput in, Buffer out, Counts counts, int root = 0,
                            const CallOptions& options = {}) {
  return detail::current().scatter_v_async(in, out, counts, root, options);
}
inline Work reduce_scatter_async(AsyncInput in, Buffer out, Reduction op = Op::sum,
                                 const CallOptions& options = {}) {
  return detail::current().reduce_scatter_async(in, out, op, options);
}
inline Work reduce_scatter_v_async(AsyncInput in, Buffer out, Counts counts, Reduction op = Op::sum,
                                   const CallOptions& options = {}) {
  return detail::current().reduce_scatter_v_async(in, out, counts, op, options);
}
inline Work all_to_all_async(AsyncInput in, Buffer out, const CallOptions& options = {}) {
  return detail::current().all_to_all_async(in, out, options);
}
inline Work all_to_all_v_async(AsyncInput in, Buffer out, Counts in_counts, Counts out_counts,
                               const CallOptions& options = {}) {
  return detail::current().all_to_all_v_async(in, out, in_counts, out_counts, options);
}
inline Work send_async(AsyncInput in, int destination, const CallOptions& options = {}) {
  return detail::current().send_async(in, destination, options);
}
inline Work recv_async(Buffer out, int source, const CallOptions& options = {}) {
  return detail::current().recv_async(out, source, options);
}
inline Work send_recv_async(AsyncInput in, int destination, Buffer out, int source,
                            const CallOptions& options = {}) {
  return detail::current().send_recv_async(in, destination, out, source, options);
}

template <Element T>
[[nodiscard]] T all_reduce_value(T value, Reduction op = Op::sum, const CallOptions& options = {}) {
  return detail::current().all_reduce_value(value, op, options);
}
template <class T>
  requires Encodable<detail::Owned<T>>
[[nodiscard]] detail::Owned<T> broadcast_value(const T& value, int root = 0,
                                               const CallOptions& options = {}) {
  return detail::current().broadcast_value(value, root, options);
}
template <class T>
  requires Encodable<detail::Owned<T>>
[[nodiscard]] std::vector<detail::Owned<T>> all_gather_value(const T& value,
                                                             const CallOptions& options = {}) {
  return detail::current().all_gather_value(value, options);
}

[[nodiscard]] inline std::optional<Communicator> new_group(const std::vector<int>& ranks,
                                                           const CallOptions& options = {}) {
  return detail::current().new_group(ranks, options);
}
template <Element T>
[[nodiscard]] Allocation<T> allocate(std::size_t count, const CallOptions& options = {}) {
  return detail::current().allocate<T>(count, options);
}
template <Element T>
[[nodiscard]] DeviceAllocation allocate_device(std::size_t count, const CallOptions& options = {}) {
  return detail::current().allocate_device<T>(count, options);
}

}  // namespace cohort
