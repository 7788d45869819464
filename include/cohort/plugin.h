/* The binary boundary between cohort and a backend. This header is its specification.
 *
 * A plugin is a shared object, libcohort_<name>.so, that exports cohort_plugin_entry and does not
 * link libcohort. C++ authors subclass DistModel (dist_model.hpp) and never see these tables.
 * Below, "core" is libcohort, and an "instance" is the backend's state for one communicator: the
 * world, which is all ranks of the job, or a group of them.
 *
 * Structs that start with `size` only ever grow at the end. Read a field only if `size` covers it;
 * a missing function counts as NULL. */
#ifndef COHORT_PLUGIN_H
#define COHORT_PLUGIN_H

#include <stddef.h>
#include <stdint.h>

#include "cohort/constants.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Changes only if a table changes other than by growing. */
#define COHORT_PLUGIN_ABI 1

/* Limits of the store, in bytes. */
#define COHORT_STORE_KEY_LIMIT 512
#define COHORT_STORE_VALUE_LIMIT 4194304

/* The most calls in a batch. */
#define COHORT_BATCH_LIMIT 2048

enum cohort_plugin_status {
  COHORT_PLUGIN_OK = 0,
  COHORT_PLUGIN_FAILED = 1,   /* The text argument holds the reason. */
  COHORT_PLUGIN_MISMATCH = 2, /* Signatures differ; core works out the details. */
  COHORT_PLUGIN_PENDING = 3   /* From request_test only. */
};

enum cohort_log_level { COHORT_LOG_ERROR = 0, COHORT_LOG_WARNING = 1, COHORT_LOG_DEBUG = 2 };

/* Room for a NUL-terminated message. */
typedef struct cohort_text {
  char text[1024];
} cohort_text;

/* A view of `count` contiguous elements, which the backend borrows until the call is complete. */
typedef struct cohort_buffer {
  void* data;
  uint64_t count;
  int32_t type;   /* cohort_type */
  int32_t memory; /* cohort_memory */
  int32_t device;
  int32_t reserved;
} cohort_buffer;

/* A call's signature: what the ranks must agree on. Compare it as 24 opaque bytes. */
typedef struct cohort_signature {
  uint64_t count;
  uint32_t sequence;
  uint32_t digest;
  int32_t root;
  uint8_t operation, type, op, flags;
} cohort_signature;

/* One operation. Core has validated it, and promises that:
 * - only the reductions carry element types, and only those listed in the capabilities; all other
 *   operations carry COHORT_BYTE;
 * - no call is empty on all ranks, though one rank's block of an uneven call may be;
 * - a buffer that a rank does not use (output of reduce and gather, and input of scatter, off the
 *   root) has a count of 0; for broadcast, `input` and `output` are the same memory;
 * - input and output are disjoint, or else in place: the same memory for all_reduce and reduce, and
 *   this rank's block of the larger buffer for the gathers and scatters;
 * - collectives on one instance never overlap, though they may come from different threads. Sends
 *   to one rank never overlap, nor do receives from one; otherwise send and recv may run beside
 *   each other and beside a collective, and must not hold those up. COHORT_SEND_RECV is never
 *   submitted: it arrives as a send beside a recv. A backend with `submit_batch` has simpler rules;
 *   see there.
 *
 * COHORT_EXCHANGE is ordered with the collectives and never matches a send or recv. It sends
 * `input` to `destination` while it receives from `source` into `output`; either rank may be -1.
 * The message received may be shorter than `output`. Core uses it for the eager round, in which the
 * ranks compare signatures and which also carries the data of small calls. Core also derives from
 * it the collectives that the backend lacks. */
