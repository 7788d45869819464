// A set of ranks and the operations among them. docs/operations.md defines each operation.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "cohort/allocation.hpp"
#include "cohort/buffer.hpp"
#include "cohort/codec.hpp"
#include "cohort/error.hpp"
#include "cohort/info.hpp"
#include "cohort/types.hpp"
#include "cohort/work.hpp"

namespace cohort {
namespace detail {
class Group;
struct Access;
}  // namespace detail

/// A cheap, copyable handle to the world, which is all ranks of the job, or to a group of them.
/// Ranks are numbered from 0 within each communicator, and roots and peers are given in those
/// numbers.
///
/// Operations are collective unless they say otherwise: every rank makes the same calls in the same
/// order. They borrow the caller's memory. They throw `Error` for bad arguments or once the scope
/// (see `Parallel`) has ended, and `MismatchError`, `PeerError` or `TimeoutError` once the job has
/// failed. Any thread may call; calls on one communicator run in the order in which they were made.
class COHORT_API Communicator {
 public:
  // The queries are not collective, and do not communicate.

  /// This process's rank in this communicator.
  [[nodiscard]] int get_rank() const;
  /// The number of ranks in this communicator.
  [[nodiscard]] int get_world_size() const;
  /// This rank's index among this communicator's ranks on its node.
  [[nodiscard]] int get_local_rank() const;
  /// The number of this communicator's ranks on this node.
  [[nodiscard]] int get_nproc_per_node() const;
  /// The number of nodes that this communicator spans.
  [[nodiscard]] int get_nnodes() const;
  /// This node's index. Nodes are numbered in the order of their lowest ranks.
  [[nodiscard]] int get_node_rank() const;
  /// Whether this is rank 0.
  [[nodiscard]] bool is_main_process() const;
  /// This communicator's ranks on this node, ascending.
  [[nodiscard]] std::vector<int> ranks_on_node() const;
  /// The world rank of one of this communicator's ranks. Throws `Error` if there is no such rank.
  [[nodiscard]] int to_world_rank(int rank) const;
  /// The rank that a world rank has in this communicator, if it is a member.
  [[nodiscard]] std::optional<int> from_world_rank(int world_rank) const;
  /// The backend's name. Never "auto".
  [[nodiscard]] std::string backend() const;
  /// This rank's device on a stream-ordered backend, such as `nccl`, or after `select_device()`.
  /// Otherwise the CPU.
  [[nodiscard]] Device device() const;
  /// The same as the free functions of info.hpp, which do not depend on a communicator.
  [[nodiscard]] static std::string hostname() { return cohort::hostname(); }
  [[nodiscard]] static std::vector<std::string> available_backends() {
    return cohort::available_backends();
  }
  static void show_config() { cohort::show_config(); }
  /// Whether the backend implements an operation, core derives it from others, or it is
  /// unsupported.
  [[nodiscard]] Support support(Operation operation) const;
  /// The same for reducing a type with an operator.
  [[nodiscard]] Support support(DataType type, Op op) const;

  /// Names this group in warnings and errors about this rank's calls, through any of its handles.
  /// Not collective. Throws `Error` for a name of more than 200 bytes.
  void set_name(const std::string& name) const;

  // These operations block until this rank's result is complete. On `nccl`, a call on device
  // buffers returns once it is enqueued on `options.stream`.

