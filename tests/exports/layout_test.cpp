// Built programs hand these types to libcohort, so their layout is as fixed as the symbols are. The
// numbers are those of the release that added each type, on 64-bit Linux with libstdc++.
#include <gtest/gtest.h>

#include <array>
#include <bit>
#include <cstddef>
#include <type_traits>

#include "cohort/cohort.h"
#include "cohort/cohort.hpp"
#include "cohort/detail/loader_passes.hpp"
#include "cohort/detail/tensor_calls.hpp"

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
  EXPECT_EQ(sizeof(Counts), 16U);
  EXPECT_EQ(sizeof(CallBatch), 8U);
  EXPECT_EQ(sizeof(DeviceAllocation), 40U);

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
  EXPECT_EQ(sizeof(Elastic), 8U);
}

TEST(Exports, CheckpointsGridsAndLoggersKeepTheirLayout) {
  [[maybe_unused]] const auto [name, data, shape, whole, offsets] = Shard{};
  EXPECT_EQ(offsetof(Shard, data), 32U);
  EXPECT_EQ(offsetof(Shard, shape), 56U);
  EXPECT_EQ(offsetof(Shard, whole), 80U);
  EXPECT_EQ(offsetof(Shard, offsets), 104U);
  [[maybe_unused]] const auto [type, stored_shape] = StoredTensor{};
  EXPECT_EQ(offsetof(StoredTensor, shape), 8U);
  EXPECT_EQ(static_cast<int>(SaveFrom::copy), 0);
  EXPECT_EQ(static_cast<int>(SaveFrom::shards), 1);
  EXPECT_EQ(sizeof(PendingSave), 8U);

  [[maybe_unused]] const auto [step, epoch, batch, score, random_state] = RunProgress{};
  EXPECT_EQ(offsetof(RunProgress, epoch), 8U);
  EXPECT_EQ(offsetof(RunProgress, batch), 16U);
  EXPECT_EQ(offsetof(RunProgress, score), 24U);
  EXPECT_EQ(offsetof(RunProgress, random_state), 40U);
  [[maybe_unused]] const auto [keep_last, keep_best, in_background] = CheckpointOptions{};
  EXPECT_EQ(offsetof(CheckpointOptions, keep_best), 8U);
  EXPECT_EQ(offsetof(CheckpointOptions, in_background), 16U);
  EXPECT_EQ(sizeof(CheckpointManager), 88U);

  [[maybe_unused]] const auto [axis_name, size] = GridAxis{};
  EXPECT_EQ(offsetof(GridAxis, size), 32U);
  EXPECT_EQ(sizeof(RankGrid), 24U);

  [[maybe_unused]] const auto [level, folder] = RankLoggerOptions{};
  EXPECT_EQ(sizeof(RankLoggerOptions), 48U);
  EXPECT_EQ(sizeof(RankLogger), 24U);
  EXPECT_EQ(static_cast<int>(LogSeverity::debug), 0);
  EXPECT_EQ(static_cast<int>(LogSeverity::info), 1);
  EXPECT_EQ(static_cast<int>(LogSeverity::warning), 2);
  EXPECT_EQ(static_cast<int>(LogSeverity::error), 3);
}

TEST(Exports, CallOptionsGrowOnlyAtTheEnd) {
  EXPECT_EQ(offsetof(CallOptions, stream), 0U);
  EXPECT_EQ(offsetof(CallOptions, timeout), 8U);
  EXPECT_EQ(offsetof(CallOptions, file), 24U);
  EXPECT_EQ(offsetof(CallOptions, line), 32U);
  EXPECT_EQ(offsetof(CallOptions, size), 36U);
  EXPECT_EQ(CallOptions{}.size, sizeof(CallOptions));
}

// The libtorch adapter is compiled into programs, so what it passes is fixed too. The structured
// bindings stop compiling if a field is added, even one that fits into padding.
TEST(Exports, WhatTheAdapterPassesKeepsItsLayout) {
  using detail::TensorCall;
  [[maybe_unused]] const auto [operation, in, out, description, reduction, root, in_counts,
                               out_counts] = TensorCall{};
  EXPECT_EQ(offsetof(TensorCall, operation), 0U);
  EXPECT_EQ(offsetof(TensorCall, in), 8U);
  EXPECT_EQ(offsetof(TensorCall, out), 32U);
  EXPECT_EQ(offsetof(TensorCall, description), 56U);
  EXPECT_EQ(offsetof(TensorCall, reduction), 72U);
  EXPECT_EQ(offsetof(TensorCall, root), 96U);
  EXPECT_EQ(offsetof(TensorCall, in_counts), 104U);
  EXPECT_EQ(offsetof(TensorCall, out_counts), 120U);
  EXPECT_EQ(sizeof(TensorCall), 136U);

  using detail::LoaderPass;
  EXPECT_EQ(offsetof(LoaderPass, global_size), 0U);
  EXPECT_EQ(offsetof(LoaderPass, epoch), 8U);
  EXPECT_EQ(offsetof(LoaderPass, first_batch), 16U);
  EXPECT_EQ(offsetof(LoaderPass, moment), 24U);
  EXPECT_EQ(sizeof(LoaderPass), 32U);
}