typedef struct cohort_call {
  uint32_t size;
  int32_t operation; /* cohort_operation */
  int32_t op;        /* cohort_op */
  int32_t root;
  int32_t destination;
  int32_t source;
  cohort_buffer input;
  cohort_buffer output;
  const uint64_t* input_counts;  /* Per rank, where an uneven call splits the input; or NULL. */
  const uint64_t* output_counts; /* Likewise for the output. */
  uint64_t block_count;          /* The largest block between any two ranks; the same on all. */
  void* stream;
  int64_t timeout_ns;                /* For information: core calls abort when it has passed. */
  const cohort_signature* signature; /* See COHORT_CHECKS_SIGNATURES; NULL if nothing to compare. */
  double scale;                      /* See COHORT_SCALES_SUMS; 0 for none. */
} cohort_call;

/* What core offers one instance. It stays valid until destroy. Any thread may use it. */
typedef struct cohort_host {
  uint32_t size;
  int32_t rank; /* The ranks are those of this instance's communicator. */
  int32_t world_size;
  int32_t local_rank;
  int32_t local_size;
  /* The node is oversubscribed: the job has more ranks than CPUs on it. Yield, do not spin. */
  int32_t crowded;
  const int32_t* nodes; /* The node of each rank. */
  const char* address;  /* A numeric address of this node that the other ranks can reach. */
  int64_t timeout_ns;
  void* parent; /* For a group: the instance it is made from, valid during create. Or NULL. */
  const int32_t* parent_ranks; /* For a group: the rank in `parent` of each of its ranks. */

  void* context; /* The first argument of the functions below. */
  void (*log)(void* context, int level, const char* message);
  /* The value of a setting that the plugin listed in its facts, or NULL if it is unset. */
  const char* (*setting)(void* context, const char* name);

  /* Fails once the job has failed. A create that waits for other ranks polls it, since there is no
   * instance to abort yet. Returns a cohort_plugin_status. */
  int (*check_job)(void* context, cohort_text* error);

  /* A key-value store, private to this communicator. These return a cohort_plugin_status, and fail
   * once the job has failed. store_get waits for the key, sets *size to the value's full size, and
   * copies at most `capacity` bytes. */
  int (*store_set)(void* context, const char* key, const void* value, size_t size,
                   cohort_text* error);
  int (*store_get)(void* context, const char* key, void* value, size_t capacity, size_t* size,
                   cohort_text* error);
  int (*store_delete)(void* context, const char* key, cohort_text* error);

  /* Combines the inputs in their order and writes the result to every output, with SIMD and with
   * cohort's arithmetic. An output may be one of the inputs. COHORT_AVG divides by input_count. */
  void (*reduce)(void* const* outputs, size_t output_count, const void* const* inputs,
                 size_t input_count, uint64_t count, int type, int op);

  /* Which device this process takes. If `device_is_chosen`, it is the ordinal that the user has
   * set. Otherwise it is the launcher's local rank, to be taken modulo the number of devices. */
  int32_t device_rank;
  int32_t device_is_chosen;
} cohort_host;

enum cohort_resource {
  COHORT_RESOURCE_DEVICE_MEMORY = 0, /* Aligned to at least 64 bytes. Core adds offsets to it. */
  COHORT_RESOURCE_PINNED_MEMORY = 1, /* Host memory that `copy` reaches without blocking. */
  COHORT_RESOURCE_STREAM = 2,        /* It runs its work in order, and waits for no other stream. */
  COHORT_RESOURCE_EVENT = 3
};

/* The host's side of a copy is pinned memory. */
enum cohort_direction {
  COHORT_HOST_TO_DEVICE = 0,
  COHORT_DEVICE_TO_HOST = 1,
  COHORT_DEVICE_TO_DEVICE = 2
};

typedef struct cohort_stream_facts {
  uint32_t size;
  /* The handle means another stream on each thread, so core gives a backend a stream of its own in
   * its place. */
  int32_t is_per_thread;
  /* Not 0 while the stream records its work into a graph instead of running it. All streams that
   * record into one graph have the same number, and no other recording ever has it. */
  uint64_t capture;
} cohort_stream_facts;

