// Shows with direct calls that the stand-in's CUDA has each rule that it is meant to have.
#include <array>
#include <csignal>
#include <future>
#include <thread>

#include "support/on_device.hpp"

namespace cohort::test::direct_cuda {
namespace {

using namespace std::chrono_literals;

// CUDA does not survive a fork, so the process that runs the tests never starts it.
void in_child(const std::function<void()>& body) {
  on_ranks("shm", 1, [&](int) {
    run_only_what_is_awaited();
    body();
  });
}

cudaEvent_t recorded_on(cudaStream_t stream) {
  cudaEvent_t event = nullptr;
  EXPECT_EQ(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), cudaSuccess);
  EXPECT_EQ(cudaEventRecord(event, stream), cudaSuccess);
  return event;
}

cudaError_t follow(cudaStream_t later, cudaStream_t earlier) {
  return cudaStreamWaitEvent(later, recorded_on(earlier), 0);
}

cudaStream_t capturing(cudaStreamCaptureMode mode = cudaStreamCaptureModeGlobal,
                       cudaStream_t stream = new_stream()) {
  EXPECT_EQ(cudaStreamBeginCapture(stream, mode), cudaSuccess);
  return stream;
}

cudaError_t end_capture(cudaStream_t stream) {
  cudaGraph_t graph = nullptr;
  const cudaError_t result = cudaStreamEndCapture(stream, &graph);
  EXPECT_EQ(graph != nullptr, result == cudaSuccess);
  return result;
}

template <class Action>
auto on_another_thread(const Action& action) {
  return std::async(std::launch::async, action).get();
}

void add_by_kernel(const OnDevice<int>& data, int term, cudaStream_t stream) {
  standin::launch(stream, [data, term] {
    *data.elements() += term;
    return true;
  });
}

TEST(Standin, FaultsWhenTheHostTouchesDeviceMemory) {
  const auto touch = [] {
    std::signal(SIGSEGV, SIG_DFL);  // A sanitizer's handler would report the fault and exit.
    *static_cast<volatile int*>(OnDevice<int>(1).data()) = 1;
  };
  EXPECT_EXIT(touch(), testing::KilledBySignal(SIGSEGV), "");
}

TEST(Standin, EndsAProcessThatBreaksARule) {
  std::array<int, 4> host{};
  EXPECT_DEATH(
      cudaMemcpyAsync(OnDevice<int>(4).data(), host.data(), 16, cudaMemcpyDefault, nullptr),
      "pinned memory");
  const auto call_cuda_back = [] {
    cudaLaunchHostFunc(nullptr, [](void*) { cudaSetDevice(0); }, nullptr);
    cudaStreamSynchronize(nullptr);
  };
  EXPECT_DEATH(call_cuda_back(), "called CUDA");
}

TEST(Standin, CatchesAMissingStreamWait) {
  on_ranks("nccl", 2, [](int) {
    run_only_what_is_awaited();
    cudaStream_t producer = new_stream();
    cudaStream_t consumer = new_stream();
    cudaEvent_t produced = nullptr;
    cudaEventCreateWithFlags(&produced, cudaEventDisableTiming);
    for (const bool waits : {true, false}) {
      const OnDevice<int> data(100, 0);
      data.fill_by_kernel(21, producer);
      cudaEventRecord(produced, producer);
      if (waits) cudaStreamWaitEvent(consumer, produced, 0);
      all_reduce(data, Op::sum, {.stream = consumer});
      EXPECT_TRUE(all_are(data.read_by_kernel(consumer), waits ? 42 : 0));
    }
  });
}

TEST(Standin, GivesEachThreadItsOwnPerThreadStream) {
  in_child([] {
    const OnDevice<int> data(1, 0);
    data.fill_by_kernel(1, cudaStreamPerThread);
    EXPECT_TRUE(
        all_are(on_another_thread([&] { return data.read_by_kernel(cudaStreamPerThread); }), 0));
    EXPECT_TRUE(all_are(data.read_by_kernel(cudaStreamPerThread), 1));
  });
}

TEST(Standin, RunsOutOfMemory) {
  in_child([] {
    standin::set_memory(1000);
    void* data = nullptr;
    void* more = nullptr;
    EXPECT_EQ(cudaMalloc(&data, 600), cudaSuccess);
    std::size_t left = 0;
    std::size_t total = 0;
    cudaMemGetInfo(&left, &total);
    EXPECT_EQ(left, 400U);
    EXPECT_EQ(cudaMalloc(&more, 600), cudaErrorMemoryAllocation);
    EXPECT_EQ(cudaGetLastError(), cudaErrorMemoryAllocation);
    EXPECT_EQ(cudaGetLastError(), cudaSuccess);
    cudaFree(data);
    EXPECT_EQ(cudaMalloc(&more, 600), cudaSuccess);
  });
}

TEST(StandinGraphs, ReplayEveryKindOfWorkAcrossAForkAndAJoin) {
  in_child([] {
    cudaStream_t origin = new_stream();
    cudaStream_t branch = new_stream();
    const OnDevice<int> total(1, 0);
    const OnDevice<int> copy(2, 7);
    int host_calls = 0;
    const CapturedGraph graph(origin, [&] {
      add_by_kernel(total, 1, origin);
      EXPECT_EQ(follow(branch, origin), cudaSuccess);
      cudaMemsetAsync(copy.data(), 0, 8, branch);
      cudaMemcpyAsync(copy.data(), total.data(), 4, cudaMemcpyDefault, branch);
      cudaLaunchHostFunc(origin, [](void* calls) { ++*static_cast<int*>(calls); }, &host_calls);
      EXPECT_EQ(follow(origin, branch), cudaSuccess);
      add_by_kernel(total, 10, origin);
    });
    EXPECT_TRUE(all_are(total.read_by_kernel(origin), 0));
    for (int step = 0; step < 3; ++step) graph.replay();
    EXPECT_EQ(copy.read_by_kernel(origin), (std::vector{23, 0}));
    EXPECT_TRUE(all_are(total.peek(), 33));
    EXPECT_EQ(host_calls, 3);
  });
}

TEST(StandinGraphs, OrderBranchesOnlyByTheirEdges) {
  in_child([] {
    cudaStream_t origin = new_stream();
    cudaStream_t branch = new_stream();
    const OnDevice<int> data(1, 0);
    const CapturedGraph graph(origin, [&] {
      follow(branch, origin);
      data.fill_by_kernel(1, branch);
      data.fill_by_kernel(2, origin);
      follow(origin, branch);
    });
    graph.replay();
    EXPECT_TRUE(all_are(data.read_by_kernel(origin), 1));
  });
}

TEST(StandinGraphs, TellWhichCaptureAStreamIsIn) {
  in_child([] {
    const auto id_of = [](cudaStream_t stream) {
      cudaStreamCaptureStatus status{};
      unsigned long long id = 0;
      EXPECT_EQ(cudaStreamGetCaptureInfo(stream, &status, &id), cudaSuccess);
      return status == cudaStreamCaptureStatusActive ? id : 0;
    };
    cudaStream_t origin = capturing();
    cudaStream_t branch = new_stream();
    const auto first = id_of(origin);
    EXPECT_EQ(id_of(branch), 0U);
    follow(branch, origin);
    follow(origin, branch);
    EXPECT_EQ(id_of(branch), first);
    EXPECT_EQ(end_capture(origin), cudaSuccess);
    EXPECT_EQ(id_of(branch), 0U);
    EXPECT_GT(id_of(capturing(cudaStreamCaptureModeGlobal, origin)), first);
  });
}

TEST(StandinGraphs, AreInvalidatedByWhatNoModeAllows) {
  in_child([] {
    const auto expect = [](cudaError_t error, const auto& action) {
      cudaStream_t stream = capturing(cudaStreamCaptureModeRelaxed);
      EXPECT_EQ(action(stream), error);
      cudaStreamCaptureStatus status{};
      cudaStreamIsCapturing(stream, &status);
      EXPECT_EQ(status, cudaStreamCaptureStatusInvalidated) << cudaGetErrorString(error);
      EXPECT_EQ(follow(stream, new_stream()), cudaErrorStreamCaptureInvalidated);
      EXPECT_EQ(end_capture(stream), cudaErrorStreamCaptureInvalidated);
      EXPECT_EQ(cudaStreamSynchronize(stream), cudaSuccess);
    };
    expect(cudaErrorStreamCaptureUnsupported, cudaStreamSynchronize);
    expect(cudaErrorStreamCaptureUnsupported, cudaStreamQuery);
    expect(cudaErrorStreamCaptureUnsupported, [](auto) { return cudaDeviceSynchronize(); });
    expect(cudaErrorCapturedEvent, [](auto own) { return cudaEventQuery(recorded_on(own)); });
    expect(cudaErrorCapturedEvent, [](auto own) { return cudaEventSynchronize(recorded_on(own)); });
    expect(cudaErrorStreamCaptureIsolation, [](auto own) { return follow(own, new_stream()); });
    expect(cudaErrorStreamCaptureImplicit, [](auto own) { return follow(nullptr, own); });
    expect(cudaErrorStreamCaptureUnmatched, [](auto own) {
      cudaStream_t branch = new_stream();
      follow(branch, own);
      return end_capture(branch);
    });
    expect(cudaErrorStreamCaptureMerge,
           [](auto own) { return follow(own, capturing(cudaStreamCaptureModeRelaxed)); });
  });
}

TEST(StandinGraphs, MustEndJoinedAndOnTheirThreadAndLeaveTheirEventsUnusable) {
  in_child([] {
    cudaStream_t stream = capturing();
    EXPECT_EQ(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal), cudaErrorIllegalState);
    cudaStream_t branch = new_stream();
    follow(branch, stream);
    follow(stream, branch);
    standin::launch(branch, [] { return true; });
    EXPECT_EQ(end_capture(stream), cudaErrorStreamCaptureUnjoined);

    cudaEvent_t event = recorded_on(capturing(cudaStreamCaptureModeGlobal, stream));
    EXPECT_EQ(end_capture(stream), cudaSuccess);
    EXPECT_EQ(cudaEventQuery(event), cudaErrorCapturedEvent);
    EXPECT_EQ(cudaStreamWaitEvent(stream, event, 0), cudaErrorCapturedEvent);
    cudaEventRecord(event, stream);
    EXPECT_EQ(cudaEventSynchronize(event), cudaSuccess);

    capturing(cudaStreamCaptureModeGlobal, stream);
    EXPECT_EQ(on_another_thread([&] { return end_capture(stream); }),
              cudaErrorStreamCaptureWrongThread);
  });
}

