/* cohort for C, and for bindings to other languages. docs/c-api.md is the guide.
 *
 * Unless it says otherwise, a function returns a cohort_status. Operations are collective, block,
 * and borrow host memory from the caller; docs/operations.md defines them. `type` is a cohort_type,
 * `op` is a cohort_op, and `count` is the number of elements in one rank's block. */
#ifndef COHORT_COHORT_H
#define COHORT_COHORT_H

#include <stddef.h>

#include "cohort/constants.h"

#ifdef __cplusplus
extern "C" {
#endif

enum cohort_status {
  COHORT_OK = 0,
  COHORT_ERROR = 1,          /* Any other error. A call with bad arguments leaves the job usable. */
  COHORT_ERROR_MISMATCH = 2, /* The ranks made different calls. */
  COHORT_ERROR_PEER = 3,     /* A rank died, failed or left while it was needed. */
  COHORT_ERROR_TIMEOUT = 4,  /* A call or the start-up passed its deadline. */
  COHORT_ERROR_SPAWN = 5     /* A spawned job failed, and all of its processes have ended. */
};

/* The message of this thread's last error, or "". It is valid until this thread's next error. */
COHORT_API const char* cohort_last_error(void);
/* The world rank that caused this thread's last error, or -1. */
COHORT_API int cohort_last_error_rank(void);

/* These functions start and end a job. `backend` is a name, "auto" or a plugin's path. `settings`
 * is NULL, or a list of "name=value" that ends in NULL. The strings are only borrowed. */

/* Collective. Joins the launcher's job. Without a launcher, this process is the only rank. */
COHORT_API int cohort_initialize(const char* backend, const char* const* settings);
/* Collective. Leaves the job that cohort_initialize has joined. Does nothing outside a job. */
COHORT_API int cohort_finalize(void);
/* Returns 1 if this process is a rank of an open job, and otherwise 0. */
COHORT_API int cohort_is_initialized(void);

/* Forks `nproc` ranks that each call `worker`, and waits for them. A worker that returns anything
 * but 0 fails the job. */
COHORT_API int cohort_spawn(const char* backend, int nproc, const char* const* settings,
                            int (*worker)(int local_rank, void* argument), void* argument);

/* A group of ranks. Wherever a function takes one, NULL means the world. */
typedef struct cohort_group cohort_group;

/* Collective. Sets *made to a group of the ranks with this colour, ordered by key and then by rank.
 * The colour must not be negative. The caller frees the group. */
COHORT_API int cohort_split(const cohort_group* group, int color, int key, cohort_group** made);
/* Not collective. Frees a group from cohort_split. Does nothing for NULL. */
COHORT_API void cohort_group_free(cohort_group* group);

/* These never communicate. They return the number, or -1 on an error. */
COHORT_API int cohort_get_rank(const cohort_group* group);
COHORT_API int cohort_get_local_rank(const cohort_group* group);
COHORT_API int cohort_get_world_size(const cohort_group* group);

/* Returns once every rank has entered it. */
COHORT_API int cohort_barrier(const cohort_group* group);
/* Puts the element-wise reduction in every rank's `out`, which may be `in`. */
COHORT_API int cohort_all_reduce(const cohort_group* group, const void* in, void* out, size_t count,
                                 int type, int op);
/* The same, for the root alone. Other ranks' `out` is ignored. */
COHORT_API int cohort_reduce(const cohort_group* group, const void* in, void* out, size_t count,
                             int type, int op, int root);
/* Replaces `data` on every rank by the root's. */
COHORT_API int cohort_broadcast(const cohort_group* group, void* data, size_t count, int type,
                                int root);
/* Fills `out` with one block from each rank. */
COHORT_API int cohort_all_gather(const cohort_group* group, const void* in, void* out, size_t count,
                                 int type);
/* The same, for the root alone. Other ranks' `out` is ignored. */
COHORT_API int cohort_gather(const cohort_group* group, const void* in, void* out, size_t count,
                             int type, int root);
/* Copies block r of the root's `in` to rank r's `out`. Other ranks' `in` is ignored. */
COHORT_API int cohort_scatter(const cohort_group* group, const void* in, void* out, size_t count,
                              int type, int root);
/* Reduces `in`, which has one block for each rank, and puts block r in rank r's `out`. */
COHORT_API int cohort_reduce_scatter(const cohort_group* group, const void* in, void* out,
                                     size_t count, int type, int op);
/* Sends block r of `in` to rank r, and fills block r of `out` from rank r. */
COHORT_API int cohort_all_to_all(const cohort_group* group, const void* in, void* out, size_t count,
                                 int type);

/* Not collective. Sends to one rank, in order. It may block until that rank receives. */
COHORT_API int cohort_send(const cohort_group* group, const void* in, size_t count, int type,
                           int destination);
/* Not collective. Receives the next message from one rank, which must have this count and type. */
COHORT_API int cohort_recv(const cohort_group* group, void* out, size_t count, int type,
                           int source);
/* Not collective. Sends and receives at once, so a ring of these cannot deadlock. */
COHORT_API int cohort_send_recv(const cohort_group* group, const void* in, size_t in_count,
                                int destination, void* out, size_t out_count, int source, int type);

#ifdef __cplusplus
}
#endif

#endif
