// The input is a series of events at one process of an elastic job: time that passes, deaths, what
// its application does, and messages, which are raw bytes or are built field by field.
#include "fuzz.hpp"
#include "input.hpp"
#include "membership/member.hpp"
#include "os/records.hpp"

using namespace cohort::detail;
using namespace membership;

namespace {

// The ids are those that `Input` is likely to draw.
Process process_with(ProcessId id) {
  return {.id = id, .address = {"host", static_cast<int>(id)}, .node = std::to_string(id / 3)};
}

void deliver_event(Member& member, Input& events, Deadline& now) {
  const int choice = events.byte();
  const Process peer = process_with(1 + (choice % 4));
  const std::uint64_t number = member.generation() ? member.generation()->number : 0;
  Envelope envelope{peer.id, peer.address, 0, 1, number};
  switch (const int event = choice / 4) {
    case 0:
      if (const auto raw = decode_record<Envelope>(events.take(events.byte())))
        member.receive(*raw);
      break;
    case 1:
      now += std::chrono::milliseconds(4) * events.byte();
      break;
    case 2:
      member.note_refusal(peer.address);
      break;
    case 3:
      envelope.message = Decided{
          {.job = 1,
           .members = {process_with(1), process_with(2), process_with(3), process_with(4)}}};
      member.receive(envelope);
      break;
    case 4:
      member.offer("token");
      break;
    case 5:
      choice % 2 == 0 ? member.ask_to_leave() : member.regroup(number, {});
      break;
    case 6:
      member.complete_agreement(number, 1);
      break;
    default:
      if (event % 8 == 0) envelope.generation = events.byte() % 4;
      envelope.message = events.message<membership::Message>(event);
      member.receive(envelope);
  }
}

}  // namespace

void fuzz(std::string_view input) {
  Input events(input);
  const int rank = events.byte() % 4;
  Deadline now{std::chrono::seconds(1)};
  Member member({.self = process_with(1 + rank),
                 .door = {"door", 1},
                 .is_door_fixed = true,
                 .launch_rank = rank,
                 .launch_size = 4,
                 .silence = std::chrono::seconds(1),
                 .patience = std::chrono::seconds(3)},
                now);
  for (std::uint64_t number = 0; !events.empty();) {
    const bool had_ended = member.ending().has_value();
    deliver_event(member, events, now);
    member.advance(now);
    if (member.owes_pause()) member.pause(0);
    for (const auto& [address, envelope] : member.take_outbox()) {
      require(!had_ended, "a process whose part has ended sends nothing");
      require(decode_record<Envelope>(encode_record(envelope)).has_value(),
              "it sends only what its peers can read");
    }
    if (const auto& generation = member.generation()) {
      require(generation->rank_of(1 + rank) >= 0, "it is a member of its generation");
      require(std::exchange(number, generation->number) <= generation->number,
              "it never goes back to an earlier generation");
    }
  }
}
