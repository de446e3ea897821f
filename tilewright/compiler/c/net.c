/* The functions of net.h, around a model's entry point (codegen/entry.py).
 * Compiled for the oldest CPU of its kind, so that it can refuse one that is too old. */
#include "net.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* THREADS, SLOTS, DIMS, LARGE_SECTION, lacking_feature, infos, free_dim, found, unforeseen, errors */
#include "model.inc"

#define INPUTS NET_INPUT_COUNT
#define ENDS (NET_INPUT_COUNT + NET_OUTPUT_COUNT)
#define MESSAGE 1024

typedef struct {
    void *data;
    size_t bytes;
} slot;

void *tw_pool_create(int64_t threads);
void tw_pool_destroy(void *pool);
void tw_release(slot *slots, int64_t count);
void tw_shapes(const int64_t *dims, int64_t *sizes);
int tw_infer(void *pool, slot *slots, slot *tensors, int64_t *dims, const void *weights, void *);

/* Through a pointer, since weights may lie further off than an instruction can reach. */
extern const void *const tw_weights;
__asm__(".pushsection .lrodata," LARGE_SECTION "\n"
        ".balign 4096\n"
        "1: .incbin \"weights.bin\"\n"
        ".section .data.rel.ro,\"aw\"\n"
        ".balign 8\n"
        "tw_weights: .quad 1b\n"
        ".popsection");

struct net_context {
    void *pool;
    slot slots[SLOTS], tensors[ENDS + 1];
    int64_t dims[DIMS + 1], sizes[ENDS * NET_MAX_RANK + 1];
    const int64_t *shapes[ENDS + 1]; /* into `sizes` */
    char error[MESSAGE];
};

static _Thread_local const char *creation_error = "";

int net_input_count(void) { return NET_INPUT_COUNT; }

int net_output_count(void) { return NET_OUTPUT_COUNT; }

const net_info *net_input(int index) { return index >= 0 && index < INPUTS ? &infos[index] : NULL; }

const net_info *net_output(int index) {
    return index >= 0 && index < NET_OUTPUT_COUNT ? &infos[INPUTS + index] : NULL;
}

const char *net_error(const net_context *context) {
    return context ? context->error : creation_error;
}

net_context *net_create(int threads) {
    if ((creation_error = lacking_feature())) return NULL;
    creation_error = "The number of threads must be from 0 to 1024.";
    if (threads < 0 || threads > 1024) return NULL;
    creation_error = "There is not enough memory for a context.";
    net_context *context = calloc(1, sizeof *context);
    if (!context || !(context->pool = tw_pool_create(threads ? threads : THREADS))) {
        free(context);
        return NULL;
    }
    for (int n = 0, at = 0; n < ENDS; at += infos[n++].rank) context->shapes[n] = context->sizes + at;
    creation_error = "";
    return context;
}

void net_destroy(net_context *context) {
    if (!context) return;
    tw_pool_destroy(context->pool);
    tw_release(context->slots, SLOTS);
    free(context);
}

__attribute__((format(printf, 2, 3))) static int fail(net_context *context, const char *text, ...) {
    va_list values;
    va_start(values, text);
    vsnprintf(context->error, MESSAGE, text, values);
    va_end(values);
    return -1;
}

static size_t bytes_of(const net_context *context, int n) {
    size_t bytes = infos[n].element_bytes;
    for (int d = 0; d < infos[n].rank; d++) bytes *= context->shapes[n][d];
    return bytes;
}

static int require_room(net_context *context, int n, const net_tensor *tensor) {
    size_t room = tensor->data ? tensor->bytes : 0, needed = bytes_of(context, n);
    if (room >= needed) return 0;
    return fail(context, "The tensor '%s' has room for %zu bytes, but needs %zu. Give it more.",
                infos[n].name, room, needed);
}

/* Reads the free dimensions off the inputs, and settles every shape that follows from them. */
static int take_inputs(net_context *context, const net_tensor *inputs) {
    memcpy(context->dims, found, sizeof context->dims);
    for (int n = INPUTS - 1; n >= 0; n--)
        for (int d = infos[n].rank - 1; d >= 0; d--) {
            net_dim dim = infos[n].shape[d];
            int64_t size = inputs[n].shape[d];
            if (size < dim.low || size > dim.high)
                return fail(context,
                            "The input '%s' has %" PRId64 " in dimension %d, outside %" PRId64
                            ":%" PRId64 ". Reshape it, or build with other sizes.",
                            infos[n].name, size, d, dim.low, dim.high);
            if (free_dim[n][d] >= 0) context->dims[free_dim[n][d]] = size;
        }
    tw_shapes(context->dims, context->sizes);
    for (int n = 0; n < INPUTS; n++) {
        for (int d = 0; d < infos[n].rank; d++)
            if (inputs[n].shape[d] != context->shapes[n][d])
                return fail(context,
                            "The input '%s' has '%s' = %" PRId64 ", where another has %" PRId64
                            ". Give them sizes that agree.",
                            infos[n].name, infos[n].shape[d].name, inputs[n].shape[d],
                            context->shapes[n][d]);
        if (require_room(context, n, &inputs[n])) return -1;
        context->tensors[n] = (slot){inputs[n].data, inputs[n].bytes};
    }
    return 0;
}

/* Whether the model writes straight into the caller's memory. Otherwise it allocates its own. */
static int is_lent(int n, const net_tensor *output) { return output->data && !unforeseen[n]; }

static int check_output(net_context *context, int n, net_tensor *output) {
    memcpy(output->shape, context->shapes[n], infos[n].rank * sizeof(int64_t));
    return output->data ? require_room(context, n, output) : 0;
}

int net_run(net_context *context, const net_tensor *inputs, net_tensor *outputs) {
    if (!context) return -1;
    context->error[0] = 0;
    if ((INPUTS && !inputs) || !outputs)
        return fail(context, "The inputs or the outputs are NULL. Pass an array of each.");
    if (take_inputs(context, inputs)) return -1;
    for (int n = INPUTS; n < ENDS; n++) {
        net_tensor *output = &outputs[n - INPUTS];
        if (!unforeseen[n] && check_output(context, n, output)) return -1;
        context->tensors[n] = is_lent(n, output) ? (slot){output->data, output->bytes} : (slot){0};
    }

    int status = tw_infer(context->pool, context->slots, context->tensors, context->dims, tw_weights, 0);
    if (status) status = fail(context, "%s", errors[status - 1]);
    tw_shapes(context->dims, context->sizes);
    for (int n = INPUTS; n < ENDS && !status; n++) status = check_output(context, n, &outputs[n - INPUTS]);

    for (int n = INPUTS; n < ENDS; n++) {
        net_tensor *output = &outputs[n - INPUTS];
        slot made = context->tensors[n];
        if (is_lent(n, output)) continue;
        if (!status && !output->data) {
            output->data = made.data, output->bytes = made.bytes;
            continue;
        }
        if (!status && made.data) memcpy(output->data, made.data, bytes_of(context, n));
        free(made.data);
    }
    return status;
}
