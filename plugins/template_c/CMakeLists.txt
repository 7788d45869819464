# A standalone project: copy this folder, and rename "template_c" here and in template.c.
#
#   cmake -S . -B build -DCMAKE_PREFIX_PATH=<where cohort is installed>
#   cmake --build build
#   COHORT_PLUGIN_PATH=$PWD/build cohort check template_c -n 3
cmake_minimum_required(VERSION 3.22)
project(cohort_template_c LANGUAGES C)

find_package(cohort 1 REQUIRED)
cohort_add_backend(template_c template.c)
