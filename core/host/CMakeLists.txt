target_sources(cohort_core PRIVATE engine.cpp reductions.cpp transfers.cpp wire.cpp)
