#include "cohort/info.hpp"

#include <fmt/core.h>

namespace cohort {

std::string version() {
  return fmt::format("{}.{}.{}", COHORT_VERSION_MAJOR, COHORT_VERSION_MINOR, COHORT_VERSION_PATCH);
}

}  // namespace cohort