/* The memory, streams and events of one kind of device. With them core orders calls, and stages
 * through the host what the backend cannot do itself. C++ authors subclass Accelerator
 * (accelerator.hpp).
 *
 * Any thread may call the functions, several at once, and also while no instance exists. Those that
 * return int return a cohort_plugin_status. Only `create` and `destroy` may block. `device` is an
 * ordinal from 0. A stream is the application's or one from `create`; what NULL means is up to the
 * plugin. The table lives as long as the process. */
typedef struct cohort_accelerator {
  uint32_t size;
  int32_t memory;      /* The cohort_memory of its buffers. */
  const char* name;    /* For messages. If PyTorch has the device, its name there, as in "xpu". */
  int32_t dlpack_type; /* The DLDeviceType whose `data` is a pointer to this memory; or 0. */
  void* context;       /* The first argument of the functions below. */

  /* Mandatory. */

  /* Starts the runtime, and counts this process's devices. Fails, with advice, if it has none. */
  int (*count)(void* context, int* count, cohort_text* error);
  /* `resource` is a cohort_resource. `bytes` is for memory, and is never 0. */
  int (*create)(void* context, int device, int resource, size_t bytes, void** handle,
                cohort_text* error);
  /* Work that is still enqueued must be unharmed, whether it is on the stream, waits for the event
   * or uses the memory. So either wait for the device, or free the memory later. */
  void (*destroy)(void* context, int device, int resource, void* handle);
  /* Enqueues a copy. `direction` is a cohort_direction. */
  int (*copy)(void* context, int device, void* to, const void* from, size_t bytes, int direction,
              void* stream, cohort_text* error);
  /* Moves the event to the present end of the stream. Earlier calls of `order` are unaffected. */
  int (*record)(void* context, int device, void* event, void* stream, cohort_text* error);
  /* Makes later work on the stream wait for the event. */
  int (*order)(void* context, int device, void* event, void* stream, cohort_text* error);
  /* COHORT_PLUGIN_PENDING until the work before the event is done. Fails if that work has. */
  int (*test)(void* context, int device, void* event, cohort_text* error);

  /* Optional. */

  /* For a runtime with a current device: makes this one current on the application's thread. */
  int (*select)(void* context, int device, cohort_text* error);
  /* Fails for memory that is not this device's. */
  int (*check_memory)(void* context, int device, const void* data, cohort_text* error);
  /* Fills in the facts, which arrive zeroed. Fails for a stream that cannot be used. */
  int (*describe_stream)(void* context, int device, void* stream, cohort_stream_facts* facts,
                         cohort_text* error);
} cohort_accelerator;

/* Facts that hold before any instance exists. */
enum cohort_backend_flag {
  /* All ranks must share a node. */
  COHORT_ONE_NODE = 1,
  /* The backend learns the ranks from its own launcher, as MPI does. The world's instance is
   * created before core has connected the ranks. During that create the store cannot be used, and
   * the rank fields of cohort_host hold what the environment has announced. */
  COHORT_OWN_WORLD = 2,
  /* GradientSync negotiates the order of its buckets through a Coordinator, as Horovod does. */
  COHORT_NEGOTIATED = 4,
  /* The backend has started something in this process that does not survive a fork. */
  COHORT_FORK_UNSAFE = 8
};

typedef struct cohort_facts {
  uint32_t size;
  uint32_t flags;       /* cohort_backend_flag */
  int32_t priority;     /* "auto" chooses the highest that all ranks can run, and never 0. */
  const char* settings; /* The names of the plugin's own settings, separated by spaces; or NULL. */
  cohort_text version;
  int32_t local_rank_limit; /* "auto" skips it on a node with more ranks; 0 for no limit. */
  /* The backend's kind of device; NULL for CUDA. If `size` does not cover this field, core is too
   * old for another kind, and the probe must fail. */
  const cohort_accelerator* accelerator;
} cohort_facts;

