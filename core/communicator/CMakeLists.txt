target_sources(cohort_core PRIVATE
  communicator.cpp engine.cpp funnel.cpp group.cpp lane.cpp reductions.cpp request.cpp topology.cpp
  transfers.cpp transport.cpp wire.cpp)
target_sources(cohort_internal PRIVATE budget.cpp)