  /// Returns once every rank has entered it.
  void barrier(const CallOptions& options = {}) const;
  /// Replaces `data` on every rank by the element-wise reduction over all ranks.
  void all_reduce(Buffer data, Reduction op = Op::sum, const CallOptions& options = {}) const;
  /// The same, from `in` into `out`.
  void all_reduce(ConstBuffer in, Buffer out, Reduction op = Op::sum,
                  const CallOptions& options = {}) const;
  /// Reduces each buffer in place, as one call. The buffers share a type and a device.
  void all_reduce_list(const std::vector<Buffer>& buffers, Reduction op = Op::sum,
                       const CallOptions& options = {}) const;
  /// Replaces `data` on every rank by the root's.
  void broadcast(Buffer data, int root = 0, const CallOptions& options = {}) const;
  /// Copies the root's `in` into every rank's `out`. Other ranks' `in` is ignored.
  void broadcast(ConstBuffer in, Buffer out, int root = 0, const CallOptions& options = {}) const;
  /// Replaces the root's `data` by the reduction. Other ranks' `data` is only read.
  void reduce(Buffer data, Reduction op = Op::sum, int root = 0,
              const CallOptions& options = {}) const;
  /// The same, into the root's `out`. Other ranks' `out` is ignored.
  void reduce(ConstBuffer in, Buffer out, Reduction op = Op::sum, int root = 0,
              const CallOptions& options = {}) const;
  /// Fills `out` with every rank's `in`, in rank order. `in` may be this rank's block of `out`.
  void all_gather(ConstBuffer in, Buffer out, const CallOptions& options = {}) const;
  /// The same, with `counts[r]` elements from rank r.
  void all_gather_v(ConstBuffer in, Buffer out, Counts counts,
                    const CallOptions& options = {}) const;
  /// Fills the root's `out` with every rank's `in`. Other ranks' `out` is ignored.
  void gather(ConstBuffer in, Buffer out, int root = 0, const CallOptions& options = {}) const;
  /// The same, with `counts[r]` elements from rank r. Every rank passes all the counts.
  void gather_v(ConstBuffer in, Buffer out, Counts counts, int root = 0,
                const CallOptions& options = {}) const;
  /// Copies block r of the root's `in` to rank r's `out`. Other ranks' `in` is ignored.
  void scatter(ConstBuffer in, Buffer out, int root = 0, const CallOptions& options = {}) const;
  /// The same, with `counts[r]` elements for rank r. Every rank passes all the counts.
  void scatter_v(ConstBuffer in, Buffer out, Counts counts, int root = 0,
                 const CallOptions& options = {}) const;
  /// Reduces `in` over all ranks, and puts block r of the result in rank r's `out`.
  void reduce_scatter(ConstBuffer in, Buffer out, Reduction op = Op::sum,
                      const CallOptions& options = {}) const;
  /// The same, with `counts[r]` elements for rank r.
  void reduce_scatter_v(ConstBuffer in, Buffer out, Counts counts, Reduction op = Op::sum,
                        const CallOptions& options = {}) const;
  /// Sends block r of `in` to rank r, and fills block r of `out` from rank r.
  void all_to_all(ConstBuffer in, Buffer out, const CallOptions& options = {}) const;
  /// The same, with `in_counts[r]` elements to rank r and `out_counts[r]` from it.
  void all_to_all_v(ConstBuffer in, Buffer out, Counts in_counts, Counts out_counts,
                    const CallOptions& options = {}) const;
  /// Not collective. Sends to one rank, in order. It may block until that rank receives.
  void send(ConstBuffer in, int destination, const CallOptions& options = {}) const;
  /// Not collective. Receives the next message from one rank, which must have this count and type.
  void recv(Buffer out, int source, const CallOptions& options = {}) const;
  /// Not collective. Sends and receives at once, so a ring of these cannot deadlock.
  void send_recv(ConstBuffer in, int destination, Buffer out, int source,
                 const CallOptions& options = {}) const;

  // These are the same operations, but they return at once. Counts and lists are copied. Buffers
  // are borrowed until the `Work` is done. Bad arguments throw here, and failures in `Work::wait`.

