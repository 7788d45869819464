/* The constants that the C API, the C++ API and the plugin table share. An enumerator's value never
 * changes. */
#ifndef COHORT_CONSTANTS_H
#define COHORT_CONSTANTS_H

/* The version of these headers. */
#define COHORT_VERSION_MAJOR 1
#define COHORT_VERSION_MINOR 1
#define COHORT_VERSION_PATCH 0

/* Marks what a shared object exports. */
#define COHORT_API __attribute__((visibility("default")))

/* Element types. COHORT_BYTE is opaque: it can be moved but not reduced. */
enum cohort_type {
  COHORT_BYTE = 0,
  COHORT_BOOL = 1,
  COHORT_INT8 = 2,
  COHORT_UINT8 = 3,
  COHORT_INT16 = 4,
  COHORT_UINT16 = 5,
  COHORT_INT32 = 6,
  COHORT_UINT32 = 7,
  COHORT_INT64 = 8,
  COHORT_UINT64 = 9,
  COHORT_FLOAT16 = 10,
  COHORT_BFLOAT16 = 11,
  COHORT_FLOAT32 = 12,
  COHORT_FLOAT64 = 13
};

/* Reduction operators. docs/operations.md defines each one for each type. */
enum cohort_op {
  COHORT_SUM = 0,
  COHORT_AVG = 1,
  COHORT_PRODUCT = 2,
  COHORT_MIN = 3,
  COHORT_MAX = 4,
  COHORT_BIT_AND = 5,
  COHORT_BIT_OR = 6,
  COHORT_BIT_XOR = 7
};

/* The kind of memory that holds a buffer. A plugin that brings its own accelerator picks a number
 * from COHORT_MEMORY_FIRST_OWN to COHORT_MEMORY_LAST_OWN for it. */
enum cohort_memory {
  COHORT_MEMORY_HOST = 0,
  COHORT_MEMORY_CUDA = 1,
  COHORT_MEMORY_FIRST_OWN = 2,
  COHORT_MEMORY_LAST_OWN = 255
};

/* Operations. A name that ends in _V is the uneven form, with one count per rank. */
enum cohort_operation {
  COHORT_BARRIER = 0,
  COHORT_ALL_REDUCE = 1,
  COHORT_ALL_GATHER = 2,
  COHORT_BROADCAST = 3,
  COHORT_REDUCE = 4,
  COHORT_GATHER = 5,
  COHORT_SCATTER = 6,
  COHORT_REDUCE_SCATTER = 7,
  COHORT_ALL_TO_ALL = 8,
  COHORT_ALL_GATHER_V = 9,
  COHORT_GATHER_V = 10,
  COHORT_SCATTER_V = 11,
  COHORT_REDUCE_SCATTER_V = 12,
  COHORT_ALL_TO_ALL_V = 13,
  COHORT_SEND = 14,
  COHORT_RECV = 15,
  COHORT_SEND_RECV = 16,
  COHORT_EXCHANGE = 17 /* Between core and a backend only; see plugin.h. */
};

#endif
