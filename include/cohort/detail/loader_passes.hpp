// The functions of libcohort that the header-only libtorch data loader calls. They are not for
// applications. Nothing here is collective or waits for another rank.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cohort/sampler.hpp"

namespace cohort::detail {

/// A digest of the number of collectives that the sampler's ranks have made together. Ranks at the
/// same point of a program get the same digest, so it tells which of their passes over the data
/// should be in the same epoch. It is 0 if that number cannot be known, or if the sampler's order
/// is the same in every epoch.
COHORT_API std::uint64_t current_moment(const DistributedSampler& sampler);

/// One rank's pass over a sampler's batches.
struct LoaderPass {
  std::size_t global_size = 0;
  std::uint64_t epoch = 0;
  std::size_t first_batch = 0;
  std::uint64_t moment = 0;  ///< `current_moment` at the start of the pass.
};

/// Reports a pass to the job's control server, which warns if another rank is in a different epoch.
/// Call it once for each pass: as soon as a collective has been made during it, or, with
/// `is_quiet`, at its end if none was.
COHORT_API void report_pass(const DistributedSampler& sampler, const LoaderPass& pass,
                            bool is_quiet);

/// How many indices at the end of `share`, this rank's part of the batch with that number, are
/// repeats that `Tail::pad` has added.
COHORT_API std::size_t count_padding(const DistributedSampler& sampler, std::size_t global_size,
                                     std::size_t number, const Batch& share);

}  // namespace cohort::detail
