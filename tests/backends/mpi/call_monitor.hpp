// Judges a process's MPI calls by the rules of its thread level. Linking call_monitor.cpp into a
// program replaces the MPI functions by which the plugins communicate.
#pragma once

#include <string>

namespace monitor {

/// Call it on the main thread. Calls from then on are judged by `level`.
void start(int level);

/// While it lives, the calling thread counts as being inside MPI.
class InMpi {
 public:
  explicit InMpi(const char* name);
  InMpi(const InMpi&) = delete;
  InMpi& operator=(const InMpi&) = delete;
  ~InMpi();
};

/// How many calls have been judged.
long call_count();

/// The first breach of the rules; empty if there was none.
std::string first_breach();

}  // namespace monitor
