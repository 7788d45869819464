/* The backend of plugins/template in plain C, written against the table in plugin.h. It fills in
 * only the mandatory entries, and moves its data through core's key-value store. */
#include <cohort/plugin.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* A chunk is well below the store's limit for one value, and holds whole elements of any type. */
#define CHUNK_BYTES ((size_t)COHORT_STORE_VALUE_LIMIT / 8)

typedef struct model {
  const cohort_host* host;
  uint64_t round;
  char* chunks;        /* Room for one chunk from each rank. */
  const void** inputs; /* Where each of them starts. */
} model;

typedef struct key {
  char text[40];
} key;

static key key_of(uint64_t round, int rank) {
  key made;
  snprintf(made.text, sizeof made.text, "%" PRIu64 "/%d", round, rank);
  return made;
}

static int fail(cohort_text* error, const char* reason) {
  snprintf(error->text, sizeof error->text, "%s", reason);
  return COHORT_PLUGIN_FAILED;
}

/* Fills self->chunks with `size` bytes from every rank. */
static int exchange_chunks(model* self, const void* mine, size_t size, cohort_text* error) {
  const cohort_host* host = self->host;
  const uint64_t round = self->round++;
  key name = key_of(round, host->rank);
  int status = host->store_set(host->context, name.text, mine, size, error);

  for (int rank = 0; rank < host->world_size && status == COHORT_PLUGIN_OK; ++rank) {
    char* chunk = self->chunks + ((size_t)rank * CHUNK_BYTES);
    size_t received = size;
    if (rank == host->rank) {
      memcpy(chunk, mine, size);
    } else {
      name = key_of(round, rank);
      status = host->store_get(host->context, name.text, chunk, size, &received, error);
    }
    if (status == COHORT_PLUGIN_OK && received != size) {
      status = fail(error, "a rank sent another size");
    }
  }

  /* All ranks have begun this round, so none is still reading the previous one. */
  if (status != COHORT_PLUGIN_OK || round == 0) return status;
  name = key_of(round - 1, host->rank);
  return host->store_delete(host->context, name.text, error);
}

/* Without a `capabilities` entry, all_reduce gets only float32 sums. all_gather gets bytes. */
static int reduce_or_gather(model* self, const cohort_call* call, cohort_text* error) {
  const int reduces = call->operation == COHORT_ALL_REDUCE;
  const size_t ranks = (size_t)self->host->world_size;
  const size_t block = call->input.count * (reduces ? sizeof(float) : 1);
  for (size_t first = 0; first < block; first += CHUNK_BYTES) {
    const size_t size = block - first < CHUNK_BYTES ? block - first : CHUNK_BYTES;
    const int status = exchange_chunks(self, (const char*)call->input.data + first, size, error);
    if (status != COHORT_PLUGIN_OK) return status;

    void* output = (char*)call->output.data + first;
    if (reduces) {
      self->host->reduce(&output, 1, self->inputs, ranks, size / sizeof(float), COHORT_FLOAT32,
                         COHORT_SUM);
    } else {
      for (size_t rank = 0; rank < ranks; ++rank) {
        memcpy((char*)output + (rank * block), self->inputs[rank], size);
      }
    }
  }
  return COHORT_PLUGIN_OK;
}

static int submit(void* instance, const cohort_call* call, void** request, cohort_text* error) {
  (void)request;
  switch (call->operation) {
    case COHORT_BARRIER:
      return exchange_chunks(instance, "", 0, error);
    case COHORT_ALL_REDUCE:
    case COHORT_ALL_GATHER:
      return reduce_or_gather(instance, call, error);
    default:
      return fail(error, "the backend lacks this operation");
  }
}

static void destroy(void* instance) {
  model* self = instance;
  free(self->chunks);
  free((void*)self->inputs);
  free(self);
}

static int create(const cohort_host* host, void** instance, cohort_text* error) {
  const size_t ranks = (size_t)host->world_size;
  model* self = calloc(1, sizeof *self);
  if (self == NULL) return fail(error, "out of memory");
  self->host = host;
  self->chunks = malloc(ranks * CHUNK_BYTES);
  self->inputs = (const void**)malloc(ranks * sizeof *self->inputs);
  if (self->chunks == NULL || self->inputs == NULL) {
    destroy(self);
    return fail(error, "out of memory");
  }
  for (size_t rank = 0; rank < ranks; ++rank) {
    self->inputs[rank] = self->chunks + (rank * CHUNK_BYTES);
  }
  *instance = self;
  return COHORT_PLUGIN_OK;
}

static int get_rank(void* instance) { return ((model*)instance)->host->rank; }
static int get_local_rank(void* instance) { return ((model*)instance)->host->local_rank; }
static int get_world_size(void* instance) { return ((model*)instance)->host->world_size; }

static int finalize(void* instance, cohort_text* error) {
  (void)instance;
  (void)error;
  return COHORT_PLUGIN_OK;
}

const cohort_plugin* cohort_plugin_entry(void) {
  static const cohort_plugin table = {
      .size = sizeof table,
      .abi = COHORT_PLUGIN_ABI,
      .name = "template_c",
      .create = create,
      .get_rank = get_rank,
      .get_local_rank = get_local_rank,
      .get_world_size = get_world_size,
      .submit = submit,
      .finalize = finalize,
      .destroy = destroy,
  };
  return &table;
}
