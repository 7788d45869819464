// cohort._core.Communicator: the calls on views, for the array API and the torch backend alike.
#include "cohort/communicator.hpp"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>

#include "call_site.hpp"
#include "cohort/call_batch.hpp"
#include "cohort/world.hpp"
#include "conversions.hpp"
#include "handle.hpp"
#include "interrupts.hpp"
#include "pending.hpp"
#include "view.hpp"

/// A pickle. Mismatches name a value's type, so it has one that users can make sense of.
struct PythonObject {
  std::string pickle;
};

template <>
struct cohort::Codec<PythonObject> {
  static void encode(Encoder& out, const PythonObject& object) { out.put(object.pickle); }
  static PythonObject decode(Decoder& in) { return {in.get<std::string>()}; }
};

namespace cohort::python {
namespace {

// What every call takes.
struct Manner {
  std::optional<double> timeout;
  std::uintptr_t stream;
  bool is_async;
};

// Calls `start(options, sender)`, which makes a blocking call or returns the `Work` of an async
// one.
template <class Start>
std::unique_ptr<Pending> make_call(const Manner& manner, nb::object arrays, const Start& start) {
  const CallOptions options = options_here(manner.timeout, manner.stream);
  if (!manner.is_async) {
    without_gil(options, [&] { start(options, nullptr).wait(); });
    return nullptr;
  }
  auto pending = std::make_unique<Pending>(std::move(arrays), options);
  without_gil(options, [&] { pending->work() = start(options, &pending->sender()); });
  return pending;
}

Buffer buffer_of(nb::handle view) {
  return view.is_none() ? Buffer() : nb::cast<const View&>(view).buffer;
}

struct Collective {
  Operation operation;
  Buffer in, out;
  Reduction op;
  int root;
  Counts in_counts, out_counts;
};

void run_blocking(const Communicator& comm, const Collective& call, const CallOptions& options) {
  const auto& [operation, in, out, op, root, in_counts, out_counts] = call;
  switch (operation) {
    using enum Operation;
      // clang-format off
    case barrier: return comm.barrier(options);
    case all_reduce: return comm.all_reduce(in, out, op, options);
    case broadcast: return comm.broadcast(in, out, root, options);
    case reduce: return comm.reduce(in, out, op, root, options);
    case all_gather: return comm.all_gather(in, out, options);
    case all_gather_v: return comm.all_gather_v(in, out, out_counts, options);
    case gather: return comm.gather(in, out, root, options);
    case scatter: return comm.scatter(in, out, root, options);
    case reduce_scatter: return comm.reduce_scatter(in, out, op, options);
    case reduce_scatter_v: return comm.reduce_scatter_v(in, out, in_counts, op, options);
    case all_to_all: return comm.all_to_all(in, out, options);
    case all_to_all_v: return comm.all_to_all_v(in, out, in_counts, out_counts, options);
    default: throw Error("Python has no such collective");
      // clang-format on
  }
}

Work start_async(const Communicator& comm, const Collective& call, const CallOptions& options) {
  const auto& [operation, in, out, op, root, in_counts, out_counts] = call;
  switch (operation) {
    using enum Operation;
      // clang-format off
    case barrier: return comm.barrier_async(options);
    case all_reduce: return comm.all_reduce_async(in, out, op, options);
    case broadcast: return comm.broadcast_async(in, out, root, options);
    case reduce: return comm.reduce_async(in, out, op, root, options);
    case all_gather: return comm.all_gather_async(in, out, options);
    case all_gather_v: return comm.all_gather_v_async(in, out, out_counts, options);
    case gather: return comm.gather_async(in, out, root, options);
    case scatter: return comm.scatter_async(in, out, root, options);
    case reduce_scatter: return comm.reduce_scatter_async(in, out, op, options);
    case reduce_scatter_v: return comm.reduce_scatter_v_async(in, out, in_counts, op, options);
    case all_to_all: return comm.all_to_all_async(in, out, options);
    case all_to_all_v: return comm.all_to_all_v_async(in, out, in_counts, out_counts, options);
    default: throw Error("Python has no such collective");
      // clang-format on
  }
}

using Sizes = std::vector<std::size_t>;
using Timeout = std::optional<double>;

auto collective(const Handle& comm, Operation operation, nb::handle in, nb::handle out,
                Timeout timeout, std::uintptr_t stream, bool is_async, Op op, double scale,
                int root, const Sizes& in_counts, const Sizes& out_counts) {
  const Collective call{operation, buffer_of(in), buffer_of(out), {op, scale},
                        root,      in_counts,     out_counts};
  return make_call({timeout, stream, is_async}, nb::make_tuple(in, out),
                   [&](const CallOptions& options, int* /*sender*/) {
                     if (is_async) return start_async(*comm, call, options);
                     run_blocking(*comm, call, options);
                     return Work();
                   });
}

auto reduce_each(const Handle& comm, const nb::list& views, Timeout timeout, std::uintptr_t stream,
                 bool is_async, Op op, double scale) {
  std::vector<Buffer> buffers;
  for (const nb::handle view : views) buffers.push_back(buffer_of(view));
  return make_call({timeout, stream, is_async}, nb::tuple(views),
                   [&](const CallOptions& options, int* /*sender*/) {
                     if (is_async)
                       return comm->all_reduce_list_async(buffers, {op, scale}, options);
                     comm->all_reduce_list(buffers, {op, scale}, options);
                     return Work();
                   });
}

// Messages in host memory always have a tag, so that any of them can be received from any source.
auto start_transfer(const Handle& comm, bool sends, nb::handle view, int peer, int tag,
                    Timeout timeout, std::uintptr_t stream) {
  const Buffer data = buffer_of(view);
  const bool is_plain = data.device() != Device{} && tag == 0 && peer != any_source;
  return make_call({timeout, stream, true}, nb::borrow(view),
                   [&](const CallOptions& options, int* sender) {
                     *sender = peer;
                     if (is_plain) {
                       return sends ? comm->send_async(data, peer, options)
                                    : comm->recv_async(data, peer, options);
                     }
                     return sends ? comm->send_tagged_async(data, peer, tag, options)
                                  : comm->recv_tagged_async(data, peer, tag, sender, options);
                   });
}

auto start_transfers(const Handle& comm, const nb::list& transfers, Timeout timeout,
                     std::uintptr_t stream) {
  CallBatch batch(*comm);
  for (const nb::handle transfer : transfers) {
    const auto [sends, view, peer] = nb::cast<std::tuple<bool, nb::handle, int>>(transfer);
    sends ? batch.send(buffer_of(view), peer) : batch.recv(buffer_of(view), peer);
  }
  return make_call({timeout, stream, true}, nb::tuple(transfers),
                   [&](const CallOptions& options, int*) { return batch.run_async(options); });
}

// Runs a blocking call that takes only options, and returns its result.
template <class Call>
auto result_of(Timeout timeout, const Call& call) {
  const CallOptions options = options_here(timeout);
  std::optional<decltype(call(options))> result;
  without_gil(options, [&] { result.emplace(call(options)); });
  return std::move(result).value();
}

nb::list all_gather_bytes(const Handle& comm, const nb::bytes& own, Timeout timeout) {
  const PythonObject object{text_of(own)};
  nb::list all;
  for (const PythonObject& each : result_of(
           timeout, [&](const auto& options) { return comm->all_gather_value(object, options); })) {
    all.append(bytes_of(each.pickle));
  }
  return all;
}

nb::bytes broadcast_bytes(const Handle& comm, const nb::bytes& own, int root, Timeout timeout) {
  const PythonObject object{text_of(own)};
  const PythonObject roots = result_of(
      timeout, [&](const auto& options) { return comm->broadcast_value(object, root, options); });
  return bytes_of(roots.pickle);
}

std::optional<Handle> handle_if_member(std::optional<Communicator> group) {
  return group ? std::optional(Handle(std::move(*group))) : std::nullopt;
}

}  // namespace

void bind_communicator(nb::module_& module) {
  using nb::arg;
  bind_named(module, "Operation", Operation::all_to_all_v);
  bind_named(module, "Op", Op::bit_xor);
  nb::class_<Handle>(module, "Communicator")
      .def("get_rank", [](const Handle& comm) { return comm->get_rank(); })
      .def("get_world_size", [](const Handle& comm) { return comm->get_world_size(); })
      .def("get_local_rank", [](const Handle& comm) { return comm->get_local_rank(); })
      .def("get_nproc_per_node", [](const Handle& comm) { return comm->get_nproc_per_node(); })
      .def("get_nnodes", [](const Handle& comm) { return comm->get_nnodes(); })
      .def("get_node_rank", [](const Handle& comm) { return comm->get_node_rank(); })
      .def("backend", [](const Handle& comm) { return comm->backend(); })
      .def("to_world_rank", [](const Handle& comm, int rank) { return comm->to_world_rank(rank); })
      .def("set_name", [](const Handle& comm, const std::string& name) { comm->set_name(name); })
      .def("collective", collective, arg("operation"), arg("input").none(), arg("output").none(),
           arg("timeout").none(), arg("stream"), arg("is_async"), arg("op") = Op::sum,
           arg("scale") = 1.0, arg("root") = 0, arg("input_counts") = nb::tuple(),
           arg("output_counts") = nb::tuple())
      .def("all_reduce_list", reduce_each)
      .def("start_transfer", start_transfer)
      .def("start_transfers", start_transfers)
      .def("all_gather_bytes", all_gather_bytes)
      .def("broadcast_bytes", broadcast_bytes)
      .def("new_group",
           [](const Handle& comm, const std::vector<int>& ranks, Timeout timeout) {
             return handle_if_member(result_of(
                 timeout, [&](const auto& options) { return comm->new_group(ranks, options); }));
           })
      .def("new_group_among",
           [](const Handle& comm, const std::vector<int>& ranks, Timeout timeout) {
             return Handle(result_of(timeout, [&](const auto& options) {
               return comm->new_group_among(ranks, options);
             }));
           })
      .def("split", [](const Handle& comm, int color, int key, Timeout timeout) {
        return handle_if_member(result_of(
            timeout, [&](const auto& options) { return comm->split(color, key, options); }));
      });
  module.def("world", [] { return Handle(world()); });
}

}  // namespace cohort::python
