target_sources(cohort_core PRIVATE loader.cpp serial_model.cpp)
