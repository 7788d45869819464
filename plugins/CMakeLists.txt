# The bundled plugins include their backends as "backends/<name>/...".
include_directories(${PROJECT_SOURCE_DIR})

# The templates are standalone projects for outside authors.
cohort_add_folders(template template_c)
