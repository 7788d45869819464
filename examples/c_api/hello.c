/* Three ranks add up their numbers, in C:  hello_c [BACKEND] */
#include <cohort/cohort.h>
#include <stdio.h>

static int work(int local_rank, void* argument) {
  (void)argument;
  double value = local_rank + 1;
  const int status = cohort_all_reduce(NULL, &value, &value, 1, COHORT_FLOAT64, COHORT_SUM);
  if (status == COHORT_OK && cohort_get_rank(NULL) == 0) {
    printf("the sum over %d ranks is %g\n", cohort_get_world_size(NULL), value);
  }
  return status;
}

int main(int argc, char** argv) {
  if (cohort_spawn(argc > 1 ? argv[1] : "auto", 3, NULL, work, NULL) == COHORT_OK) return 0;
  fprintf(stderr, "%s\n", cohort_last_error());
  return 1;
}
