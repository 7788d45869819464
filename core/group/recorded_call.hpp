// Puts one call into the flight recorder and the trace.
#pragma once

#include "call/request.hpp"
#include "health/recorder.hpp"
#include "os/deadline.hpp"
#include "tracing/tracer.hpp"

namespace cohort::detail {

/// While it lives, the flight recorder shows a call as in progress. A trace gets the call at its
/// end, also if it fails.
class RecordedCall {
 public:
  RecordedCall(Request& request, Seconds timeout, Recorder& recorder, Tracer* tracer)
      : request_(request), recorder_(recorder), tracer_(tracer) {
    if (tracer != nullptr) start_ = Clock::now();
    recorder.set_timed_by_waits(request.tag.has_value());
    recorder.enter(request.signature, request.options, timeout);
  }
  RecordedCall(const RecordedCall&) = delete;
  RecordedCall& operator=(const RecordedCall&) = delete;
  ~RecordedCall() {
    recorder_.finish();
    if (tracer_ != nullptr) [[unlikely]]
      tracer_->record_call(request_, recorder_.identity().group,
                           recorder_.number_of(request_.signature), start_);
  }

 private:
  const Request& request_;
  Recorder& recorder_;
  Tracer* tracer_;
  Clock::time_point start_;
};

}  // namespace cohort::detail