  Work barrier_async(const CallOptions& options = {}) const;
  Work all_reduce_async(Buffer data, Reduction op = Op::sum, const CallOptions& options = {}) const;
  Work all_reduce_async(AsyncInput in, Buffer out, Reduction op = Op::sum,
                        const CallOptions& options = {}) const;
  Work all_reduce_list_async(const std::vector<Buffer>& buffers, Reduction op = Op::sum,
                             const CallOptions& options = {}) const;
  Work broadcast_async(Buffer data, int root = 0, const CallOptions& options = {}) const;
  Work broadcast_async(AsyncInput in, Buffer out, int root = 0,
                       const CallOptions& options = {}) const;
  Work reduce_async(Buffer data, Reduction op = Op::sum, int root = 0,
                    const CallOptions& options = {}) const;
  Work reduce_async(AsyncInput in, Buffer out, Reduction op = Op::sum, int root = 0,
                    const CallOptions& options = {}) const;
  Work all_gather_async(AsyncInput in, Buffer out, const CallOptions& options = {}) const;
  Work all_gather_v_async(AsyncInput in, Buffer out, Counts counts,
                          const CallOptions& options = {}) const;
  Work gather_async(AsyncInput in, Buffer out, int root = 0, const CallOptions& options = {}) const;
  Work gather_v_async(AsyncInput in, Buffer out, Counts counts, int root = 0,
                      const CallOptions& options = {}) const;
  Work scatter_async(AsyncInput in, Buffer out, int root = 0,
                     const CallOptions& options = {}) const;
  Work scatter_v_async(AsyncInput in, Buffer out, Counts counts, int root = 0,
                       const CallOptions& options = {}) const;
  Work reduce_scatter_async(AsyncInput in, Buffer out, Reduction op = Op::sum,
                            const CallOptions& options = {}) const;
  Work reduce_scatter_v_async(AsyncInput in, Buffer out, Counts counts, Reduction op = Op::sum,
                              const CallOptions& options = {}) const;
  Work all_to_all_async(AsyncInput in, Buffer out, const CallOptions& options = {}) const;
  Work all_to_all_v_async(AsyncInput in, Buffer out, Counts in_counts, Counts out_counts,
                          const CallOptions& options = {}) const;
  Work send_async(AsyncInput in, int destination, const CallOptions& options = {}) const;
  Work recv_async(Buffer out, int source, const CallOptions& options = {}) const;
  Work send_recv_async(AsyncInput in, int destination, Buffer out, int source,
                       const CallOptions& options = {}) const;

  // These are not collective, and take host memory only. A message goes to the oldest receive that
  // has its tag and allows its sender. One that is in the way of another is kept in memory until it
  // is received. They do not match `send` and `recv`. The timeout of an async one runs only while
  // this rank waits for async calls, so a receive may be posted long before its message is due.

  /// Sends to one rank, under a tag of 0 or more. It may block until that rank receives.
  void send_tagged(ConstBuffer in, int destination, int tag, const CallOptions& options = {}) const;
  /// Receives the oldest message with this tag from a rank or from `any_source`, and returns its
  /// sender. The message must have this count and type.
  // NOLINTNEXTLINE(modernize-use-nodiscard): the sender is news only with `any_source`.
  int recv_tagged(Buffer out, int source, int tag, const CallOptions& options = {}) const;
  Work send_tagged_async(AsyncInput in, int destination, int tag,
                         const CallOptions& options = {}) const;
  /// `sender`, unless it is null, is borrowed and filled in as `out` is.
  Work recv_tagged_async(Buffer out, int source, int tag, int* sender = nullptr,
                         const CallOptions& options = {}) const;

  // These collectives take and return single values.

  /// The reduction of one number over all ranks, in the number's own type.
  template <Element T>
  [[nodiscard]] T all_reduce_value(T value, Reduction op = Op::sum,
                                   const CallOptions& options = {}) const {
    all_reduce(Buffer(&value, 1), op, options);
    return value;
  }

