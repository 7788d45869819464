// What plugin.h has gained since release 1.0, whose own fields and constants tests/plugin compares
// with a frozen header. The offsets are those of 64-bit Linux.
#include <gtest/gtest.h>

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "cohort/plugin.h"

#define EXPECT_FIELD(table, field, offset, ...)                    \
  EXPECT_EQ(offsetof(cohort_##table, field), std::size_t{offset}); \
  EXPECT_TRUE((std::is_same_v<decltype(cohort_##table::field), __VA_ARGS__>))

namespace cohort {
namespace {

TEST(Exports, ThePluginTablesKeepTheirLaterFields) {
  EXPECT_FIELD(host, device_is_chosen, 132, std::int32_t);
  EXPECT_FIELD(facts, accelerator, 1056, const cohort_accelerator*);

  EXPECT_FIELD(plugin, missing_at_exit, 160, std::size_t (*)(std::int32_t*, std::size_t));
  EXPECT_FIELD(plugin, submit_batch, 168,
               int (*)(void*, const cohort_call* const*, std::size_t, void**, cohort_text*));
  EXPECT_FIELD(plugin, allocate_device, 176,
               int (*)(void*, std::uint64_t, void**, void**, cohort_text*));
  EXPECT_FIELD(plugin, skip_group, 184, int (*)(void*, cohort_text*));
  EXPECT_FIELD(plugin, advance_transfer, 192,
               int (*)(void*, const cohort_call*, std::uint64_t*, cohort_text*));
  EXPECT_FIELD(plugin, await_transfers, 200, void (*)(void*, int (*)(void*), void*));
}

TEST(Exports, TheAcceleratorTableKeepsItsFields) {
  EXPECT_FIELD(accelerator, size, 0, std::uint32_t);
  EXPECT_FIELD(accelerator, memory, 4, std::int32_t);
  EXPECT_FIELD(accelerator, name, 8, const char*);
  EXPECT_FIELD(accelerator, dlpack_type, 16, std::int32_t);
  EXPECT_FIELD(accelerator, context, 24, void*);
  EXPECT_FIELD(accelerator, count, 32, int (*)(void*, int*, cohort_text*));
  EXPECT_FIELD(accelerator, create, 40,
               int (*)(void*, int, int, std::size_t, void**, cohort_text*));
  EXPECT_FIELD(accelerator, destroy, 48, void (*)(void*, int, int, void*));
  EXPECT_FIELD(accelerator, copy, 56,
               int (*)(void*, int, void*, const void*, std::size_t, int, void*, cohort_text*));
  EXPECT_FIELD(accelerator, record, 64, int (*)(void*, int, void*, void*, cohort_text*));
  EXPECT_FIELD(accelerator, order, 72, int (*)(void*, int, void*, void*, cohort_text*));
  EXPECT_FIELD(accelerator, test, 80, int (*)(void*, int, void*, cohort_text*));
  EXPECT_FIELD(accelerator, select, 88, int (*)(void*, int, cohort_text*));
  EXPECT_FIELD(accelerator, check_memory, 96, int (*)(void*, int, const void*, cohort_text*));
  EXPECT_FIELD(accelerator, describe_stream, 104,
               int (*)(void*, int, void*, cohort_stream_facts*, cohort_text*));

  EXPECT_FIELD(stream_facts, size, 0, std::uint32_t);
  EXPECT_FIELD(stream_facts, is_per_thread, 4, std::int32_t);
  EXPECT_FIELD(stream_facts, capture, 8, std::uint64_t);
}

TEST(Exports, ThePluginsLaterConstantsKeepTheirValues) {
  EXPECT_EQ(COHORT_MEMORY_FIRST_OWN, 2);
  EXPECT_EQ(COHORT_MEMORY_LAST_OWN, 255);
  EXPECT_EQ(COHORT_RESOURCE_DEVICE_MEMORY, 0);
  EXPECT_EQ(COHORT_RESOURCE_PINNED_MEMORY, 1);
  EXPECT_EQ(COHORT_RESOURCE_STREAM, 2);
  EXPECT_EQ(COHORT_RESOURCE_EVENT, 3);
  EXPECT_EQ(COHORT_HOST_TO_DEVICE, 0);
  EXPECT_EQ(COHORT_DEVICE_TO_HOST, 1);
  EXPECT_EQ(COHORT_DEVICE_TO_DEVICE, 2);
  EXPECT_EQ(COHORT_TAKES_DEVICE_MEMORY, 4);
  EXPECT_EQ(COHORT_JOINS_GRAPHS, 32);
  // A plugin may have sized an array by it.
  EXPECT_EQ(COHORT_BATCH_LIMIT, 2048);
}

}  // namespace
}  // namespace cohort
