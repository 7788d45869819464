# What a wheel needs beyond an ordinary installation, whose prefix is the package's folder.
install(TARGETS _core DESTINATION .)

# A wheel holds no symbolic links, so the library is one file, and the linker finds it by a script.
set_target_properties(cohort_core PROPERTIES VERSION ${PROJECT_VERSION_MAJOR})

find_program(PATCHELF patchelf REQUIRED NO_CACHE)
install(CODE "set(patchelf [[${PATCHELF}]])")
install(CODE "set(library_name [[$<TARGET_SONAME_FILE_NAME:cohort_core>]])")
install(SCRIPT ${CMAKE_CURRENT_LIST_DIR}/BundleLibraries.cmake)
