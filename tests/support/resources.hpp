// Counts and limits what this process holds.
#pragma once

#include <gtest/gtest.h>
#include <sys/resource.h>

#include <filesystem>

#include "support/command.hpp"

namespace cohort::test {

inline long entries_in(const std::filesystem::path& folder) {
  return std::distance(std::filesystem::directory_iterator(folder), {});
}

inline long open_descriptors() { return entries_in("/proc/self/fd"); }

inline long mapping_count() { return occurrences(read_file("/proc/self/maps"), "\n"); }

/// Sets the soft and the hard limit of a resource, such as RLIMIT_FSIZE.
inline void set_limit(int resource, rlim_t value) {
  const rlimit limit{value, value};
  ASSERT_EQ(::setrlimit(resource, &limit), 0);
}

}  // namespace cohort::test
