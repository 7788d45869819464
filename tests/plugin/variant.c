/* The C template with one thing changed. NAME says which, and is the plugin's name. */
#define cohort_plugin_entry template_entry
#include "../../plugins/template_c/template.c" /* NOLINT(bugprone-suspicious-include) */
#undef cohort_plugin_entry

#include <signal.h>
#include <stdatomic.h>
#include <unistd.h>

#ifdef NEEDS_LIBRARY
int absent_function(void);
int (*volatile absent_reference)(void) = absent_function;
#endif

static int is(const char* name) { return strcmp(NAME, name) == 0; }

static void swap_first_two_blocks(const cohort_call* call) {
  char* first = call->output.data;
  char* second = first + call->input.count;
  for (uint64_t i = 0; i < call->input.count; ++i) {
    const char kept = first[i];
    first[i] = second[i];
    second[i] = kept;
  }
}

/* The plugins named ..._abort behave like a library whose calls only `abort` can end. */
static atomic_int is_aborted;

static int needs_abort(void) { return strstr(NAME, "_abort") != NULL; }

static void faulty_abort(void* instance) {
  (void)instance;
  if (is("good_abort")) is_aborted = 1;
  if (is("crashing_abort")) raise(SIGKILL);
  while (is("stuck_abort")) pause();
}

static int faulty_submit(void* instance, const cohort_call* call, void** request,
                         cohort_text* error) {
  const int is_last = get_rank(instance) == get_world_size(instance) - 1;
  const int reduces = call->operation == COHORT_ALL_REDUCE;
  if (is("no_wait") && call->operation == COHORT_BARRIER) return COHORT_PLUGIN_OK;
  if (reduces && is_last && call->input.count > 1000) {
    if (is("crashes")) raise(SIGKILL);
    if (is("gives_up")) return fail(error, "the wire is cut");
    while (is("hangs")) pause();
  }

  static atomic_int running;
  if (is("one_at_a_time") && running++ != 0) return fail(error, "the scratch memory is in use");
  const int status = submit(instance, call, request, error);
  --running;
  while (needs_abort() && status != COHORT_PLUGIN_OK && !is_aborted) usleep(1000);
  if (reduces && is_last) {
    float* output = call->output.data;
    if (is("last_element") && call->output.count > 1) output[call->output.count - 1] += 1;
    if (is("large_only") && call->output.count > 65536) output[call->output.count / 2] += 1;
    if (is("overruns") && call->output.count == 9) output[call->output.count] = 0;
  }
  if (is("out_of_order") && call->operation == COHORT_ALL_GATHER) swap_first_two_blocks(call);
  return status;
}

static int failing_finalize(void* instance, cohort_text* error) {
  (void)instance;
  return fail(error, "no way out");
}

static int always_zero(void* instance) {
  (void)instance;
  return 0;
}

static int refusing_probe(cohort_facts* facts, cohort_text* error) {
  (void)facts;
  return fail(error, "no such card in this machine");
}

static void capabilities_of_the_future(void* instance, cohort_capabilities* capabilities) {
  (void)instance;
  capabilities->operations |= UINT64_C(1) << 40U;
  capabilities->flags |= 1U << 20U;
}

COHORT_API const cohort_plugin* cohort_plugin_entry(void) {
  static struct {
    cohort_plugin known;
    char future[64];
  } table;
  const size_t mandatory = offsetof(cohort_plugin, probe);
  table.known = *template_entry();
  table.known.name = NAME;
  table.known.submit = faulty_submit;

  /* What lies past a table's end, or past the host's, crashes if it is called. */
  memset(table.future, 0x11, sizeof table.future);
  if (is("shorter")) {
    table.known.size = mandatory;
    memset((char*)&table + mandatory, 0x11, sizeof table - mandatory);
  }
  if (is("longer")) {
    table.known.size = sizeof table;
    table.known.capabilities = capabilities_of_the_future;
  }
  if (is("too_short")) table.known.size = offsetof(cohort_plugin, submit);
  if (is("no_submit")) table.known.submit = NULL;
  if (is("other_abi")) table.known.abi = 99;
  if (needs_abort() && !is("no_abort")) table.known.abort = faulty_abort;
  if (is("bad_end")) table.known.finalize = failing_finalize;
  if (is("bad_local_rank")) table.known.get_local_rank = always_zero;
  if (is("cannot_run")) table.known.probe = refusing_probe;
  return &table.known;
}
