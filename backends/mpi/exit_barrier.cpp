#include "backends/mpi/exit_barrier.hpp"

#include <algorithm>
#include <thread>

namespace cohort::mpi {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

// In most exits all ranks arrive within this time, so that no announcement is sent.
constexpr auto announce_after = 100ms;
constexpr auto announce_period = 50ms;
// A waiting rank receives an announcement within this time. A rank whose announcements are all
// older and unreceived concludes that it is the lowest.
constexpr auto acknowledge_wait = 400ms;
constexpr int announce_tag = 0;

}  // namespace

bool ExitBarrier::run(MPI_Comm comm, Clock::time_point deadline) {
  int size = 0;
  MPI_Comm_rank(comm_ = comm, &rank_);
  MPI_Comm_size(comm, &size);
  {
    const std::lock_guard lock(mutex_);
    has_arrived_.assign(size, false);
    has_arrived_[rank_] = true;
  }
  const Clock::time_point start = Clock::now();
  // Polls `is_done`, which returns MPI's status and sets its argument.
  const auto await = [&](const auto& is_done) {
    int done = 0;
    while (is_done(&done) == MPI_SUCCESS && done == 0 && Clock::now() < deadline) {
      receive_announcements();
      std::this_thread::sleep_for(std::min<Clock::duration>((Clock::now() - start) / 8, 5ms));
    }
    return done != 0;
  };

  MPI_Request barrier = MPI_REQUEST_NULL;
  Clock::time_point next_announcement = start + announce_after;
  Clock::time_point last_send = start;
  const auto all_have_arrived = [&](int* done) {
    if (const auto now = Clock::now(); now >= next_announcement) {
      next_announcement = now + announce_period;
      const std::size_t before = sends_.size();
      announce_to_lower_ranks();
      if (sends_.size() != before) last_send = now;
      const std::lock_guard lock(mutex_);
      is_lowest_ = now > last_send + acknowledge_wait && !is_acknowledged();
    }
    return MPI_Test(&barrier, done, MPI_STATUS_IGNORE);
  };
  if (MPI_Ibarrier(comm, &barrier) != MPI_SUCCESS || !await(all_have_arrived)) return false;
  {
    const std::lock_guard lock(mutex_);
    is_lowest_ = false;
  }

  // No message may be in flight at MPI_Finalize. So each rank keeps receiving until its own
  // announcements are complete, and a second barrier shows that everyone's are.
  return await([&](int* done) {
           return MPI_Testall(static_cast<int>(sends_.size()), sends_.data(), done,
                              MPI_STATUSES_IGNORE);
         }) &&
         MPI_Ibarrier(comm, &barrier) == MPI_SUCCESS &&
         await([&](int* done) { return MPI_Test(&barrier, done, MPI_STATUS_IGNORE); });
}

std::vector<int> ExitBarrier::missing() const {
  const std::lock_guard lock(mutex_);
  std::vector<int> ranks;
  for (std::size_t rank = 0; is_lowest_ && rank < has_arrived_.size(); ++rank) {
    if (!has_arrived_[rank]) ranks.push_back(static_cast<int>(rank));
  }
  return ranks;
}

void ExitBarrier::receive_announcements() {
  int found = 0;
  MPI_Status status;
  while (MPI_Iprobe(MPI_ANY_SOURCE, announce_tag, comm_, &found, &status) == MPI_SUCCESS &&
         found != 0) {
    MPI_Recv(nullptr, 0, MPI_BYTE, status.MPI_SOURCE, announce_tag, comm_, MPI_STATUS_IGNORE);
    const std::lock_guard lock(mutex_);
    has_arrived_[status.MPI_SOURCE] = true;
  }
}

// Whether a lower rank has received an announcement. MPI_Test sets a completed request to null.
bool ExitBarrier::is_acknowledged() const {
  return std::find(sends_.begin(), sends_.end(), MPI_REQUEST_NULL) != sends_.end();
}

// Each call about doubles the number of ranks that have been sent an announcement.
void ExitBarrier::announce_to_lower_ranks() {
  for (MPI_Request& send : sends_) {
    int done = 0;
    MPI_Test(&send, &done, MPI_STATUS_IGNORE);
  }
  if (is_acknowledged()) return;
  const int end = std::min(rank_, (2 * static_cast<int>(sends_.size())) + 1);
  for (int lower = static_cast<int>(sends_.size()); lower < end; ++lower) {
    MPI_Issend(nullptr, 0, MPI_BYTE, lower, announce_tag, comm_, &sends_.emplace_back());
  }
}

}  // namespace cohort::mpi
