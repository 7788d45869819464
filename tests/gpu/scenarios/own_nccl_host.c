/* For LD_PRELOAD: gives each process, forked ones too, an NCCL_HOSTID of its own. NCCL then takes
 * ranks for different machines, and lets them share a GPU. */
#include <pthread.h>
#include <stdlib.h>
#include <unistd.h>

/* putenv makes this array itself part of the environment. */
static char variable[] = "NCCL_HOSTID=process-0000000000";

/* It takes no lock, since it also runs in the forks of a process with threads. */
static void write_process_id(void) {
  pid_t rest = getpid();
  for (char* digit = variable + sizeof variable - 2; *digit != '-'; --digit, rest /= 10) {
    *digit = (char)('0' + (rest % 10));
  }
}

__attribute__((constructor)) static void set_variable(void) {
  write_process_id();
  if (putenv(variable) != 0 || pthread_atfork(NULL, NULL, write_process_id) != 0) abort();
}