// The place of a virtual function in its class's table, where the destructor takes 0 and 1. A
// pointer to it starts with the offset in bytes, to which x86-64 adds 1.
template <class Function, class Class>
std::size_t slot_of(Function Class::* function) {
  return std::bit_cast<std::array<std::size_t, 2>>(function)[0] / sizeof(void*);
}

// libcohort would call an added function beyond the end of a built program's table.
template <class Base>
std::size_t slots_of() {
  struct Derived : Base {
    virtual void next() = 0;
  };
  return slot_of(&Derived::next);
}

// `Function` is the type that it was released with; no other compiles.
template <class Function, class Class>
void expect_slot(std::type_identity_t<Function> Class::* function, std::size_t slot) {
  EXPECT_EQ(slot_of(function), slot);
}

TEST(Exports, KeyValueStoreKeepsItsVirtualTable) {
  expect_slot<void(const std::string&, const std::string&)>(&KeyValueStore::set, 2);
  expect_slot<std::optional<std::string>(const std::string&)>(&KeyValueStore::get, 3);
  EXPECT_EQ(slots_of<KeyValueStore>(), 4U);
  EXPECT_EQ(sizeof(KeyValueStore), 8U);
}

TEST(Exports, TrackedKeepsItsVirtualTable) {
  using detail::Tracked;
  expect_slot<std::string() const>(&Tracked::describe, 2);
  expect_slot<std::vector<Buffer>()>(&Tracked::buffers, 3);
  expect_slot<std::string()>(&Tracked::save, 4);
  expect_slot<void(std::string_view)>(&Tracked::load, 5);
  expect_slot<void()>(&Tracked::keep, 6);
  expect_slot<void()>(&Tracked::roll_back, 7);
  EXPECT_EQ(slots_of<Tracked>(), 8U);
  EXPECT_EQ(sizeof(Tracked), 8U);
}

template <class Derived, class Base>
constexpr bool only_renames = std::is_base_of_v<Base, Derived> && sizeof(Derived) == sizeof(Base);

TEST(Exports, ExceptionsKeepTheirBasesAndSizes) {
  EXPECT_TRUE((std::is_base_of_v<std::runtime_error, Error>));
  EXPECT_TRUE((only_renames<MismatchError, Error>));
  EXPECT_TRUE((only_renames<PeerError, Error>));
  EXPECT_TRUE((only_renames<TimeoutError, Error>));
  EXPECT_TRUE((only_renames<SpawnError, Error>));
  EXPECT_TRUE((only_renames<TooFewRanksError, PeerError>));
  EXPECT_TRUE((only_renames<LeftJob, Error>));
  EXPECT_FALSE((std::is_base_of_v<PeerError, LeftJob>));
}

template <class... Enum>
bool count_from_zero(Enum... values) {
  int expected = 0;
  return ((static_cast<int>(values) == expected++) && ...);
}

TEST(Exports, ConstantsKeepTheirValues) {
  EXPECT_EQ(any_source, -1);
  EXPECT_TRUE(count_from_zero(Support::native, Support::derived, Support::unsupported));
  EXPECT_TRUE(count_from_zero(Tail::pad, Tail::drop, Tail::exact));
  EXPECT_TRUE(count_from_zero(Combine::average, Combine::sum, Combine::adasum));
  EXPECT_TRUE(count_from_zero(Compression::none, Compression::float16, Compression::bfloat16));
  EXPECT_TRUE(count_from_zero(AverageOver::all_ranks, AverageOver::active_ranks));
  EXPECT_TRUE(count_from_zero(COHORT_OK, COHORT_ERROR, COHORT_ERROR_MISMATCH, COHORT_ERROR_PEER,
                              COHORT_ERROR_TIMEOUT, COHORT_ERROR_SPAWN));
}

}  // namespace
}  // namespace cohort