TEST(StandinGraphs, ShutOutTheLegacyStreamWhileABlockingStreamCaptures) {
  in_child([] {
    const OnDevice<int> data(1);
    EXPECT_EQ(cudaStreamBeginCapture(nullptr, cudaStreamCaptureModeGlobal),
              cudaErrorStreamCaptureUnsupported);
    cudaStream_t independent = capturing();
    EXPECT_EQ(cudaMemsetAsync(data.data(), 0, 4, nullptr), cudaSuccess);

    capturing(cudaStreamCaptureModeGlobal, cudaStreamPerThread);
    cudaStreamCaptureStatus status{};
    EXPECT_EQ(cudaStreamIsCapturing(nullptr, &status), cudaErrorStreamCaptureImplicit);
    EXPECT_EQ(end_capture(cudaStreamPerThread), cudaSuccess);

    capturing(cudaStreamCaptureModeGlobal, cudaStreamPerThread);
    EXPECT_EQ(cudaMemsetAsync(data.data(), 0, 4, nullptr), cudaErrorStreamCaptureImplicit);
    EXPECT_EQ(end_capture(cudaStreamPerThread), cudaErrorStreamCaptureInvalidated);
    EXPECT_EQ(end_capture(independent), cudaSuccess);
  });
}

TEST(StandinGraphs, ForbidUnsafeCallsAsTheModesOfCaptureAndThreadSay) {
  in_child([] {
    constexpr auto global = cudaStreamCaptureModeGlobal;
    constexpr auto local = cudaStreamCaptureModeThreadLocal;
    constexpr auto relaxed = cudaStreamCaptureModeRelaxed;
    cudaStream_t outside = new_stream();
    cudaEvent_t event = recorded_on(outside);
    cudaEventSynchronize(event);
    void* data = nullptr;
    const std::array<std::function<cudaError_t()>, 5> calls{
        [&] { return cudaHostAlloc(&data, 1, 0); }, [&] { return cudaMalloc(&data, 1); },
        [&] { return cudaFree(data); }, [&] { return cudaEventQuery(event); },
        [&] { return cudaStreamSynchronize(outside); }};
    const auto expect = [&](bool allowed, auto capture, cudaStreamCaptureMode mode,
                            bool elsewhere) {
      for (const auto& call : calls) {
        const auto call_in_mode = [&] {
          cudaThreadExchangeStreamCaptureMode(&mode);
          const cudaError_t result = call();
          cudaThreadExchangeStreamCaptureMode(&mode);
          return result;
        };
        cudaMalloc(&data, 1);
        cudaStream_t stream = capturing(capture);
        EXPECT_EQ(elsewhere ? on_another_thread(call_in_mode) : call_in_mode(),
                  allowed ? cudaSuccess : cudaErrorStreamCaptureUnsupported);
        EXPECT_EQ(end_capture(stream), allowed ? cudaSuccess : cudaErrorStreamCaptureInvalidated);
      }
    };
    for (const bool elsewhere : {true, false}) {
      expect(false, global, global, elsewhere);
      expect(elsewhere, global, local, elsewhere);
      expect(elsewhere, local, global, elsewhere);
      expect(true, global, relaxed, elsewhere);
      expect(true, relaxed, global, elsewhere);
    }
  });
}

