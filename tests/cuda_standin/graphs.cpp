// Replays captured graphs, and keeps their user objects alive.
#include "cuda_standin/machine.hpp"

namespace standin {
namespace {

struct Executable {
  std::shared_ptr<const Graph> graph;
  Mark last_replay{};
};

// The references that the program owns. Graphs hold theirs as copies of `life`.
struct UserObject {
  std::shared_ptr<void> life;
  unsigned references;
};

struct GraphObjects {
  std::map<const void*, std::unique_ptr<Executable>> executables;
  std::map<const void*, std::unique_ptr<UserObject>> user_objects;
};

GraphObjects& graph_objects() {
  static auto* const instance = new GraphObjects;
  return *instance;
}

Graph& graph_of(cudaGraph_t handle) { return *find_object(gpu().graphs, handle, "a graph"); }

Executable& executable_of(cudaGraphExec_t handle) {
  return *find_object(graph_objects().executables, handle, "an executable graph");
}

UserObject& user_object_of(cudaUserObject_t handle) {
  return *find_object(graph_objects().user_objects, handle, "a user object");
}

void drop_references(cudaUserObject_t handle, unsigned count) {
  UserObject& object = user_object_of(handle);
  if (count > object.references) violation("a user object was released too often");
  object.references -= count;
  if (object.references == 0) graph_objects().user_objects.erase(handle);
}

// Each branch runs on a stream of its own, so only the graph's edges order the nodes.
void replay(Executable& executable, const std::shared_ptr<Stream>& stream) {
  const Graph& graph = *executable.graph;
  std::vector<Mark> ends;
  for (const Node& node : graph.nodes) {
    const Mark previous =
        node.previous ? ends[*node.previous] : enqueue(stream, executable.last_replay);
    std::shared_ptr<Stream> branch = previous.stream;
    if (!node.previous || end_of(branch).position != previous.position) {
      branch = std::make_shared<Stream>(Stream{.device = graph.device, .blocking = false});
      enqueue(branch, previous);
    }
    Mark after = node.awaited ? ends[*node.awaited] : Mark{};
    if (node.external_wait) after = node.external_wait->mark;
    ends.push_back(enqueue(branch, after, node.kernel));
    if (node.external_record) {
      node.external_record->mark = ends.back();
      node.external_record->capture = nullptr;
    }
  }
  // All nodes lead to the last one. The graph's user objects live until that has run.
  executable.last_replay =
      enqueue(stream, ends.back(), {.step = [kept = executable.graph] { return true; }});
}

}  // namespace
}  // namespace standin

using namespace standin;

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* pGraphExec, cudaGraph_t graph,
                                          unsigned long long /*flags*/) {
  return call("cudaGraphInstantiate", [&] {
    auto made = std::make_unique<Executable>(Executable{std::make_shared<Graph>(graph_of(graph))});
    *pGraphExec = reinterpret_cast<cudaGraphExec_t>(made.get());
    graph_objects().executables[*pGraphExec] = std::move(made);
  });
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* pGraphExec, cudaGraph_t graph,
                                 unsigned long long flags) {
  return cudaGraphInstantiateWithFlags(pGraphExec, graph, flags);
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t graphExec, cudaStream_t stream) {
  return call(__func__, [&] {
    const cudaError_t error = check_uncaptured(*stream_of(stream));
    if (error == cudaSuccess) replay(executable_of(graphExec), stream_of(stream));
    return error;
  });
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  return call(__func__, [&] {
    for (const auto& capture : gpu().captures) {
      if (capture->graph.get() == &graph_of(graph)) return cudaErrorIllegalState;
    }
    gpu().graphs.erase(&graph_of(graph));
    return cudaSuccess;
  });
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graphExec) {
  return call(__func__, [&] { graph_objects().executables.erase(&executable_of(graphExec)); });
}

cudaError_t cudaUserObjectCreate(cudaUserObject_t* object_out, void* ptr, cudaHostFn_t destroy,
                                 unsigned initialRefcount, unsigned flags) {
  return call(__func__, [&] {
    if (initialRefcount == 0 || flags != cudaUserObjectNoDestructorSync) {
      return cudaErrorInvalidValue;
    }
    const auto destroy_later = [destroy](void* data) { call_back([=] { destroy(data); }); };
    auto made = std::make_unique<UserObject>(UserObject{{ptr, destroy_later}, initialRefcount});
    *object_out = reinterpret_cast<cudaUserObject_t>(made.get());
    graph_objects().user_objects[*object_out] = std::move(made);
    return cudaSuccess;
  });
}

cudaError_t cudaUserObjectRetain(cudaUserObject_t object, unsigned count) {
  return call(__func__, [&] { user_object_of(object).references += count; });
}

cudaError_t cudaUserObjectRelease(cudaUserObject_t object, unsigned count) {
  return call(__func__, [&] { drop_references(object, count); });
}

cudaError_t cudaGraphRetainUserObject(cudaGraph_t graph, cudaUserObject_t object, unsigned count,
                                      unsigned flags) {
  return call(__func__, [&] {
    if (count == 0) return cudaErrorInvalidValue;
    graph_of(graph).user_objects.push_back(user_object_of(object).life);
    if (flags == cudaGraphUserObjectMove) drop_references(object, count);
    return cudaSuccess;
  });
}
