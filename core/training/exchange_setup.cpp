#include "training/exchange_setup.hpp"

#include <fmt/format.h>

#include <charconv>

#include "group/access.hpp"
#include "os/text.hpp"

namespace cohort::detail {
namespace {

std::optional<double> number_in(const Environment& environment, const std::string& variable) {
  const auto text = lookup(environment, variable);
  if (!text) return std::nullopt;
  double value = 0;
  const char* const end = text->data() + text->size();
  const auto [stop, error] = std::from_chars(text->data(), end, value);
  if (error != std::errc() || stop != end || !(value >= 0 && value < 1e18)) {
    throw Error(fmt::format("{} must be a number from 0 up, not {}", variable, quote(*text)));
  }
  return value;
}

}  // namespace

TrainingSettings training_settings(const Communicator& comm) {
  const Job& job = Access::group(comm).job();
  TrainingSettings settings{job.backend.has(COHORT_NEGOTIATED), std::nullopt,
                            job.settings.stall_warning, job.settings.timeout};
  if (!settings.negotiated) return settings;

  const Environment environment = current_environment();
  if (const auto bytes = number_in(environment, "HOROVOD_FUSION_THRESHOLD")) {
    settings.fusion_bytes = static_cast<std::size_t>(*bytes);
  }
  if (const auto seconds = number_in(environment, "HOROVOD_STALL_CHECK_TIME_SECONDS")) {
    settings.stall_warning = Seconds(*seconds);
  }
  if (const auto seconds = number_in(environment, "HOROVOD_STALL_SHUTDOWN_TIME_SECONDS");
      seconds > 0) {
    settings.timeout = Seconds(*seconds);
  }
  if (number_in(environment, "HOROVOD_STALL_CHECK_DISABLE") > 0) settings.stall_warning = forever;
  return settings;
}

Communicator private_group(const Communicator& comm, const std::string& owner,
                           const CallOptions& options) {
  Communicator group = comm.split(0, comm.get_rank(), options).value();
  const std::string parent = Access::group(comm).name().get();
  Access::group(group).name().set(parent.empty() ? owner : parent + '/' + owner);
  return group;
}

}  // namespace cohort::detail
