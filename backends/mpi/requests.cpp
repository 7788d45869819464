#include "backends/mpi/requests.hpp"

#include <stdexcept>
#include <utility>

#include "backends/mpi/runtime.hpp"

namespace cohort::mpi {
namespace {

constexpr std::size_t small_message_bytes = 4 << 10;

// Unlike MPI_Testall, MPI_Test checks again after it has made progress, which saves one poll.
bool is_done(MPI_Request& request) {
  int done = 0;
  check(MPI_Test(&request, &done, MPI_STATUS_IGNORE), "MPI_Test");
  return done != 0;
}

}  // namespace

void Requests::start_transfer(const Call& call, int tag, MPI_Comm comm) {
  const ConstBuffer in = call.input();
  const Buffer out = call.output();
  if (call.destination() >= 0) {
    check(MPI_Isend(in.data(), static_cast<int>(in.count()), MPI_BYTE, call.destination(), tag,
                    comm, &sending_),
          "MPI_Isend");
  }
  if (call.source() >= 0) {
    check(MPI_Irecv(out.data(), static_cast<int>(out.count()), MPI_BYTE, call.source(), tag, comm,
                    &receiving_),
          "MPI_Irecv");
  }
  is_small_ = in.count() <= small_message_bytes && out.count() <= small_message_bytes;
}

bool Requests::are_done() {
  while (!collectives_.empty() && is_done(collectives_.back())) collectives_.pop_back();
  return collectives_.empty() && is_done(receiving_) && is_done(sending_);
}

bool Requests::test(bool is_aborted) {
  if (are_done()) {
    if (is_cancelled_) throw std::runtime_error("aborted");
    if (then_) std::exchange(then_, nullptr)();
    return true;
  }
  if (is_aborted && !std::exchange(is_cancelled_, true)) {
    if (receiving_ != MPI_REQUEST_NULL) MPI_Cancel(&receiving_);
    // MPI reads the buffer of a large send until the message is received, so only a small send can
    // be dropped.
    if (sending_ != MPI_REQUEST_NULL && is_small_) MPI_Request_free(&sending_);
  }
  return false;
}

}  // namespace cohort::mpi
