/* Where each field of the first plugin header lies, and what each of its constants is. This file is
 * compiled against the frozen header and against today's, as the table LAYOUT. */
#include "layout.h"

#include <cohort/plugin.h>

#define FIELD(type, name) \
  {#type "." #name, (offsetof(cohort_##type, name) * 10000) + sizeof(((cohort_##type*)0)->name)}
#define WHOLE(type) {#type, sizeof(cohort_##type)}
#define VALUE(name) {#name, COHORT_##name}

/* clang-format off */
/* NOLINTBEGIN(bugprone-sizeof-expression) */
const struct layout_entry LAYOUT[] = {
    WHOLE(text), FIELD(text, text),
    WHOLE(buffer), FIELD(buffer, data), FIELD(buffer, count), FIELD(buffer, type),
    FIELD(buffer, memory), FIELD(buffer, device), FIELD(buffer, reserved),
    WHOLE(signature), FIELD(signature, count), FIELD(signature, sequence), FIELD(signature, digest),
    FIELD(signature, root), FIELD(signature, operation), FIELD(signature, type),
    FIELD(signature, op), FIELD(signature, flags),
    FIELD(call, size), FIELD(call, operation), FIELD(call, op), FIELD(call, root),
    FIELD(call, destination), FIELD(call, source), FIELD(call, input), FIELD(call, output),
    FIELD(call, input_counts), FIELD(call, output_counts), FIELD(call, block_count),
    FIELD(call, stream), FIELD(call, timeout_ns), FIELD(call, signature), FIELD(call, scale),
    FIELD(host, size), FIELD(host, rank), FIELD(host, world_size), FIELD(host, local_rank),
    FIELD(host, local_size), FIELD(host, crowded), FIELD(host, nodes), FIELD(host, address),
    FIELD(host, timeout_ns), FIELD(host, parent), FIELD(host, parent_ranks), FIELD(host, context),
    FIELD(host, log), FIELD(host, setting), FIELD(host, check_job), FIELD(host, store_set),
    FIELD(host, store_get), FIELD(host, store_delete), FIELD(host, reduce),
    FIELD(host, device_rank),
    FIELD(facts, size), FIELD(facts, flags), FIELD(facts, priority), FIELD(facts, settings),
    FIELD(facts, version), FIELD(facts, local_rank_limit),
    FIELD(capabilities, size), FIELD(capabilities, flags), FIELD(capabilities, operations),
    FIELD(capabilities, reductions), FIELD(capabilities, max_bytes),
    FIELD(capabilities, reduce_piece_bytes), FIELD(capabilities, eager_bytes),
    FIELD(capabilities, device),
    FIELD(plugin, size), FIELD(plugin, abi), FIELD(plugin, name), FIELD(plugin, create),
    FIELD(plugin, get_rank), FIELD(plugin, get_local_rank), FIELD(plugin, get_world_size),
    FIELD(plugin, submit), FIELD(plugin, finalize), FIELD(plugin, destroy), FIELD(plugin, probe),
    FIELD(plugin, capabilities), FIELD(plugin, abort), FIELD(plugin, allocate),
    FIELD(plugin, release), FIELD(plugin, launch_command), FIELD(plugin, at_exit),
    FIELD(plugin, poll), FIELD(plugin, request_test), FIELD(plugin, request_order),
    FIELD(plugin, request_free),
    VALUE(PLUGIN_ABI), VALUE(BYTE), VALUE(BOOL), VALUE(INT8), VALUE(UINT8), VALUE(INT16),
    VALUE(UINT16), VALUE(INT32), VALUE(UINT32), VALUE(INT64), VALUE(UINT64), VALUE(FLOAT16),
    VALUE(BFLOAT16), VALUE(FLOAT32), VALUE(FLOAT64), VALUE(SUM), VALUE(AVG), VALUE(PRODUCT),
    VALUE(MIN), VALUE(MAX), VALUE(BIT_AND), VALUE(BIT_OR), VALUE(BIT_XOR), VALUE(MEMORY_HOST),
    VALUE(MEMORY_CUDA), VALUE(BARRIER), VALUE(ALL_REDUCE), VALUE(ALL_GATHER), VALUE(BROADCAST),
    VALUE(REDUCE), VALUE(GATHER), VALUE(SCATTER), VALUE(REDUCE_SCATTER), VALUE(ALL_TO_ALL),
    VALUE(ALL_GATHER_V), VALUE(GATHER_V), VALUE(SCATTER_V), VALUE(REDUCE_SCATTER_V),
    VALUE(ALL_TO_ALL_V), VALUE(SEND), VALUE(RECV), VALUE(SEND_RECV), VALUE(EXCHANGE),
    VALUE(PLUGIN_OK), VALUE(PLUGIN_FAILED), VALUE(PLUGIN_MISMATCH), VALUE(PLUGIN_PENDING),
    VALUE(LOG_ERROR), VALUE(LOG_WARNING), VALUE(LOG_DEBUG), VALUE(ONE_NODE), VALUE(OWN_WORLD),
    VALUE(NEGOTIATED), VALUE(FORK_UNSAFE), VALUE(CHECKS_SIGNATURES), VALUE(CLOSES_TOGETHER),
    VALUE(TAKES_CUDA_MEMORY), VALUE(STREAM_ORDERED), VALUE(SCALES_SUMS),
    {NULL, 0}};
/* NOLINTEND(bugprone-sizeof-expression) */
/* clang-format on */
