target_sources(cohort_core PRIVATE
  c_api.cpp call_batch.cpp communicator.cpp embedding.cpp info.cpp parallel.cpp stop_request.cpp
  work.cpp world.cpp)
