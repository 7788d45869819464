target_sources(cohort_internal PRIVATE
  address.cpp capacity.cpp cpu_shares.cpp cpu_topology.cpp environment.cpp fd.cpp forced_exit.cpp
  frames.cpp input_file.cpp interruption.cpp keepalive.cpp output_file.cpp printing.cpp process.cpp
  signals.cpp socket.cpp system.cpp text.cpp threads.cpp)
# This file needs the kernel's TCP header, which clashes with the C library's in the other files.
set_source_files_properties(keepalive.cpp TARGET_DIRECTORY cohort_internal
  PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
