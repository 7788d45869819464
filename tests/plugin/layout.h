#ifndef COHORT_TESTS_LAYOUT_H
#define COHORT_TESTS_LAYOUT_H

#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

struct layout_entry {
  const char* name; /* NULL ends a table. */
  size_t value;
};

extern const struct layout_entry frozen_layout[];
extern const struct layout_entry current_layout[];

#ifdef __cplusplus
}
#endif

#endif