TEST(StandinGraphs, ReachEventsOutsideThroughExternalNodes) {
  in_child([] {
    cudaStream_t stream = new_stream();
    cudaStream_t outside = new_stream();
    const OnDevice<int> data(1, 0);
    cudaEvent_t before = recorded_on(outside);
    cudaEvent_t after = recorded_on(outside);
    const CapturedGraph graph(stream, [&] {
      cudaStreamWaitEvent(stream, before, cudaEventWaitExternal);
      add_by_kernel(data, 1, stream);
      cudaEventRecordWithFlags(after, stream, cudaEventRecordExternal);
    });
    data.fill_by_kernel(10, outside);
    cudaEventRecord(before, outside);
    graph.replay();
    EXPECT_EQ(cudaEventSynchronize(after), cudaSuccess);
    EXPECT_TRUE(all_are(data.peek(), 11));
  });
}

TEST(StandinGraphs, KeepAUserObjectUntilTheirLastReplayHasEnded) {
  in_child([] {
    using Promise = std::promise<void>;
    auto* promise = new Promise;
    const auto destroyed = promise->get_future();
    const auto destroy = [](void* own) {
      std::unique_ptr<Promise>(static_cast<Promise*>(own))->set_value();
    };
    cudaStream_t stream = new_stream();
    Gate gate(stream);
    CapturedGraph(stream, [&] {
      cudaStreamCaptureStatus status{};
      cudaGraph_t graph = nullptr;
      cudaStreamGetCaptureInfo(stream, &status, nullptr, &graph);
      cudaUserObject_t object = nullptr;
      cudaUserObjectCreate(&object, static_cast<void*>(promise), destroy, 2,
                           cudaUserObjectNoDestructorSync);
      EXPECT_EQ(cudaGraphRetainUserObject(graph, object, 1, cudaGraphUserObjectMove), cudaSuccess);
      EXPECT_EQ(cudaUserObjectRelease(object, 1), cudaSuccess);
    }).replay();
    EXPECT_EQ(destroyed.wait_for(30ms), std::future_status::timeout);
    gate.open();
    cudaStreamSynchronize(stream);
    EXPECT_EQ(destroyed.wait_for(30s), std::future_status::ready);
  });
}

}  // namespace
}  // namespace cohort::test::direct_cuda
