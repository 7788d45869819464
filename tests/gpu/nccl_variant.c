/* The nccl plugin with one thing changed. NAME says which, and is the plugin's name. */
#include <cohort/plugin.h>
#include <dlfcn.h>
#include <string.h>

static const cohort_plugin* nccl;

static int is(const char* name) { return strcmp(NAME, name) == 0; }

static void do_nothing(void* instance) { (void)instance; }

static int allocate_misaligned(void* instance, uint64_t bytes, void** data, void** handle,
                               cohort_text* error) {
  const int status = nccl->allocate_device(instance, bytes + 16, data, handle, error);
  if (status == COHORT_PLUGIN_OK) *data = (char*)*data + 16;
  return status;
}

static int submit_one_by_one(void* instance, const cohort_call* const* calls, size_t count,
                             void** request, cohort_text* error) {
  int status = COHORT_PLUGIN_OK;
  for (size_t i = 0; i < count && status == COHORT_PLUGIN_OK; ++i) {
    status = nccl->submit_batch(instance, calls + i, 1, i + 1 == count ? request : NULL, error);
  }
  return status;
}

COHORT_API const cohort_plugin* cohort_plugin_entry(void) {
  static cohort_plugin table;
  if (nccl != NULL) return &table;
  void* library = dlopen(NCCL_PLUGIN, RTLD_NOW);
  void* symbol = library != NULL ? dlsym(library, "cohort_plugin_entry") : NULL;
  if (symbol == NULL) return NULL;
  const cohort_plugin* (*entry)(void) = NULL;
  memcpy((void*)&entry, (const void*)&symbol, sizeof entry);
  nccl = entry();

  table = *nccl;
  table.name = NAME;
  if (is("nccl_no_abort")) table.abort = NULL;
  if (is("nccl_idle_abort")) table.abort = do_nothing;
  if (is("nccl_misaligned")) table.allocate_device = allocate_misaligned;
  if (is("nccl_unbatched")) table.submit_batch = submit_one_by_one;
  return &table;
}
