// Stream capture: turns the work on streams into a graph, and enforces CUDA's rules for that.
#include <algorithm>

#include "cuda_standin/machine.hpp"

namespace standin {
namespace {

thread_local cudaStreamCaptureMode thread_mode = cudaStreamCaptureModeGlobal;

cudaError_t invalidate(Capture& capture, cudaError_t error) {
  capture.invalidated = true;
  return error;
}

template <class Conflicts>
cudaError_t invalidate_if(cudaError_t error, const Conflicts& conflicts) {
  cudaError_t result = cudaSuccess;
  for (const auto& capture : gpu().captures) {
    if (conflicts(*capture)) result = invalidate(*capture, error);
  }
  return result;
}

// The legacy default stream waits for every blocking stream of its GPU, and so for their captures.
bool depends_implicitly(const Stream& stream, const Capture& capture) {
  return stream.legacy &&
         std::any_of(capture.streams.begin(), capture.streams.end(), [&](const auto& other) {
           return other->blocking && other->device == stream.device;
         });
}

cudaError_t check_usable(const Stream& stream) {
  if (stream.capture && stream.capture->invalidated) return cudaErrorStreamCaptureInvalidated;
  return invalidate_if(cudaErrorStreamCaptureImplicit,
                       [&](const Capture& each) { return depends_implicitly(stream, each); });
}

cudaError_t add_node(Stream& stream, Node node) {
  std::vector<Node>& nodes = stream.capture->graph->nodes;
  node.previous = stream.last_node;
  stream.last_node = nodes.size();
  nodes.push_back(std::move(node));
  return cudaSuccess;
}

// A stream that waits for a captured event becomes part of that capture.
cudaError_t await_captured(const Event& event, const std::shared_ptr<Stream>& stream) {
  Capture& capture = *event.capture;
  if (!capture.graph) {
    return stream->capture ? invalidate(*stream->capture, cudaErrorCapturedEvent)
                           : cudaErrorCapturedEvent;
  }
  if (capture.invalidated) return cudaErrorStreamCaptureInvalidated;
  if (stream->legacy) return invalidate(capture, cudaErrorStreamCaptureImplicit);
  if (!stream->capture) {
    stream->capture = event.capture;
    stream->last_node = 0;
    capture.streams.push_back(stream);
  } else if (stream->capture != event.capture) {
    capture.invalidated = true;
    return invalidate(*stream->capture, cudaErrorStreamCaptureMerge);
  }
  return add_node(*stream, {.awaited = event.node});
}

bool all_lead_to(const std::vector<Node>& nodes, std::size_t last) {
  std::vector<bool> leads(nodes.size());
  leads[last] = true;
  for (std::size_t index = nodes.size(); index-- > 0;) {
    if (!leads[index]) return false;
    if (nodes[index].previous) leads[*nodes[index].previous] = true;
    if (nodes[index].awaited) leads[*nodes[index].awaited] = true;
  }
  return true;
}

cudaError_t end_capture(const std::shared_ptr<Stream>& stream, cudaGraph_t* result) {
  *result = nullptr;
  const std::shared_ptr<Capture> capture = stream->capture;
  if (!capture) return cudaErrorIllegalState;
  if (stream != capture->streams[0]) return invalidate(*capture, cudaErrorStreamCaptureUnmatched);
  if (capture->mode != cudaStreamCaptureModeRelaxed &&
      capture->thread != std::this_thread::get_id()) {
    return invalidate(*capture, cudaErrorStreamCaptureWrongThread);
  }
  const std::shared_ptr<Graph> graph = std::exchange(capture->graph, nullptr);
  for (const auto& member : std::exchange(capture->streams, {})) member->capture = nullptr;
  std::erase(gpu().captures, capture);
  if (capture->invalidated || !all_lead_to(graph->nodes, stream->last_node)) {
    gpu().graphs.erase(graph.get());
    return capture->invalidated ? cudaErrorStreamCaptureInvalidated
                                : cudaErrorStreamCaptureUnjoined;
  }
  *result = reinterpret_cast<cudaGraph_t>(graph.get());
  return cudaSuccess;
}

cudaError_t describe_capture(cudaStream_t handle, cudaStreamCaptureStatus* status,
                             unsigned long long* id, cudaGraph_t* graph) {
  const auto stream = stream_of(handle);
  for (const auto& capture : gpu().captures) {
    if (depends_implicitly(*stream, *capture)) return cudaErrorStreamCaptureImplicit;
  }
  const Capture* capture = stream->capture.get();
  if (capture == nullptr || capture->invalidated) {
    *status = capture == nullptr ? cudaStreamCaptureStatusNone : cudaStreamCaptureStatusInvalidated;
    return cudaSuccess;
  }
  *status = cudaStreamCaptureStatusActive;
  if (id != nullptr) *id = capture->id;
  if (graph != nullptr) *graph = reinterpret_cast<cudaGraph_t>(capture->graph.get());
  return cudaSuccess;
}

}  // namespace

std::uint64_t capture_of(const Stream& stream) { return stream.capture ? stream.capture->id : 0; }

cudaError_t submit(const std::shared_ptr<Stream>& stream, Kernel kernel) {
  if (const cudaError_t error = check_usable(*stream); error != cudaSuccess) return error;
  if (stream->capture) return add_node(*stream, {.kernel = std::move(kernel)});
  enqueue(stream, {}, std::move(kernel));
  return cudaSuccess;
}

cudaError_t record(const std::shared_ptr<Event>& event, const std::shared_ptr<Stream>& stream,
                   bool external) {
  if (const cudaError_t error = check_usable(*stream); error != cudaSuccess) return error;
  if (external) {
    return stream->capture ? add_node(*stream, {.external_record = event}) : cudaErrorIllegalState;
  }
  event->capture = stream->capture;
  event->node = stream->last_node;
  event->mark = stream->capture ? Mark{} : enqueue(stream);
  return cudaSuccess;
}

cudaError_t await(const std::shared_ptr<Event>& event, const std::shared_ptr<Stream>& stream,
                  bool external) {
  if (const cudaError_t error = check_usable(*stream); error != cudaSuccess) return error;
  if (external) {
    return stream->capture ? add_node(*stream, {.external_wait = event}) : cudaErrorIllegalState;
  }
  if (event->capture) return await_captured(*event, stream);
  if (!stream->capture) {
    enqueue(stream, event->mark);
  } else if (event->mark.stream) {
    // Even an event that has long been complete is refused.
    return invalidate(*stream->capture, cudaErrorStreamCaptureIsolation);
  }
  return cudaSuccess;
}

cudaError_t order_after(const std::shared_ptr<Stream>& later,
                        const std::shared_ptr<Stream>& earlier) {
  const auto event = std::make_shared<Event>();
  const cudaError_t error = record(event, earlier, false);
  return error != cudaSuccess ? error : await(event, later, false);
}

cudaError_t check_unsafe_call() {
  return invalidate_if(cudaErrorStreamCaptureUnsupported, [](const Capture& capture) {
    if (thread_mode == cudaStreamCaptureModeRelaxed) return false;
    if (capture.thread == std::this_thread::get_id()) {
      return capture.mode != cudaStreamCaptureModeRelaxed;
    }
    return thread_mode == cudaStreamCaptureModeGlobal &&
           capture.mode == cudaStreamCaptureModeGlobal;
  });
}

cudaError_t check_uncaptured(const Stream& stream) {
  return stream.capture ? invalidate(*stream.capture, cudaErrorStreamCaptureUnsupported)
                        : check_usable(stream);
}

cudaError_t check_uncaptured(const Event& event) {
  return event.capture ? invalidate(*event.capture, cudaErrorCapturedEvent) : cudaSuccess;
}

cudaError_t check_device_uncaptured() {
  return invalidate_if(cudaErrorStreamCaptureUnsupported, [](const Capture& capture) {
    return capture.graph->device == current_device;
  });
}

}  // namespace standin

