#include "host/transfer.hpp"

#include <cstring>

#include "call/buffers.hpp"

namespace cohort::detail {

// NOLINTNEXTLINE(cppcoreguidelines-pro-type-member-init): the envelope is written before its use.
Transfer::Transfer(const Transport& transport, const Request& request, const Execution& execution)
    : transport_(transport),
      request_(request),
      sender_file_(execution.sender_file),
      sends_(request.operation == Operation::send),
      is_at_envelope_(execution.compares || request.tag),
      rest_(as_bytes(sends_ ? request.in : ConstBuffer(request.out))) {
  call_.operation = static_cast<int>(request.operation);
  (sends_ ? call_.destination : call_.source) = request.peer();
  call_.stream = request.options.stream;
  call_.timeout_ns = execution.timeout_ns;
  if (!is_at_envelope_) {
    next();
    return;
  }
  if (sends_) write_envelope();
  if (sends_ && request.tag)
    std::memcpy(&envelope_.bytes[envelope_.room()], &*request.tag, sizeof *request.tag);
  point_call_at({&envelope_, sizeof envelope_, DataType::byte});
}

void Transfer::next() {
  if (std::exchange(is_at_envelope_, false) && !sends_) read_envelope();
  const std::size_t bytes =
      std::min(rest_.count(), transport_.capabilities().transfer_chunk_bytes());
  point_call_at(rest_.slice(0, bytes));
  rest_ = rest_.slice(bytes, rest_.count() - bytes);
}

void Transfer::write_envelope() {
  const char* path = request_.options.file;
  if (path == nullptr || path != sender_file_->path) {
    sender_file_->path = path;
    envelope_ = envelope_of(request_);
    return;
  }
  envelope_ = {request_.signature.count,
               request_.options.line,
               request_.in.type(),
               Envelope::Contents::nothing,
               request_.tag.has_value(),
               {},
               {}};
  // If the backend takes device memory, the other end's buffer may be out of the CPU's reach.
  if (rest_.count() > envelope_.room() ||
      transport_.capabilities().has(COHORT_TAKES_DEVICE_MEMORY)) {
    return;
  }
  envelope_.contents = Envelope::Contents::message;
  copy(std::exchange(rest_, {}), {envelope_.bytes.data(), envelope_.bytes.size(), DataType::byte});
}

void Transfer::read_envelope() {
  if (envelope_.contents == Envelope::Contents::file_name) sender_file_->name = envelope_.bytes;
  Buffer out = request_.out;
  if (request_.sink != nullptr && envelope_.has_tag) {
    int tag = 0;
    std::memcpy(&tag, &envelope_.bytes[envelope_.room()], sizeof tag);
    out = request_.sink->place(request_.peer(), {tag, envelope_.count, envelope_.type,
                                                 sender_file_->name.data(), envelope_.line});
    rest_ = as_bytes(out);
  } else if (request_.sink != nullptr || !is_expected(envelope_, request_)) [[unlikely]] {
    envelope_.bytes = sender_file_->name;
    if (request_.sink != nullptr) refuse_other_kind(envelope_, request_, transport_.topology());
    require_expected(envelope_, request_, transport_.topology());
  }
  if (envelope_.contents != Envelope::Contents::message) return;
  copy({envelope_.bytes.data(), std::exchange(rest_, {}).count(), DataType::byte}, out);
}

void Transfer::point_call_at(const ConstBuffer& bytes) noexcept {
  cohort_buffer& used = sends_ ? call_.input : call_.output;
  used.data = const_cast<void*>(bytes.data());
  call_.block_count = used.count = bytes.count();
  call_.input.memory = call_.output.memory = static_cast<int>(bytes.device().kind);
  call_.input.device = call_.output.device = bytes.device().index;
}

}  // namespace cohort::detail
