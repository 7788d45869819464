cohort_add_folders()