enum cohort_capability_flag {
  /* A collective with a signature compares it among all ranks before it writes any output, whatever
   * operation the others submitted. If they differ, every rank returns COHORT_PLUGIN_MISMATCH and
   * the instance stays usable. Without this flag core compares them, and passes NULL. */
  COHORT_CHECKS_SIGNATURES = 1,
  /* Closing can drop data in flight, so core finalizes only once all ranks are done. */
  COHORT_CLOSES_TOGETHER = 2,
  /* Buffers may be device memory, of the kind in cohort_facts. The two names mean the same. */
  COHORT_TAKES_DEVICE_MEMORY = 4,
  COHORT_TAKES_CUDA_MEMORY = 4,
  /* Buffers must be device memory, and submit only enqueues on the call's stream. Core carries host
   * buffers, barriers and signatures over a host backend, and orders the calls of all instances. A
   * send or recv goes in chunks of block_count bytes, which match the other side's one by one. */
  COHORT_STREAM_ORDERED = 8,
  /* With COHORT_STREAM_ORDERED: a floating-point sum first multiplies by the call's `scale`. */
  COHORT_SCALES_SUMS = 16,
  /* With COHORT_STREAM_ORDERED: the call's stream may be recording into a graph. Core then asks for
   * no request. Without this flag it refuses such a stream. */
  COHORT_JOINS_GRAPHS = 32
};

/* What an instance does itself. Core uses the capabilities that all ranks share, and derives the
 * rest. */
typedef struct cohort_capabilities {
  uint32_t size;
  uint32_t flags;              /* cohort_capability_flag */
  uint64_t operations;         /* Bit 1 << cohort_operation. The first three are mandatory. */
  uint16_t reductions[32];     /* For each cohort_type, bit 1 << cohort_op. */
  uint64_t max_bytes;          /* No buffer of a call is larger; 0 for no limit. */
  uint64_t reduce_piece_bytes; /* Reductions are fastest in chunks of this size; 0 for none. */
  uint64_t eager_bytes; /* With COHORT_EXCHANGE: the most data that the eager round may carry. */
  int32_t device;       /* With COHORT_STREAM_ORDERED: the ordinal of the instance's device. */
} cohort_capabilities;

