/* The C API, from C:  c_api_test CASE */
#include <cohort/cohort.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static void require(int holds, const char* what, int line) {
  if (holds) return;
  fprintf(stderr, "line %d: %s does not hold; last error: %s\n", line, what, cohort_last_error());
  _exit(1);
}

#define REQUIRE(condition) require(condition, #condition, __LINE__)
#define OK(call) REQUIRE((call) == COHORT_OK)
#define FAILS(call, status, text) \
  REQUIRE((call) == (status) && strstr(cohort_last_error(), text) != NULL)

static int equal(const int32_t* values, int32_t a, int32_t b, int32_t c) {
  return values[0] == a && values[1] == b && values[2] == c;
}

static int run_operations(int rank, void* argument) {
  const int32_t in[3] = {10 * rank, (10 * rank) + 1, (10 * rank) + 2};
  int32_t out[3] = {0};
  const int next = (rank + 1) % 3;
  const int before = (rank + 2) % 3;
  REQUIRE(strcmp(argument, "passed along") == 0 && cohort_is_initialized());
  REQUIRE(cohort_get_rank(NULL) == rank && cohort_get_local_rank(NULL) == rank);
  REQUIRE(cohort_get_world_size(NULL) == 3);

  OK(cohort_barrier(NULL));
  OK(cohort_all_reduce(NULL, in, out, 3, COHORT_INT32, COHORT_SUM));
  REQUIRE(equal(out, 30, 33, 36));
  OK(cohort_all_reduce(NULL, out, out, 2, COHORT_INT32, COHORT_SUM));
  REQUIRE(equal(out, 90, 99, 36));
  OK(cohort_reduce(NULL, in, rank == 1 ? out : NULL, 3, COHORT_INT32, COHORT_MAX, 1));
  OK(cohort_broadcast(NULL, out, 3, COHORT_INT32, 1));
  REQUIRE(equal(out, 20, 21, 22));
  OK(cohort_all_gather(NULL, in, out, 1, COHORT_INT32));
  REQUIRE(equal(out, 0, 10, 20));
  OK(cohort_gather(NULL, in + 1, rank == 2 ? out : NULL, 1, COHORT_INT32, 2));
  REQUIRE(rank != 2 || equal(out, 1, 11, 21));
  OK(cohort_scatter(NULL, rank == 1 ? in : NULL, out, 1, COHORT_INT32, 1));
  REQUIRE(out[0] == 10 + rank);
  OK(cohort_reduce_scatter(NULL, in, out, 1, COHORT_INT32, COHORT_SUM));
  REQUIRE(out[0] == 30 + (3 * rank));
  OK(cohort_all_to_all(NULL, in, out, 1, COHORT_INT32));
  REQUIRE(equal(out, rank, 10 + rank, 20 + rank));
  OK(cohort_send_recv(NULL, in, rank + 1, next, out, before + 1, before, COHORT_INT32));
  REQUIRE(out[before] == 11 * before);
  OK(cohort_all_reduce(NULL, NULL, NULL, 0, COHORT_FLOAT16, COHORT_AVG));

  cohort_group* group = NULL;
  OK(cohort_split(NULL, rank % 2, -rank, &group));
  REQUIRE(cohort_get_world_size(group) == (rank == 1 ? 1 : 2));
  REQUIRE(cohort_get_rank(group) == (rank == 0 ? 1 : 0));
  if (rank == 2) OK(cohort_send(group, in, 3, COHORT_INT32, 1));
  if (rank == 0) OK(cohort_recv(group, out, 3, COHORT_INT32, 0));
  REQUIRE(rank != 0 || equal(out, 20, 21, 22));
  cohort_group_free(group);
  cohort_group_free(NULL);
  return 0;
}

static int run_refusals(int rank, void* argument) {
  float value = 1;
  cohort_group* group = argument;
  if (rank == 0) {
    FAILS(cohort_broadcast(NULL, &value, 1, 256, 0), COHORT_ERROR, "256 is not a cohort_type");
    FAILS(cohort_all_reduce(NULL, &value, &value, 1, COHORT_FLOAT32, -1), COHORT_ERROR,
          "-1 is not a cohort_op");
    FAILS(cohort_all_gather(NULL, &value, &value, (SIZE_MAX / 2) + 2, COHORT_BYTE), COHORT_ERROR,
          "more than memory can hold");
    FAILS(cohort_broadcast(NULL, NULL, 1, COHORT_FLOAT32, 0), COHORT_ERROR, "null");
    FAILS(cohort_broadcast(NULL, &value, 1, COHORT_FLOAT32, 7), COHORT_ERROR, "7");
    FAILS(cohort_split(NULL, -1, 0, &group), COHORT_ERROR, "negative");
    FAILS(cohort_split(NULL, 0, 0, NULL), COHORT_ERROR, "made is NULL");
  }
  OK(cohort_all_reduce(NULL, &value, &value, 1, COHORT_FLOAT32, COHORT_SUM));
  return value == 2 ? 0 : 1;
}

