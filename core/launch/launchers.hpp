// The table of launchers: which variables each one sets, and how a row is read.
#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "launch/launch.hpp"
#include "os/text.hpp"

namespace cohort::detail {

/// Typed access to an environment, which must outlive it. The name "" is never set.
class Variables {
 public:
  explicit Variables(const Environment& environment) : environment_(environment) {}

  [[nodiscard]] std::optional<std::string> get(const std::string& name) const {
    return name.empty() ? std::nullopt : lookup(environment_, name);
  }
  [[nodiscard]] bool has(const std::string& name) const { return get(name).has_value(); }
  [[nodiscard]] std::string text(const std::string& name) const { return get(name).value_or(""); }

  /// Nothing if the variable is unset or not a number.
  [[nodiscard]] std::optional<std::int64_t> integer(const std::string& name) const {
    return parse_integer(text(name));
  }

  /// Nothing if the variable is unset. Throws an `Error` that names it if it is out of bounds.
  [[nodiscard]] std::optional<int> number(const std::string& name, int lowest, int highest) const {
    const auto value = get(name);
    if (!value) return std::nullopt;
    return parse_bounded(name, *value, lowest, highest);
  }

  /// For messages: NAME is "value"
  [[nodiscard]] std::string phrase(const std::string& name) const {
    return name + " is " + quote(text(name));
  }

 private:
  const Environment& environment_;
};

/// One row of the table. Most columns name a variable, or are "" if the launcher sets none.
struct Launcher {
  /// What it starts: every rank of a job, or one process on each node.
  enum class Starts : std::uint8_t { ranks, nodes };
  /// Whether MPI can start its world from it. With `by_pmi` it can if PMI's variables are set.
  enum class Mpi : std::uint8_t { no, yes, by_pmi };

  const char* name;
  Starts starts = Starts::ranks;
  Mpi mpi = Mpi::no;
  /// The row applies if this variable is set or, if it is "", if `rank` or `size` is set.
  const char* marker = "";
  /// Returns true if the row does not apply after all, as in a shell that has the same variables.
  bool (*except)(const Variables&) = nullptr;

  const char* rank = "";
  const char* size = "";
  const char* local_rank = "";
  const char* local_size = "";
  const char* node_rank = "";
  const char* nnodes = "";
  /// Variables, separated by blanks, that together tell this job from those beside it.
  const char* job = "";
  /// Reads what no column describes, once the columns have been read.
  void (*complete)(const Variables&, Launch&) = nullptr;
  /// The launcher's flag that hands a variable to every rank, with {0} for its name and {1} for its
  /// value.
  const char* pass_flag = "";

  [[nodiscard]] bool applies(const Variables& variables) const;

  /// Throws an `Error` that names a bad variable.
  [[nodiscard]] Launch read(const Variables& variables) const;

  /// A hash of the variables that identify this task of the launcher. A process that has only
  /// inherited them has the same fingerprint as its parent.
  [[nodiscard]] std::string fingerprint(const Variables& variables) const;
};

/// The rows in the order in which launchers usually nest, innermost first.
extern const std::span<const Launcher> launchers;

/// These two rows are not in that list, since both use RANK and WORLD_SIZE. torchrun, which cohort
/// imitates, runs inside every other launcher. The plain row is for whoever else sets the two.
extern const Launcher torchrun_launcher;
extern const Launcher plain_launcher;

/// Overrides the master's address and port with these variables, if they are set. A bad value is
/// only noted in `launch`, since the job may need neither.
void read_master(const Variables& variables, Launch& launch, const char* address = "MASTER_ADDR",
                 const char* port = "MASTER_PORT");

/// A port computed from the job's id, below those that the kernel hands out and below torchrun's.
/// The steps of one job get different ports.
int derived_port(std::string_view job, std::uint64_t step);

// The functions of the rows that have a file of their own, slurm.cpp or clouds.cpp.
bool is_slurm_shell(const Variables& variables);
void complete_slurm(const Variables& variables, Launch& launch);
void complete_kubeflow(const Variables& variables, Launch& launch);
void complete_sagemaker(const Variables& variables, Launch& launch);
void complete_aws_batch(const Variables& variables, Launch& launch);
void complete_skypilot(const Variables& variables, Launch& launch);
bool lacks_a_cluster(const Variables& variables);
void complete_vertex(const Variables& variables, Launch& launch);

}  // namespace cohort::detail
