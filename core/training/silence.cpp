// SilenceOtherRanks and force_print.
#include "training/silence.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <mutex>
#include <set>

#include "cohort/helpers.hpp"
#include "group/access.hpp"
#include "os/fd.hpp"
#include "os/printing.hpp"
#include "os/system.hpp"

namespace cohort {
namespace {

using detail::Fd;
using detail::flush_output;

std::mutex silence_mutex;  // Guards the next three.
int silence_depth = 0;
Fd real_output;  // Standard output, while /dev/null takes its place.

// The `silenced_` of each object that was made for a world. An object may have static storage, so
// this is never destroyed.
std::set<bool*>& flags_for_worlds() {
  static auto* const flags = new std::set<bool*>;
  return *flags;
}

void add_silence() {
  if (silence_depth == 0) {
    flush_output();
    Fd real(::fcntl(STDOUT_FILENO, F_DUPFD_CLOEXEC, 3));
    const Fd nowhere(::open("/dev/null", O_WRONLY | O_CLOEXEC));
    if (!real || !nowhere || ::dup2(nowhere.get(), STDOUT_FILENO) < 0) {
      detail::throw_errno("cannot silence standard output");
    }
    real_output = std::move(real);
  }
  ++silence_depth;
}

void remove_silence() {
  if (--silence_depth != 0) return;
  flush_output();
  ::dup2(real_output.get(), STDOUT_FILENO);
  real_output.reset();
}

}  // namespace

SilenceOtherRanks::SilenceOtherRanks(const Communicator& comm)
    : silenced_(!comm.is_main_process()) {
  const std::lock_guard lock(silence_mutex);
  if (silenced_) add_silence();
  if (detail::Access::group(comm).topology().is_world()) flags_for_worlds().insert(&silenced_);
}

SilenceOtherRanks::~SilenceOtherRanks() {
  const std::lock_guard lock(silence_mutex);
  flags_for_worlds().erase(&silenced_);
  if (silenced_) remove_silence();
}

void detail::follow_rank_in_silence(bool is_main_process) {
  const std::lock_guard lock(silence_mutex);
  for (bool* silenced : flags_for_worlds()) {
    if (*silenced != is_main_process) continue;
    is_main_process ? remove_silence() : add_silence();
    *silenced = !is_main_process;
  }
}

void force_print(std::string_view line) {
  const std::lock_guard lock(silence_mutex);
  flush_output();
  const int output = real_output ? real_output.get() : STDOUT_FILENO;
  detail::write_unbuffered(output, std::string(line) + '\n');
}

}  // namespace cohort
