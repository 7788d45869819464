target_sources(cohort_internal PRIVATE
  box.cpp catalog.cpp folder.cpp reader.cpp safetensors.cpp save_plan.cpp)
