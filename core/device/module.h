/* The table between libcohort and libcohort-cuda.so, which makes CUDA's calls on its behalf. It is
 * private: the two come from one release. Streams and events are CUDA's own handles. */
#ifndef COHORT_CUDA_MODULE_H
#define COHORT_CUDA_MODULE_H

#include "cohort/plugin.h"

#ifdef __cplusplus
extern "C" {
#endif

#define COHORT_CUDA_RELEASE (COHORT_VERSION_MAJOR * 1000 + COHORT_VERSION_MINOR)

enum cohort_cuda_resource {
  COHORT_CUDA_DEVICE_MEMORY,
  COHORT_CUDA_PINNED_MEMORY,
  COHORT_CUDA_STREAM, /* One that does not wait for the default stream. */
  COHORT_CUDA_EVENT
};

/* Functions return a cohort_plugin_status. Each makes `device` current on the calling thread. */
typedef struct cohort_cuda {
  int release; /* COHORT_CUDA_RELEASE */
  int (*select)(int local_rank, int* device, cohort_text* error);
  int (*create)(int device, int resource, size_t bytes, void** handle, cohort_text* error);
  void (*destroy)(int resource, void* handle);
  /* Enqueues a copy between device or pinned memory. */
  int (*copy)(int device, void* to, const void* from, size_t bytes, void* stream,
              cohort_text* error);
  int (*record)(int device, void* event, void* stream, cohort_text* error);
  /* Makes the stream wait for the event. */
  int (*order)(int device, void* event, void* stream, cohort_text* error);
  /* COHORT_PLUGIN_PENDING until the event has passed. */
  int (*test)(int device, void* event, cohort_text* error);
  /* These fail for memory that is not this GPU's, and for a stream that is capturing a graph. */
  int (*check_memory)(int device, const void* data, cohort_text* error);
  int (*check_stream)(int device, void* stream, cohort_text* error);
} cohort_cuda;

COHORT_API const cohort_cuda* cohort_cuda_entry(void);

#ifdef __cplusplus
}
#endif

#endif