/* Functions that return int return a cohort_plugin_status. No exception may leave any of them. */
typedef struct cohort_plugin {
  uint32_t size;
  uint32_t abi; /* COHORT_PLUGIN_ABI */
  const char* name;

  /* Mandatory. */

  /* Collective among the ranks of the new communicator. */
  int (*create)(const cohort_host* host, void** instance, cohort_text* error);
  int (*get_rank)(void* instance);
  int (*get_local_rank)(void* instance);
  int (*get_world_size)(void* instance);
  /* Returns when the output is complete. A stream-ordered backend returns once it has enqueued,
   * and sets *request if `request` is not NULL. */
  int (*submit)(void* instance, const cohort_call* call, void** request, cohort_text* error);
  /* Ends the instance in an orderly way, before destroy. It is skipped once the job has failed. */
  int (*finalize)(void* instance, cohort_text* error);
  /* Frees the instance without waiting for other ranks. */
  void (*destroy)(void* instance);

  /* Optional. */

  /* Fills in the facts, which arrive zeroed. Fails if the backend cannot run on this node.
   * It must not start anything that a fork would break. */
  int (*probe)(cohort_facts* facts, cohort_text* error);
  /* Changes the capabilities, which arrive as the mandatory operations and float32 sum. */
  void (*capabilities)(void* instance, cohort_capabilities* capabilities);
  /* From another thread: makes the calls in progress, and all later ones, fail soon. If a call
   * still does not return, core prints the diagnosis and ends the process. So it does on a
   * stream-ordered backend if a request does not end, or `destroy` does not return, within the
   * setting abort_timeout. */
  void (*abort)(void* instance);

  /* Collective, and ordered with the collectives: `bytes` of zeroed host memory aligned to 64.
   * `release` gets the handle, from any thread, possibly after destroy. */
  int (*allocate)(void* instance, uint64_t bytes, void** data, void** handle, cohort_text* error);
  void (*release)(void* handle);

  /* For COHORT_OWN_WORLD: writes the command that starts `nproc` copies of a program on this node,
   * one argument per line. Core appends the program. */
  int (*launch_command)(int nproc, cohort_text* command, cohort_text* error);
  /* Called once as a process exits with status 0, after its instances are gone. */
  void (*at_exit)(void);

  /* For COHORT_STREAM_ORDERED, which needs the last three. `poll` reports errors that arose in the
   * background, from any thread. `request_order` makes a stream wait for the request. */
  int (*poll)(void* instance, cohort_text* error);
  int (*request_test)(void* instance, void* request, cohort_text* error);
  int (*request_order)(void* instance, void* request, void* stream, cohort_text* error);
  void (*request_free)(void* instance, void* request);

  /* Called from another thread while `at_exit` waits for other ranks, to name them in a warning
   * and at the timeout. One waiting rank stores up to `capacity` of them and returns their number;
   * the others, and a rank that does not know yet, return 0. If no rank can know, each stores the
   * single value -1. */
  size_t (*missing_at_exit)(int32_t* ranks, size_t capacity);

  /* For COHORT_STREAM_ORDERED: enqueues several calls, which have one stream, so that they advance
   * together. The collectives may run first, and the nth send to a rank and the nth receive from
   * it may wait for the earlier ones. Otherwise no send may wait for a receive of the same batch,
   * nor the other way round. It sets one *request for all of them, if `request` is not NULL. All
   * ranks batch their collectives alike, but a batched send or recv may match a plain one. Neither
   * is cut into chunks: block_count is its size.
   *
   * With this entry, sends and receives are ordered like collectives: core submits the calls of all
   * instances one at a time, each behind the one before, and a pending one may hold up the rest.
   * With checks on, it also verifies that any two ranks make the calls between them in one order,
   * so the instances may share connections. */
  int (*submit_batch)(void* instance, const cohort_call* const* calls, size_t count, void** request,
                      cohort_text* error);

  /* As `allocate`, but memory of the instance's device, which core zeroes. `bytes` may be 0 on some
   * ranks. The handle goes to `release`. If it fails on any rank, the others release theirs, and
   * the instance stays in use. Work that is enqueued must survive the release. */
  int (*allocate_device)(void* instance, uint64_t bytes, void** data, void** handle,
                         cohort_text* error);

  /* Called in place of `create` on each rank of this instance that is in none of the groups that
   * are being made from it. It is for a library that needs all ranks to make a group. With
   * this entry, a group that only its members make is created as a world is, without a parent. */
  int (*skip_group)(void* instance, cohort_text* error);

  /* For a host backend that can poll its sends and receives. It needs both entries, and then serves
   * all peers with one thread, where it otherwise gets a thread for each peer and direction.
   *
   * `advance_transfer` takes the place of `submit` for a send or recv, and matches either. It does
   * a bounded amount of work without waiting for another rank, and returns COHORT_PLUGIN_PENDING
   * until the call has ended. Core repeats it with the same arguments, possibly from other threads.
   * *moved is 0 at first. The backend raises it whenever it has got further, as by the bytes moved.
   *
   * `await_transfers` calls `poll`, which advances transfers, until that returns other than 0. In
   * between it may sleep, as long as no pending transfer of this instance could advance; that
   * includes those which other threads begin meanwhile. It may also return early, as it should on
   * an error, which `advance_transfer` reports. Several threads may be in it at once. */
  int (*advance_transfer)(void* instance, const cohort_call* call, uint64_t* moved,
                          cohort_text* error);
  void (*await_transfers)(void* instance, int (*poll)(void* context), void* context);
} cohort_plugin;

/* The one symbol that a plugin exports. The table lives as long as the process. */
COHORT_API const cohort_plugin* cohort_plugin_entry(void);

/* An application calls this function of libcohort to register a table that is linked into the
 * program. Core copies the table, whose name then takes precedence over any plugin file. Not
 * collective. Returns a cohort_plugin_status. */
COHORT_API int cohort_register_plugin(const cohort_plugin* plugin, cohort_text* error);

#ifdef __cplusplus
}
#endif

#endif
