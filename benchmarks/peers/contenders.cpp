#include "contenders.hpp"

#include <gloo/allreduce.h>
#include <gloo/math.h>
#include <gloo/rendezvous/context.h>
#include <gloo/rendezvous/file_store.h>
#include <gloo/transport/tcp/device.h>
#include <mpi.h>

#include <cohort/cohort.hpp>
#include <cstdlib>

namespace bench {
namespace {

using cohort::Buffer;
using cohort::Operation;

class Cohort final : public Contender {
 public:
  Cohort(const std::string& backend, bool shares_memory)
      : parallel_(backend), shares_memory_(shares_memory) {}

  std::shared_ptr<void> allocate(std::size_t bytes) override {
    if (!shares_memory_) return Contender::allocate(bytes);
    const auto memory =
        std::make_shared<cohort::Allocation<std::byte>>(cohort::allocate<std::byte>(bytes));
    return {memory, memory->data()};
  }

  void run(Operation operation, Buffer in, Buffer out) override {
    switch (operation) {
      case Operation::all_reduce:
        return cohort::all_reduce(in);
      case Operation::broadcast:
        return cohort::broadcast(in);
      case Operation::all_gather:
        return cohort::all_gather(in, out);
      case Operation::reduce_scatter:
        return cohort::reduce_scatter(in, out);
      case Operation::all_to_all:
        return cohort::all_to_all(in, out);
      default:
        return cohort::barrier();
    }
  }

 private:
  cohort::Parallel parallel_;
  bool shares_memory_;
};

// As a plain MPI program would have it: single-threaded, and with fatal errors.
class DirectMpi final : public Contender {
 public:
  explicit DirectMpi(int ranks) : ranks_(ranks) { MPI_Init(nullptr, nullptr); }
  ~DirectMpi() override { MPI_Finalize(); }

  void run(Operation operation, Buffer in, Buffer out) override {
    const auto count = static_cast<int>(in.count());
    MPI_Comm all = MPI_COMM_WORLD;
    if (operation == Operation::all_reduce) {
      MPI_Allreduce(MPI_IN_PLACE, in.data(), count, MPI_FLOAT, MPI_SUM, all);
    } else if (operation == Operation::broadcast) {
      MPI_Bcast(in.data(), count, MPI_FLOAT, 0, all);
    } else if (operation == Operation::all_gather) {
      MPI_Allgather(in.data(), count, MPI_FLOAT, out.data(), count, MPI_FLOAT, all);
    } else if (operation == Operation::reduce_scatter) {
      MPI_Reduce_scatter_block(in.data(), out.data(), count / ranks_, MPI_FLOAT, MPI_SUM, all);
    } else if (operation == Operation::all_to_all) {
      MPI_Alltoall(in.data(), count / ranks_, MPI_FLOAT, out.data(), count / ranks_, MPI_FLOAT,
                   all);
    } else {
      MPI_Barrier(all);
    }
  }

 private:
  int ranks_;
};

class DirectGloo final : public Contender {
 public:
  DirectGloo(int rank, int ranks, const std::string& folder)
      : context_(std::make_shared<gloo::rendezvous::Context>(rank, ranks)) {
    auto device = gloo::transport::tcp::CreateDevice("127.0.0.1");
    const auto store = std::make_shared<gloo::rendezvous::FileStore>(folder);
#ifdef GLOO_SHARED_STORE
    context_->connectFullMesh(store, device);
#else
    context_->connectFullMesh(*store, device);
#endif
  }

  void run(Operation operation, Buffer in, Buffer /*out*/) override {
    if (operation != Operation::all_reduce)
      throw std::invalid_argument("direct-gloo has only all_reduce");
    gloo::AllreduceOptions options(context_);
    options.setOutput(static_cast<float*>(in.data()), in.count());
    options.setReduceFunction(
        static_cast<void (*)(void*, const void*, const void*, std::size_t)>(gloo::sum<float>));
    gloo::allreduce(options);
  }

 private:
  std::shared_ptr<gloo::rendezvous::Context> context_;
};

}  // namespace

std::shared_ptr<void> Contender::allocate(std::size_t bytes) {
  constexpr std::size_t page = 4096;
  return {std::aligned_alloc(page, (bytes / page + 1) * page), std::free};
}

std::unique_ptr<Contender> make_contender(const std::string& name, int rank, int ranks,
                                          const std::string& folder) {
  if (name == "direct-mpi") return std::make_unique<DirectMpi>(ranks);
  if (name == "direct-gloo") return std::make_unique<DirectGloo>(rank, ranks, folder);
  if (name == "shm-allocate") return std::make_unique<Cohort>("shm", true);
  return std::make_unique<Cohort>(name, false);
}

}  // namespace bench
