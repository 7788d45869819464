#include "os/log.hpp"

#include <sys/uio.h>
#include <unistd.h>

#include <array>
#include <string>

namespace cohort::detail {

void print_line(std::string_view message) noexcept {
  const auto part = [](std::string_view text) {
    return iovec{const_cast<char*>(text.data()), text.size()};
  };
  const std::array parts{part("cohort: "), part(message), part("\n")};
  [[maybe_unused]] const auto written = ::writev(STDERR_FILENO, parts.data(), parts.size());
}

void Log::write(int message_level, std::string_view message) const {
  if (message_level > level) return;
  const char* label = message_level == COHORT_LOG_WARNING ? "warning: "
                      : message_level == COHORT_LOG_DEBUG ? "debug: "
                                                          : "";
  print_line(label + std::string(message));
}

}  // namespace cohort::detail
