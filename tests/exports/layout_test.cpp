// Built programs hand these types to libcohort, so their layout is as fixed as the symbols are. The
// numbers are those of release 1.0, on 64-bit Linux with libstdc++.
#include <gtest/gtest.h>

#include <cstddef>

#include "cohort/cohort.hpp"

namespace cohort {
namespace {

TEST(Exports, TypesKeepTheirSizes) {
  EXPECT_EQ(sizeof(Buffer), 24U);
  EXPECT_EQ(sizeof(AsyncInput), 24U);
  EXPECT_EQ(sizeof(Reduction), 24U);
  EXPECT_EQ(sizeof(Device), 8U);
  EXPECT_EQ(sizeof(Work), 8U);
  EXPECT_EQ(sizeof(Communicator), 16U);
  EXPECT_EQ(sizeof(Error), 24U);
  EXPECT_EQ(sizeof(Options), 176U);
  EXPECT_EQ(sizeof(Parallel), 8U);
  EXPECT_EQ(sizeof(BackendInfo), 128U);
  EXPECT_EQ(sizeof(StopRequest), 8U);

  EXPECT_EQ(sizeof(SamplerOptions), 40U);
  EXPECT_EQ(sizeof(DistributedSampler), 96U);
  EXPECT_EQ(sizeof(Batch), 32U);
  EXPECT_EQ(sizeof(CoordinatorOptions), 24U);
  EXPECT_EQ(sizeof(Coordinator), 16U);
  EXPECT_EQ(sizeof(Parameter), 48U);
  EXPECT_EQ(sizeof(GradientSyncOptions), 64U);
  EXPECT_EQ(sizeof(GradientSync), 8U);
  EXPECT_EQ(sizeof(OneRank), 8U);
  EXPECT_EQ(sizeof(SilenceOtherRanks), 1U);
  EXPECT_EQ(sizeof(WeightedMean), 32U);
}

TEST(Exports, CallOptionsGrowOnlyAtTheEnd) {
  EXPECT_EQ(offsetof(CallOptions, stream), 0U);
  EXPECT_EQ(offsetof(CallOptions, timeout), 8U);
  EXPECT_EQ(offsetof(CallOptions, file), 24U);
  EXPECT_EQ(offsetof(CallOptions, line), 32U);
  EXPECT_EQ(offsetof(CallOptions, size), 36U);
  EXPECT_EQ(CallOptions{}.size, sizeof(CallOptions));
}

}  // namespace
}  // namespace cohort