using namespace standin;

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, thread_mode);
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  return call(__func__, [&] {
    static std::uint64_t last_id = 0;
    const auto origin = stream_of(stream);
    if (origin->legacy) return cudaErrorStreamCaptureUnsupported;
    if (origin->capture) return cudaErrorIllegalState;
    const auto graph = std::make_shared<Graph>(Graph{.device = origin->device});
    graph->nodes.emplace_back();
    gpu().graphs[graph.get()] = graph;
    origin->capture = std::make_shared<Capture>(
        Capture{++last_id, mode, std::this_thread::get_id(), graph, {origin}});
    origin->last_node = 0;
    gpu().captures.push_back(origin->capture);
    return cudaSuccess;
  });
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* pGraph) {
  return call(__func__, [&] { return end_capture(stream_of(stream), pGraph); });
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* pCaptureStatus) {
  return call(__func__, [&] { return describe_capture(stream, pCaptureStatus, nullptr, nullptr); });
}

// CUDA 12's header gives this function the suffix _v2, and no parameter for the edges.
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream,
                                     cudaStreamCaptureStatus* captureStatus_out,
                                     unsigned long long* id_out, cudaGraph_t* graph_out,
                                     const cudaGraphNode_t** dependencies_out,
#if CUDART_VERSION >= 13000
                                     const cudaGraphEdgeData** /*edgeData_out*/,
#endif
                                     size_t* numDependencies_out) {
  if (dependencies_out != nullptr || numDependencies_out != nullptr) {
    violation("the stand-in does not list the nodes of a graph");
  }
  return call("cudaStreamGetCaptureInfo",
              [&] { return describe_capture(stream, captureStatus_out, id_out, graph_out); });
}
