# What scripts/demo and scripts/test need, for machines without root or without apt.
# conda-forge has no Gloo, so that backend is left out there.
name: cohort
channels:
  - conda-forge
dependencies:
  - gcc
  - gxx
  - binutils
  - cmake
  - ninja
  - pkg-config
  - fmt
  - libhwy
  - cli11
  - nlohmann_json
  - nettle
  - zlib
  - openblas
  - openmpi
  - gtest
  - gmock
  - rapidcheck
  - dlpack
  - opencl-headers
  - ocl-icd
  - pocl-cpu
  - python>=3.11
