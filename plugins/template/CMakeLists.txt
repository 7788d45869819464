# A standalone project: copy this folder, and rename "template" here and in template.cpp.
#
#   cmake -S . -B build -DCMAKE_PREFIX_PATH=<where cohort is installed>
#   cmake --build build
#   COHORT_PLUGIN_PATH=$PWD/build cohort check template -n 3
cmake_minimum_required(VERSION 3.22)
project(cohort_template LANGUAGES CXX)

find_package(cohort 1 REQUIRED)
cohort_add_backend(template template.cpp)