  /// The root's value, which may have any size. The other ranks' `value` only determines the type.
  template <class T>
    requires Encodable<detail::Owned<T>>
  [[nodiscard]] detail::Owned<T> broadcast_value(const T& value, int root = 0,
                                                 const CallOptions& options = {}) const {
    using Value = detail::Owned<T>;
    if constexpr (Element<Value>) {
      Value result = value;
      broadcast(Buffer(&result, 1), root, options);
      return result;
    } else {
      std::string bytes = get_rank() == root ? detail::encode<Value>(value) : std::string();
      broadcast_bytes(bytes, detail::type_name<Value>(), root, options);
      return detail::decode<Value>(bytes);
    }
  }

  /// Every rank's value, in rank order. Their sizes may differ.
  template <class T>
    requires Encodable<detail::Owned<T>>
  [[nodiscard]] std::vector<detail::Owned<T>> all_gather_value(
      const T& value, const CallOptions& options = {}) const {
    using Value = detail::Owned<T>;
    if constexpr (Element<Value> && !std::is_same_v<Value, bool>) {
      std::vector<Value> values(static_cast<std::size_t>(get_world_size()));
      all_gather(ConstBuffer(&value, 1), values, options);
      return values;
    } else {
      return detail::decode_each<Value>(
          all_gather_bytes(detail::encode<Value>(value), detail::type_name<Value>(), options));
    }
  }

  // These calls are collective on this communicator: every rank makes them, whether or not it
  // becomes a member of the new group. A group ends when its last handle is dropped.

  /// A group of the listed ranks, in the list's order. The result is empty on the other ranks.
  [[nodiscard]] std::optional<Communicator> new_group(const std::vector<int>& ranks,
                                                      const CallOptions& options = {}) const;
  /// A group of the ranks with the same colour, ordered by key and then by rank. The result is
  /// empty on a rank whose colour is negative.
  [[nodiscard]] std::optional<Communicator> split(int color, int key = 0,
                                                  const CallOptions& options = {}) const;
  /// A group of the ranks on this node.
  [[nodiscard]] Communicator node_group(const CallOptions& options = {}) const;
  /// A group of the ranks with this local rank: one from each node that has so many.
  [[nodiscard]] Communicator cross_node_group(const CallOptions& options = {}) const;

  /// As `new_group`, but only the listed ranks call it, and this rank must be one of them. Ranks
  /// that share several groups make those in one order. It first waits for this rank's pending
  /// collectives on this communicator.
  [[nodiscard]] Communicator new_group_among(const std::vector<int>& ranks,
                                             const CallOptions& options = {}) const;

  /// Allocates `count` zeroed elements in the memory that this communicator moves fastest. The
  /// result owns them. Counts may differ by rank. If a node or a cgroup cannot hold them, every
  /// rank throws `Error`, and the job can go on.
  template <Element T>
  [[nodiscard]] Allocation<T> allocate(std::size_t count, const CallOptions& options = {}) const {
    return {allocate_elements(count, data_type_of<T>, options), count};
  }
  /// The same on the device that `select_device()` returns. On `nccl` the memory is registered with
  /// this communicator. If any rank's device cannot hold its part, every rank throws `Error`.
  template <Element T>
  [[nodiscard]] DeviceAllocation allocate_device(std::size_t count,
                                                 const CallOptions& options = {}) const {
    return allocate_device(count, data_type_of<T>, options);
  }
  /// The same for a type that is known at run time.
  [[nodiscard]] DeviceAllocation allocate_device(std::size_t count, DataType type,
                                                 const CallOptions& options = {}) const;

 private:
  friend struct detail::Access;

  explicit Communicator(std::shared_ptr<detail::Group> group) noexcept;
  [[nodiscard]] detail::Group& group() const;
  void broadcast_bytes(std::string& bytes, const char* type, int root,
                       const CallOptions& options) const;
  [[nodiscard]] std::vector<std::string> all_gather_bytes(const std::string& bytes,
                                                          const char* type,
                                                          const CallOptions& options) const;
  [[nodiscard]] std::shared_ptr<void> allocate_elements(std::size_t count, DataType type,
                                                        const CallOptions& options) const;

  std::shared_ptr<detail::Group> group_;
};

}  // namespace cohort
