/* The functions of net.h, around a model's entry point (codegen/entry.py).
 * Compiled for the oldest CPU of its kind, so that it can refuse one that is too old. */
#define _GNU_SOURCE 1
#include "net.h"

#include <inttypes.h>
#include <limits.h>
#include <pthread.h>
#include <sched.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#ifdef __x86_64__
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#else
#include <sys/auxv.h>
#endif

/* As in base/extensions.py. Kernels run their portable form unless `flag` is set. */
typedef struct {
    char *flag;
    int word[2], bit, needs_permission;
    const char *warning;
} extension;

typedef struct {
    void *data;
    size_t bytes;
} slot;

typedef void shapes_function(const int64_t *dims, int64_t *sizes);
typedef int infer_function(void *pool, slot *slots, slot *tensors, int64_t *dims,
                           const void *weights, void *clocks);

/* The model's code for one kind of CPU. */
typedef struct {
    const char *(*lacking_feature)(void);
    const extension *extensions;
    infer_function *infer;
    shapes_function *shapes;
    const int64_t *first_dims;
    const char *const *errors;
} target;

/* As in runtime/choice.py. The CPU's number must begin with `cpu_number`. */
typedef struct {
    const target *target;
    int needs_extensions;
    const char *cpu_number;
} choice;

/* A free dimension along which caches grow, its range before a run, and its longest after one. */
typedef struct {
    int dim;
    int64_t low, high, room;
    int is_scattered;
} length;

/* A cache as it is stored, with any growing axis first. A size of -1 - n is free dimension n. */
typedef struct {
    size_t element_bytes;
    int rank;
    int64_t shape[NET_MAX_RANK];
    int length, batch_axis, holds_lengths;
} cache;

/* The size that a merged decoder's first run gives a dimension of its shared caches. */
typedef struct {
    int dim;
    int64_t size;
} first_size;

#include "model.inc" /* from compiler/library/tables.py */

/* A state that is carried over whole is among the last inputs and outputs. */
#define FED NET_INPUT_COUNT
#define INPUTS (FED + CARRIED)
#define ENDS (INPUTS + NET_OUTPUT_COUNT + CARRIED)
#define MESSAGE 1024
#define PAGE 4096
#define SIZE_MARK "\032" /* as in runtime/context.py */

void *tw_pool_create(int64_t threads);
void tw_pool_destroy(void *pool);
void tw_release(slot *slots, int64_t count);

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
    slot slots[SLOTS], tensors[ENDS + CACHES + SHARED + 1];
    int64_t dims[DIMS + 1], sizes[ENDS * NET_MAX_RANK + LENGTHS + 1];
    const int64_t *shapes[ENDS + 1]; /* into `sizes`; the last is of the caches' next lengths */
    const char *unread;              /* for each input, whether this run can do without it */
    char error[MESSAGE];
};

static _Thread_local const char *thread_error = "";
static const target *chosen;
static const char *refusal;

int net_input_count(void) { return NET_INPUT_COUNT; }

int net_output_count(void) { return NET_OUTPUT_COUNT; }

const net_info *net_input(int index) { return index >= 0 && index < FED ? &infos[index] : NULL; }

const net_info *net_output(int index) {
    return index >= 0 && index < NET_OUTPUT_COUNT ? &infos[INPUTS + index] : NULL;
}

const char *net_error(const net_context *context) {
    return context ? context->error : thread_error;
}

static int is_usable(const extension *wanted) {
#ifdef __x86_64__
    enum { REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
    unsigned words[4] = {0};
    __get_cpuid_count(7, wanted->word[0], &words[0], &words[1], &words[2], &words[3]);
    if (!(words[wanted->word[1]] >> wanted->bit & 1)) return 0;
    return !wanted->needs_permission || !syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA);
#else
    return getauxval(wanted->word[0]) >> wanted->bit & 1;
#endif
}

static int has_extensions(const target *wanted) {
    const extension *each = wanted->extensions;
    while (each->flag && is_usable(each)) each++;
    return !each->flag;
}

static unsigned cpu_number(void) {
#ifdef __x86_64__
    unsigned words[4] = {0};
    __get_cpuid(1, &words[0], &words[1], &words[2], &words[3]);
    return words[0];
#else
    uint64_t midr = 0;
    if (getauxval(AT_HWCAP) & HWCAP_CPUID) __asm__ volatile("mrs %0, midr_el1" : "=r"(midr));
    return midr & 0xff0fffff;
#endif
}

