// Preloaded, this makes the real MPI library take the stand-in's device memory. It says so on
// standard error, once for each function.
#pragma GCC visibility push(default)
#include <mpi.h>

extern "C" int MPIX_Query_cuda_support() { return 1; }
#pragma GCC visibility pop

#include <cstdio>
#include <set>
#include <string>

#include "cuda_standin/gpu.hpp"

namespace {

void* reach(const char* function, const void* data) {
  const auto guard = standin::lock();
  if (standin::device_of(data) < 0) return const_cast<void*>(data);
  static std::set<std::string> announced;
  if (announced.insert(function).second) std::fprintf(stderr, "%s got device memory\n", function);
  return standin::view(data, 0);
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): MPI libraries differ in them.

int MPI_Allreduce(const void* in, void* out, int count, MPI_Datatype type, MPI_Op op,
                  MPI_Comm comm) {
  return PMPI_Allreduce(reach(__func__, in), reach(__func__, out), count, type, op, comm);
}

int MPI_Reduce(const void* in, void* out, int count, MPI_Datatype type, MPI_Op op, int root,
               MPI_Comm comm) {
  return PMPI_Reduce(reach(__func__, in), reach(__func__, out), count, type, op, root, comm);
}

int MPI_Bcast(void* data, int count, MPI_Datatype type, int root, MPI_Comm comm) {
  return PMPI_Bcast(reach(__func__, data), count, type, root, comm);
}

int MPI_Allgather(const void* in, int sent, MPI_Datatype in_type, void* out, int received,
                  MPI_Datatype out_type, MPI_Comm comm) {
  return PMPI_Allgather(reach(__func__, in), sent, in_type, reach(__func__, out), received,
                        out_type, comm);
}

int MPI_Allgatherv(const void* in, int sent, MPI_Datatype in_type, void* out, const int* received,
                   const int* offsets, MPI_Datatype out_type, MPI_Comm comm) {
  return PMPI_Allgatherv(reach(__func__, in), sent, in_type, reach(__func__, out), received,
                         offsets, out_type, comm);
}

int MPI_Gather(const void* in, int sent, MPI_Datatype in_type, void* out, int received,
               MPI_Datatype out_type, int root, MPI_Comm comm) {
  return PMPI_Gather(reach(__func__, in), sent, in_type, reach(__func__, out), received, out_type,
                     root, comm);
}

int MPI_Gatherv(const void* in, int sent, MPI_Datatype in_type, void* out, const int* received,
                const int* offsets, MPI_Datatype out_type, int root, MPI_Comm comm) {
  return PMPI_Gatherv(reach(__func__, in), sent, in_type, reach(__func__, out), received, offsets,
                      out_type, root, comm);
}

int MPI_Scatter(const void* in, int sent, MPI_Datatype in_type, void* out, int received,
                MPI_Datatype out_type, int root, MPI_Comm comm) {
  return PMPI_Scatter(reach(__func__, in), sent, in_type, reach(__func__, out), received, out_type,
                      root, comm);
}

int MPI_Scatterv(const void* in, const int* sent, const int* offsets, MPI_Datatype in_type,
                 void* out, int received, MPI_Datatype out_type, int root, MPI_Comm comm) {
  return PMPI_Scatterv(reach(__func__, in), sent, offsets, in_type, reach(__func__, out), received,
                       out_type, root, comm);
}

int MPI_Alltoall(const void* in, int sent, MPI_Datatype in_type, void* out, int received,
                 MPI_Datatype out_type, MPI_Comm comm) {
  return PMPI_Alltoall(reach(__func__, in), sent, in_type, reach(__func__, out), received, out_type,
                       comm);
}

int MPI_Alltoallv(const void* in, const int* sent, const int* in_offsets, MPI_Datatype in_type,
                  void* out, const int* received, const int* out_offsets, MPI_Datatype out_type,
                  MPI_Comm comm) {
  return PMPI_Alltoallv(reach(__func__, in), sent, in_offsets, in_type, reach(__func__, out),
                        received, out_offsets, out_type, comm);
}

int MPI_Isend(const void* in, int count, MPI_Datatype type, int peer, int tag, MPI_Comm comm,
              MPI_Request* request) {
  return PMPI_Isend(reach(__func__, in), count, type, peer, tag, comm, request);
}

int MPI_Irecv(void* out, int count, MPI_Datatype type, int peer, int tag, MPI_Comm comm,
              MPI_Request* request) {
  return PMPI_Irecv(reach(__func__, out), count, type, peer, tag, comm, request);
}

int MPI_Sendrecv(const void* in, int sent, MPI_Datatype in_type, int destination, int in_tag,
                 void* out, int received, MPI_Datatype out_type, int source, int out_tag,
                 MPI_Comm comm, MPI_Status* status) {
  return PMPI_Sendrecv(reach(__func__, in), sent, in_type, destination, in_tag,
                       reach(__func__, out), received, out_type, source, out_tag, comm, status);
}

// NOLINTEND(readability-inconsistent-declaration-parameter-name)
