# These plugins lie apart from libcohort, so only COHORT_PLUGIN_PATH finds them.
set(folder ${PROJECT_BINARY_DIR}/test-plugins)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${folder})
set(template ${PROJECT_SOURCE_DIR}/plugins/template/template.cpp)

cohort_add_test(plugin_test
  abort_rows_test.cpp boundary_test.cpp faulty_plugins_test.cpp forced_exit_test.cpp loading_test.cpp)
# A backend in it hides virtual functions on purpose, which g++ reports out of a pragma's reach.
target_compile_options(plugin_test PRIVATE -Wno-overloaded-virtual)

cohort_add_backend(template ${template})
cohort_add_backend(template_c ${PROJECT_SOURCE_DIR}/plugins/template_c/template.c)
add_dependencies(plugin_test cohort_cli cohort_template cohort_template_c)

foreach(name last_element large_only overruns no_wait out_of_order hangs crashes gives_up
             bad_end bad_local_rank one_at_a_time
             good_abort no_abort idle_abort old_idle_abort stuck_abort crashing_abort
             shorter longer too_short no_submit other_abi cannot_run needs_library frozen greets)
  cohort_add_backend(${name} variant.c)
  target_compile_definitions(cohort_${name} PRIVATE NAME="${name}")
  add_dependencies(plugin_test cohort_${name})
endforeach()

add_library(cohort_no_entry SHARED absent.c)
target_compile_definitions(cohort_needs_library PRIVATE NEEDS_LIBRARY)
target_link_libraries(cohort_needs_library PRIVATE cohort_no_entry)
set_target_properties(cohort_needs_library PROPERTIES SKIP_BUILD_RPATH ON)

foreach(copy own second)
  add_library(${copy}_vendor SHARED vendor.cpp)
  target_compile_definitions(${copy}_vendor PRIVATE COPY="${copy}")
endforeach()
target_compile_definitions(second_vendor PRIVATE HOLDS_GLOO)
target_sources(cohort_greets PRIVATE greeting.cpp)
target_link_libraries(cohort_greets PRIVATE own_vendor)
# It prints as it loads, so tests that list the other plugins must not meet it.
set_target_properties(cohort_greets PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${folder}/apart)
add_executable(loading_job loading_job.cpp)
target_link_libraries(loading_job PRIVATE cohort::core ${CMAKE_DL_LIBS})
add_dependencies(plugin_test loading_job second_vendor)

# frozen/ holds the plugin header of release 1.0. Never edit it.
target_include_directories(cohort_frozen BEFORE PRIVATE frozen)
target_include_directories(cohort_old_idle_abort BEFORE PRIVATE frozen)
foreach(age frozen current)
  add_library(${age}_layout OBJECT layout.c)
  target_compile_definitions(${age}_layout PRIVATE LAYOUT=${age}_layout)
  target_link_libraries(plugin_test PRIVATE ${age}_layout)
endforeach()
target_include_directories(frozen_layout PRIVATE frozen)
target_link_libraries(current_layout PRIVATE cohort::headers)

# The template again, from another compiler and with libstdc++'s other std::string.
find_program(COHORT_TEST_CLANG NAMES clang++-19 clang++)
if(COHORT_TEST_CLANG AND NOT CMAKE_CROSSCOMPILING)
  set(plugin ${folder}/clang/libcohort_template.so)
  add_custom_command(OUTPUT ${plugin}
    COMMAND ${CMAKE_COMMAND} -E make_directory ${folder}/clang
    COMMAND ${COHORT_TEST_CLANG} -std=c++20 -D_GLIBCXX_USE_CXX11_ABI=0 -fPIC -shared
            -I${PROJECT_SOURCE_DIR}/include -MD -MF clang.d ${template} -o ${plugin}
    DEPENDS ${template} DEPFILE clang.d VERBATIM)
  add_custom_target(clang_template DEPENDS ${plugin})
  add_dependencies(plugin_test clang_template)
endif()