/* Rank 0 writes the status and the rank of its error to a pipe, since the job fails either way. */
struct failure {
  int expected;
  int pipe[2];
};

static int run_failure(int rank, void* argument) {
  const struct failure* failure = argument;
  float values[2] = {0};
  if (rank == 1 && failure->expected == COHORT_ERROR_PEER) return 0;
  while (rank == 1 && failure->expected == COHORT_ERROR_TIMEOUT) pause();
  const int status = cohort_all_reduce(NULL, values, values, rank + 1, COHORT_FLOAT32, COHORT_SUM);
  const int report[2] = {status, cohort_last_error_rank()};
  if (rank == 0) REQUIRE(write(failure->pipe[1], report, sizeof report) == sizeof report);
  return status;
}

static int return_seven(int rank, void* argument) {
  (void)argument;
  return rank == 1 ? 7 : 0;
}

static void failures(void) {
  FAILS(cohort_spawn("shm", 2, NULL, return_seven, NULL), COHORT_ERROR_SPAWN, "returned 7");
  REQUIRE(cohort_last_error_rank() == 1);
  for (int expected = COHORT_ERROR_MISMATCH; expected <= COHORT_ERROR_TIMEOUT; ++expected) {
    const char* settings[] = {expected == COHORT_ERROR_TIMEOUT ? "timeout=300ms" : "timeout=30",
                              "startup_timeout=30", NULL};
    struct failure failure = {expected, {-1, -1}};
    int report[2] = {0};
    REQUIRE(pipe(failure.pipe) == 0);
    FAILS(cohort_spawn("shm", 2, settings, run_failure, &failure), COHORT_ERROR_SPAWN, "rank 1");
    close(failure.pipe[1]);
    REQUIRE(read(failure.pipe[0], report, sizeof report) == sizeof report);
    close(failure.pipe[0]);
    REQUIRE(report[0] == expected && (expected == COHORT_ERROR_MISMATCH || report[1] == 1));
  }
}

static void joining(void) {
  const char* const malformed[] = {"timeout", NULL};
  const char* const unknown[] = {"timeot=3", NULL};
  cohort_group* group = NULL;
  REQUIRE(cohort_last_error()[0] == '\0' && cohort_get_world_size(NULL) == 1);
  FAILS(cohort_initialize(NULL, NULL), COHORT_ERROR, "backend is NULL");
  FAILS(cohort_initialize("shm", malformed), COHORT_ERROR, "name=value");
  FAILS(cohort_initialize("shm", unknown), COHORT_ERROR, "timeout");
  FAILS(cohort_spawn("shm", 2, NULL, NULL, NULL), COHORT_ERROR, "worker is NULL");
  FAILS(cohort_spawn("shm", 0, NULL, return_seven, NULL), COHORT_ERROR, "nproc");
  REQUIRE(!cohort_is_initialized());

  OK(cohort_initialize("shm", NULL));
  REQUIRE(cohort_is_initialized());
  OK(cohort_split(NULL, 0, 0, &group));
  OK(cohort_finalize());
  REQUIRE(!cohort_is_initialized() && cohort_barrier(group) == COHORT_ERROR);
  REQUIRE(cohort_get_rank(group) == -1);
  cohort_group_free(group);
}

int main(int argc, char** argv) {
  REQUIRE(argc == 2);
  if (strcmp(argv[1], "operations") == 0) {
    OK(cohort_spawn("shm", 3, NULL, run_operations, "passed along"));
  } else if (strcmp(argv[1], "refusals") == 0) {
    OK(cohort_spawn("shm", 2, NULL, run_refusals, NULL));
  } else if (strcmp(argv[1], "failures") == 0) {
    failures();
  } else {
    REQUIRE(strcmp(argv[1], "joining") == 0);
    joining();
  }
  return 0;
}
