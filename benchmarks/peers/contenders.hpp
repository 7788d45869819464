// The libraries that collective_bench times, behind one interface.
#pragma once

#include <memory>
#include <string>

#include "cohort/buffer.hpp"

namespace bench {

class Contender {
 public:
  virtual ~Contender() = default;

  /// Memory for a call's buffers. Collective.
  virtual std::shared_ptr<void> allocate(std::size_t bytes);

  /// all_reduce and broadcast work in place on `in`. Reductions are sums, and the root is rank 0.
  virtual void run(cohort::Operation operation, cohort::Buffer in, cohort::Buffer out) = 0;
};

/// "direct-mpi", "direct-gloo", a cohort backend, or "shm-allocate". Gloo's ranks meet in `folder`.
std::unique_ptr<Contender> make_contender(const std::string& name, int rank, int ranks,
                                          const std::string& folder);

}  // namespace bench
