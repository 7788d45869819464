include(${PROJECT_SOURCE_DIR}/cmake/Torch.cmake)

# The check of libtorch's version needs only the header that states it.
foreach(version 1.13 2.2 2.3 3.0)
  string(REPLACE "." "\n#define TORCH_VERSION_MINOR " numbers ${version})
  file(CONFIGURE OUTPUT ${version}/torch/version.h CONTENT "#define TORCH_VERSION_MAJOR ${numbers}\n")
  set(preprocess ${CMAKE_CXX_COMPILER} -std=c++20 -E -o /dev/null -Wfatal-errors -I${version}
    -I${PROJECT_SOURCE_DIR}/include -include cohort/torch/version.hpp -xc++ /dev/null)
  if(version VERSION_LESS 2.3)
    list(TRANSFORM preprocess REPLACE torch/version.hpp torch.hpp)
    add_test(NAME TorchVersion.Refuses${version} COMMAND ${preprocess})
    set_tests_properties(TorchVersion.Refuses${version} PROPERTIES
      PASS_REGULAR_EXPRESSION "needs libtorch 2.3 or later")
  else()
    add_test(NAME TorchVersion.Accepts${version} COMMAND ${preprocess})
  endif()
endforeach()

if(COHORT_HAS_TORCH)
  # Each *_test.cpp is a program. libtorch's headers take most of a minute to compile.
  cohort_precompile(torch_test_headers <torch/torch.h> <gmock/gmock.h>)
  target_link_libraries(torch_test_headers PRIVATE cohort_libtorch)

  file(GLOB sources CONFIGURE_DEPENDS *_test.cpp)
  foreach(source IN LISTS sources)
    cmake_path(GET source STEM name)
    cohort_add_test(${name} SLOTS 2 ${source})
    target_link_libraries(${name} PRIVATE cohort_libtorch)
  endforeach()

  target_sources(optimizer_test PRIVATE elastic_training.cpp)
  target_sources(sharding_test PRIVATE sharded_state.cpp tensor_parallel.cpp)

  find_package(dlpack REQUIRED)
  target_link_libraries(torch_device_test PRIVATE dlpack::dlpack)

  # scripts/test-gpu compiles this on the GPU's machine. Here it is built only on request.
  cohort_add_job(gpu_training EXCLUDE_FROM_ALL gpu_training.cpp)
  target_link_libraries(gpu_training PRIVATE cohort_libtorch)

  # The manual's `c++` samples need libtorch, which tests/docs lacks, so they are compiled here.
  set(samples "")
  foreach(page elastic.md sharding.md torch-collectives.md torch-data.md torch-devices.md)
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/docs/${page})
    file(READ ${PROJECT_SOURCE_DIR}/docs/${page} text)
    while(text MATCHES "```c\\+\\+\n([^`]*)```(.*)")
      string(APPEND samples "{\n${CMAKE_MATCH_1}}\n")
      set(text "${CMAKE_MATCH_2}")
    endwhile()
  endforeach()
  file(CONFIGURE OUTPUT manual_samples.inc CONTENT "@samples@" @ONLY)
  target_sources(loader_test PRIVATE manual_samples.cpp)
  target_include_directories(loader_test PRIVATE ${CMAKE_CURRENT_BINARY_DIR})

  if(TARGET torch_cnn)
    add_dependencies(torch_test torch_cnn torch_cnn_single)
  endif()
endif()
