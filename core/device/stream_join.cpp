#include "device/stream_join.hpp"

#include <span>
#include <utility>

namespace cohort::detail {

void StreamJoin::add(void* stream) {
  std::size_t index = 0;
  while (index < used_ && !sources_[index].is(stream)) ++index;
  if (index == sources_.size()) sources_.push_back({nullptr, {}, runtime_.new_event()});
  Source& source = sources_[index];
  runtime_.record(source.event, stream);
  source.stream = stream;
  source.thread = this_thread_id();
  if (index == used_) ++used_;
}

void* StreamJoin::behind_all(void* stream) {
  if (used_ == 0 || (used_ == 1 && sources_.front().is(stream))) {
    used_ = 0;
    return stream;
  }
  add(stream);
  if (own_stream_ == nullptr) own_stream_ = runtime_.new_stream();
  for (const Source& source : std::span(sources_).first(std::exchange(used_, 0)))
    runtime_.order(source.event, own_stream_.get());
  return own_stream_.get();
}

}  // namespace cohort::detail
