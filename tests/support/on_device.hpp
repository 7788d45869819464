// Device memory, streams and kernels for tests on the stand-in.
#pragma once

#include <algorithm>
#include <atomic>
#include <memory>
#include <stdexcept>
#include <vector>

#include "cuda_standin/standin.hpp"
#include "support/ranks.hpp"

namespace cohort::test {

/// Lives as long as its rank does.
inline cudaStream_t new_stream() {
  cudaStream_t stream = nullptr;
  EXPECT_EQ(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), cudaSuccess);
  return stream;
}

/// Elements on the current GPU. They are never freed, since that would wait for the whole GPU.
template <class T>
class OnDevice : public Buffer {
 public:
  explicit OnDevice(std::size_t count) : Buffer(allocate_on_device(count)) {}
  OnDevice(std::size_t count, T value) : OnDevice(count) { std::fill_n(elements(), count, value); }

  /// What is there now, whatever is still on the streams.
  [[nodiscard]] std::vector<T> peek() const {
    return std::vector<T>(elements(), elements() + count());
  }

  void fill_by_kernel(T value, cudaStream_t stream) const {
    standin::launch(stream, [self = *this, value] {
      std::fill_n(self.elements(), self.count(), value);
      return true;
    });
  }

  /// What a kernel at the end of the stream sees.
  [[nodiscard]] std::vector<T> read_by_kernel(cudaStream_t stream) const {
    std::vector<T> seen;
    standin::launch(stream, [&] {
      seen = peek();
      return true;
    });
    EXPECT_EQ(cudaStreamSynchronize(stream), cudaSuccess);
    return seen;
  }

  [[nodiscard]] T* elements() const {
    return reinterpret_cast<T*>(standin::view(data(), size_bytes()));
  }

 private:
  static Buffer allocate_on_device(std::size_t count) {
    void* data = nullptr;
    int ordinal = -1;
    EXPECT_EQ(cudaMalloc(&data, count * sizeof(T)), cudaSuccess);
    EXPECT_EQ(cudaGetDevice(&ordinal), cudaSuccess);
    return {static_cast<T*>(data), count, Device::cuda(ordinal)};
  }
};

/// A kernel that holds its stream until `open` is called.
class Gate {
 public:
  explicit Gate(cudaStream_t stream) {
    standin::launch(stream, [is_open = is_open_] { return is_open->load(); });
  }
  Gate(const Gate&) = delete;
  Gate& operator=(const Gate&) = delete;
  ~Gate() { open(); }

  void open() { *is_open_ = true; }

 private:
  std::shared_ptr<std::atomic<bool>> is_open_ = std::make_shared<std::atomic<bool>>(false);
};

/// Work now runs only if something waits for it, so a missing wait cannot pass by luck. NCCL
/// kernels that are launched close together, and that nothing orders, compete for the GPU.
inline void run_only_what_is_awaited() {
  standin::set_delay(std::chrono::hours(1));
  standin::set_wait_for_rival(std::chrono::milliseconds(5));
}

/// Captures what `work` puts on a stream, and replays it. NCCL cannot end a communicator while a
/// graph with its calls lives.
class CapturedGraph {
 public:
  template <class Work>
  CapturedGraph(cudaStream_t stream, const Work& work) : stream_(stream) {
    EXPECT_EQ(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal), cudaSuccess);
    work();
    cudaGraph_t graph = nullptr;
    EXPECT_EQ(cudaStreamEndCapture(stream, &graph), cudaSuccess);
    if (graph == nullptr) throw std::runtime_error("the capture has failed");
    EXPECT_EQ(cudaGraphInstantiateWithFlags(&executable_, graph, 0), cudaSuccess);
    EXPECT_EQ(cudaGraphDestroy(graph), cudaSuccess);
  }
  CapturedGraph(const CapturedGraph&) = delete;
  CapturedGraph& operator=(const CapturedGraph&) = delete;
  ~CapturedGraph() { EXPECT_EQ(cudaGraphExecDestroy(executable_), cudaSuccess); }

  void replay() const { EXPECT_EQ(cudaGraphLaunch(executable_, stream_), cudaSuccess); }

 private:
  cudaStream_t stream_;
  cudaGraphExec_t executable_ = nullptr;
};

template <class T>
bool all_are(const std::vector<T>& values, std::type_identity_t<T> expected) {
  return std::all_of(values.begin(), values.end(), [&](T value) { return value == expected; });
}

}  // namespace cohort::test