/* Takes the first choice that the CPU meets. Failing that, `refusal` is of the least demanding. */
static void choose_target(void) {
    char own[16];
    snprintf(own, sizeof own, "%06x", cpu_number());
    for (const choice *each = choices; each->target && !chosen; each++)
        if (!(refusal = each->target->lacking_feature()) &&
            !strncmp(own, each->cpu_number, strlen(each->cpu_number)) &&
            (!each->needs_extensions || has_extensions(each->target)))
            chosen = each->target;
    for (const extension *each = chosen ? chosen->extensions : NULL; each && each->flag; each++)
        if (!(*each->flag = is_usable(each))) fprintf(stderr, "Warning: %s\n", each->warning);
}

#include "cores.inc"

static int fitting_threads(void) {
    int cores = usable_cores();
    return cores < MOST_THREADS ? cores : MOST_THREADS;
}

net_context *net_create(int threads) {
    static pthread_once_t searched = PTHREAD_ONCE_INIT;
    pthread_once(&searched, choose_target);
    thread_error = refusal;
    if (!chosen) return NULL;
    thread_error = "The number of threads must be from 0 to 1024.";
    if (threads < 0 || threads > 1024) return NULL;
    thread_error = "There is not enough memory for a context.";
    net_context *context = calloc(1, sizeof *context);
    if (!context || !(context->pool = tw_pool_create(threads ? threads : fitting_threads()))) {
        free(context);
        return NULL;
    }
    context->shapes[0] = context->sizes;
    for (int n = 0; n < ENDS; n++) context->shapes[n + 1] = context->shapes[n] + infos[n].rank;
    thread_error = "";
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

/* In a model's errors, SIZE_MARK and a number stand for the size at that position of `dims`. */
static int fail_with_sizes(net_context *context, const char *text) {
    for (size_t at = 0; *text && at < MESSAGE;) {
        int plain = (int)strcspn(text, SIZE_MARK);
        char *next = (char *)text + plain;
        if (plain) at += snprintf(context->error + at, MESSAGE - at, "%.*s", plain, text);
        else at += snprintf(context->error + at, MESSAGE - at, "%" PRId64,
                            context->dims[strtoul(text + 1, &next, 10) % (DIMS + 1)]);
        text = next;
    }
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

/* Reads the free dimensions off the first so many inputs. */
static int take_sizes(net_context *context, const net_tensor *inputs, int count) {
    memcpy(context->dims, chosen->first_dims, sizeof context->dims);
    for (int n = count - 1; n >= 0; n--)
        for (int d = infos[n].rank - 1; d >= 0 && !context->unread[n]; d--) {
            net_dim dim = infos[n].shape[d];
            int64_t size = inputs[n].shape[d];
            if (size < dim.low || size > dim.high)
                return fail(context,
                            "The input '%s' has %" PRId64 " in dimension %d, outside %" PRId64
                            ":%" PRId64 ". Reshape it, or build with other sizes.",
                            infos[n].name, size, d, dim.low, dim.high);
            if (free_dim[n][d] < 0) continue;
            int64_t step = steps[free_dim[n][d]];
            if (size % step)
                return fail(context,
                            "The input '%s' has %" PRId64 " in dimension %d, which is no multiple "
                            "of %" PRId64 ". Pad it, or build with another step.",
                            infos[n].name, size, d, step);
            context->dims[free_dim[n][d]] = size / step;
        }
    return 0;
}

static int take_inputs(net_context *context, const net_tensor *inputs, int count, int has_state) {
    for (int n = 0; n < count; n++) {
        if (context->unread[n]) continue;
        for (int d = 0; d < infos[n].rank; d++)
            if (inputs[n].shape[d] != context->shapes[n][d])
                return fail(context,
                            "The input '%s' has '%s' = %" PRId64 ", where %s has %" PRId64
                            ". Give them sizes that agree.%s",
                            infos[n].name, infos[n].shape[d].name, inputs[n].shape[d],
                            has_state ? "the state or another input" : "another",
                            context->shapes[n][d],
                            has_state ? " For a new input, reset the state first." : "");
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

/* Runs the model, once the context has its inputs and the shapes that follow from them. */
static int infer(net_context *context, net_tensor *outputs) {
    for (int n = INPUTS; n < ENDS; n++) {
        net_tensor *output = &outputs[n - INPUTS];
        if (!unforeseen[n] && check_output(context, n, output)) return -1;
        context->tensors[n] = is_lent(n, output) ? (slot){output->data, output->bytes} : (slot){0};
    }

    int status =
        chosen->infer(context->pool, context->slots, context->tensors, context->dims, tw_weights, 0);
    if (status) status = fail_with_sizes(context, chosen->errors[status - 1]);
    chosen->shapes(context->dims, context->sizes);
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

#include "state.inc"

int net_run(net_context *context, const net_tensor *inputs, net_tensor *outputs) {
    net_state none = {0};
    return net_run_with_state(context, CARRIED || CACHES ? NULL : &none, inputs, outputs);
}
