#include "backends/mpi/roll_call.hpp"

#include <algorithm>
#include <thread>

namespace cohort::mpi {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

// Most exits are over before the first message, and cost only the barrier.
constexpr auto first_call_after = 100ms;
constexpr auto call_period = 50ms;
// A rank that has just come needs this long to be heard.
constexpr auto hearing_time = 400ms;
constexpr int roll_tag = 0;

}  // namespace

bool RollCall::run(MPI_Comm comm, Clock::time_point deadline) {
  int size = 0;
  MPI_Comm_rank(comm_ = comm, &rank_);
  MPI_Comm_size(comm, &size);
  {
    const std::lock_guard lock(mutex_);
    has_come_.assign(size, false);
    has_come_[rank_] = true;
  }
  const Clock::time_point start = Clock::now();
  // Polls `is_done`, which returns MPI's status and sets its argument.
  const auto await = [&](const auto& is_done) {
    int done = 0;
    while (is_done(&done) == MPI_SUCCESS && done == 0 && Clock::now() < deadline) {
      take_messages();
      std::this_thread::sleep_for(std::min<Clock::duration>((Clock::now() - start) / 8, 5ms));
    }
    return done != 0;
  };

  MPI_Request barrier = MPI_REQUEST_NULL;
  Clock::time_point next_call = start + first_call_after;
  Clock::time_point last_send = start;
  const auto all_have_come = [&](int* done) {
    if (const auto now = Clock::now(); now >= next_call) {
      next_call = now + call_period;
      const std::size_t before = sends_.size();
      call_lower_ranks();
      if (sends_.size() != before) last_send = now;
      const std::lock_guard lock(mutex_);
      is_lowest_ = now > last_send + hearing_time && !is_heard();
    }
    return MPI_Test(&barrier, done, MPI_STATUS_IGNORE);
  };
  if (MPI_Ibarrier(comm, &barrier) != MPI_SUCCESS || !await(all_have_come)) return false;
  {
    const std::lock_guard lock(mutex_);
    is_lowest_ = false;
  }

  // MPI_Finalize must find no message on its way, so each rank receives until all have been heard.
  return await([&](int* done) {
           return MPI_Testall(static_cast<int>(sends_.size()), sends_.data(), done,
                              MPI_STATUSES_IGNORE);
         }) &&
         MPI_Ibarrier(comm, &barrier) == MPI_SUCCESS &&
         await([&](int* done) { return MPI_Test(&barrier, done, MPI_STATUS_IGNORE); });
}

std::vector<int> RollCall::missing() const {
  const std::lock_guard lock(mutex_);
  std::vector<int> ranks;
  for (std::size_t rank = 0; is_lowest_ && rank < has_come_.size(); ++rank) {
    if (!has_come_[rank]) ranks.push_back(static_cast<int>(rank));
  }
  return ranks;
}

void RollCall::take_messages() {
  int found = 0;
  MPI_Status status;
  while (MPI_Iprobe(MPI_ANY_SOURCE, roll_tag, comm_, &found, &status) == MPI_SUCCESS &&
         found != 0) {
    MPI_Recv(nullptr, 0, MPI_BYTE, status.MPI_SOURCE, roll_tag, comm_, MPI_STATUS_IGNORE);
    const std::lock_guard lock(mutex_);
    has_come_[status.MPI_SOURCE] = true;
  }
}

bool RollCall::is_heard() const {
  return std::find(sends_.begin(), sends_.end(), MPI_REQUEST_NULL) != sends_.end();
}

void RollCall::call_lower_ranks() {
  for (MPI_Request& send : sends_) {
    int done = 0;
    MPI_Test(&send, &done, MPI_STATUS_IGNORE);
  }
  if (is_heard()) return;
  const int end = std::min(rank_, (2 * static_cast<int>(sends_.size())) + 1);
  for (int lower = static_cast<int>(sends_.size()); lower < end; ++lower) {
    MPI_Issend(nullptr, 0, MPI_BYTE, lower, roll_tag, comm_, &sends_.emplace_back());
  }
}

}  // namespace cohort::mpi
