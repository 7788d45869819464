#include "membership/applicant.hpp"

#include <algorithm>
#include <utility>

namespace cohort::detail::membership {

Applicant::Applicant(const Config& config, Send send, Deadline now)
    : config_(config),
      send_(std::move(send)),
      application_{.process = config.self,
                   .launch_rank = config.launch_rank,
                   .launch_size = config.launch_size,
                   .terms = config.terms,
                   .former_job = config.former_job},
      directions_{config.contacts},
      heard_at_(now) {}

void Applicant::follow(const Envelope& envelope, const Directions& directions, Deadline now) {
  if (envelope.job != 0 && envelope.job == config_.former_job) return;
  // Another applicant only passes on what it has heard, which may be old.
  if (envelope.job != 0) heard_at_ = now;
  if (envelope.job != 0 && !directions.facts.backend.empty()) {
    directions_.facts = directions.facts;
    application_.launch_rank = -1;
  }
  if (envelope.job != 0 || directions_.contacts.empty()) set_contacts(directions.contacts);
  const std::vector<Endpoint>& contacts = directions_.contacts;
  if (contacts.empty() || contacts.front() != envelope.reply_to) return;
  if (std::exchange(application_.heard_from, envelope.from) != envelope.from) hurry();
}

void Applicant::note_founder(const Endpoint& address) {
  if (directions_.contacts.empty()) set_contacts({address});
}

void Applicant::note_refusal(const Endpoint& address) {
  if (std::ranges::count(directions_.contacts, address) == 0) return;
  refused_.insert(address.text());
  set_contacts(directions_.contacts);
}

void Applicant::set_contacts(std::vector<Endpoint> contacts) {
  std::erase_if(contacts, [&](const Endpoint& each) {
    return refused_.contains(each.text()) || each == config_.self.address;
  });
  const std::vector<Endpoint> earlier = std::exchange(directions_.contacts, contacts);
  if (!contacts.empty() && (earlier.empty() || earlier.front() != contacts.front())) hurry();
}

void Applicant::offer(std::string state) {
  application_.state = std::move(state);
  hurry();
}

void Applicant::advance(Deadline now) {
  if (now < apply_at_) return;
  backoff_ = std::min(backoff_ * 3 / 2, config_.period());
  apply_at_ = now + backoff_;
  send_(config_.door, application_);
  const bool is_unanswered = is_newcomer() && now - heard_at_ > 2 * config_.period();
  for (const Endpoint& contact : directions_.contacts) {
    send_(contact, application_);
    if (!is_unanswered) break;
  }
}

bool Applicant::has_lost_job(Deadline now) const {
  const bool are_all_dead = directions_.contacts.empty() && !refused_.empty();
  return is_newcomer() && now - heard_at_ > (are_all_dead ? config_.silence : config_.patience);
}

}  // namespace cohort::detail::membership
