/* The state of net.h, as in runtime/state.py and runtime/caches.py. net.c includes this. */

struct net_state {
    int64_t dims[DIMS + 1]; /* those of the caches, once they have memory */
    slot memory, shared_memory, caches[CACHES + SHARED + 1];
    net_tensor carried[CARRIED + 1]; /* each NULL until the first run */
    int64_t items;
    /* For the first `traced` rows along each length, the item that wrote each item's row. */
    int32_t *writers[LENGTHS + 1];
    int64_t traced[LENGTHS + 1];
    /* For each encoded input, a mark of each of the `sources` items of the first run. */
    uint64_t *marks;
    int64_t sources;
};

net_state *net_state_create(void) { return calloc(1, sizeof(net_state)); }

static void release(slot *memory) {
    if (memory->data) munmap(memory->data, memory->bytes);
    *memory = (slot){0};
}

void net_state_reset(net_state *state) {
    if (!state) return;
    release(&state->memory);
    release(&state->shared_memory);
    for (int n = 0; n < CARRIED; n++) free(state->carried[n].data);
    for (int n = 0; n < LENGTHS; n++) free(state->writers[n]);
    free(state->marks);
    memset(state, 0, sizeof *state);
}

void net_state_destroy(net_state *state) {
    net_state_reset(state);
    free(state);
}

static int64_t rows_along(const net_state *state, int length) {
    return state->dims[lengths[length].dim];
}

int64_t net_state_length(const net_state *state) {
    return state && CACHES ? rows_along(state, 0) : 0;
}

int64_t net_state_items(const net_state *state) { return state ? state->items : 0; }

static int64_t size_of(int64_t size, const int64_t *dims) {
    return size < 0 ? dims[-1 - size] : size;
}

/* The bytes of a cache's axes from `first` on. */
static size_t bytes_from(const cache *own, int first, const int64_t *dims) {
    size_t bytes = own->element_bytes;
    for (int d = first; d < own->rank; d++) bytes *= size_of(own->shape[d], dims);
    return bytes;
}

static int64_t length_of_item(const net_state *state, int length, int64_t item) {
    int64_t rows = rows_along(state, length);
    for (int n = 0; n < CACHES && rows; n++) {
        if (!caches[n].holds_lengths || caches[n].length != length) continue;
        const int32_t *stored = state->caches[n].data;
        int32_t own = stored[(rows - 1) * size_of(caches[n].shape[1], state->dims) + item];
        return own ? own - 1 : rows;
    }
    return rows;
}

void net_state_lengths(const net_state *state, int64_t *each) {
    for (int64_t item = 0; item < net_state_items(state); item++)
        each[item] = CACHES ? length_of_item(state, 0, item) : 0;
}

/* Forgets who wrote the rows that later runs will write again. */
static void drop_stale_writers(net_state *state) {
    for (int n = 0; n < LENGTHS; n++)
        for (int64_t item = 0; item < state->items; item++) {
            int64_t own = lengths[n].is_scattered ? length_of_item(state, n, item) : rows_along(state, n);
            if (own < state->traced[n]) state->traced[n] = own;
        }
}

int net_state_truncate(net_state *state, int64_t length) {
    if (!state || length < 0 || length > net_state_length(state)) return -1;
    if (length == 0) net_state_reset(state);
    if (length == net_state_length(state)) return 0;
    for (int n = 0; n < CARRIED; n++)
        if (!is_set_once[n]) return -1;
    if (LENGTHS > 1) return -1;
    state->dims[lengths[0].dim] = length;
    drop_stale_writers(state);
    return 0;
}

/* Gives some caches room for their longest, which takes memory only as they grow. */
static int reserve(slot *whole, slot *slots, int first, int end, const int64_t *dims) {
    size_t starts[CACHES + SHARED + 1] = {0};
    if (first == end) return 0;
    for (int n = first; n < end; n++) {
        slots[n].bytes = n < CACHES ? bytes_from(&caches[n], 1, dims) * lengths[caches[n].length].room
                                    : bytes_from(&caches[n], 0, dims);
        starts[n + 1] = starts[n] + (slots[n].bytes | (PAGE - 1)) + 1;
    }
    char *memory = mmap(NULL, starts[end], PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (memory == MAP_FAILED) return -1;
    madvise(memory, starts[end], first < CACHES ? MADV_NOHUGEPAGE : MADV_HUGEPAGE);
    *whole = (slot){memory, starts[end]};
    for (int n = first; n < end; n++) slots[n].data = memory + starts[n];
    return 0;
}

static int reserve_caches(net_state *state) {
    return reserve(&state->memory, state->caches, 0, CACHES, state->dims);
}

static int reserve_shared(net_state *state) {
    return reserve(&state->shared_memory, state->caches, CACHES, CACHES + SHARED, state->dims);
}

static void *duplicate(const void *data, size_t bytes) {
    void *copy = malloc(bytes + 1);
    return copy && bytes ? memcpy(copy, data, bytes) : copy;
}

net_state *net_state_copy(const net_state *state) {
    net_state *copy = state ? net_state_create() : NULL;
    if (!copy || !(state->memory.data || state->carried[0].data)) return copy;
    memcpy(copy->dims, state->dims, sizeof copy->dims);
    copy->items = state->items, copy->sources = state->sources;
    int failed = reserve_caches(copy) || reserve_shared(copy) ||
                 !(copy->marks = duplicate(state->marks, ENCODED * state->sources * sizeof(uint64_t)));
    for (int n = 0; !failed && n < CACHES + SHARED; n++)
        memcpy(copy->caches[n].data, state->caches[n].data, bytes_from(&caches[n], 0, state->dims));
    for (int n = 0; !failed && n < CARRIED; n++) {
        copy->carried[n] = state->carried[n];
        failed = !(copy->carried[n].data = duplicate(state->carried[n].data, state->carried[n].bytes));
    }
    if (failed) net_state_destroy(copy);
    return failed ? NULL : copy;
}

#include "select.inc"
#include "merged.inc"

/* Puts the caches' sizes among the context's, which the inputs must then agree with. */
static int take_cache_sizes(net_context *context, const net_state *state) {
    for (int n = 0; n < LENGTHS; n++) {
        int64_t rows = context->dims[lengths[n].dim] = rows_along(state, n);
        if (rows < lengths[n].low || rows > lengths[n].high)
            return fail(context,
                        "The state is %s: it has %" PRId64 " rows, outside %" PRId64 ":%" PRId64
                        ". Truncate or reset it, or build with a wider range.",
                        rows > lengths[n].high ? "full" : "too short", rows, lengths[n].low,
                        lengths[n].high);
    }
    for (int n = 0; n < CACHES + SHARED && state->memory.data; n++)
        for (int d = 0; d < caches[n].rank; d++)
            if (caches[n].shape[d] < 0)
                context->dims[-1 - caches[n].shape[d]] = size_of(caches[n].shape[d], state->dims);
    return 0;
}

/* Gives a new state its memory and zeros, at the sizes of the first run. */
static int start_state(net_context *context, net_state *state, const net_tensor *inputs) {
    for (const first_size *each = first_sizes; each->dim >= 0; each++)
        context->dims[each->dim] = size_of(each->size, context->dims);
    chosen->shapes(context->dims, context->sizes);
    memcpy(state->dims, context->dims, sizeof state->dims);
    state->items = size_of(BATCH, state->dims) * (BATCH < 0 ? steps[-1 - BATCH] : 1);
    if (take_inputs(context, inputs, FED, 0)) return -1;
    int failed = reserve_caches(state) || reserve_shared(state) || mark_sources(state, inputs);
    for (int n = 0; n < CARRIED && !failed; n++) {
        net_tensor *own = &state->carried[n];
        memcpy(own->shape, context->shapes[FED + n], infos[FED + n].rank * sizeof(int64_t));
        failed = !(own->data = calloc((own->bytes = bytes_of(context, FED + n)) + 1, 1));
    }
    return failed ? fail(context, "There is not enough memory for the state.") : 0;
}

static void advance_state(const net_context *context, net_state *state, net_tensor *made) {
    for (int n = 0; n < CARRIED; n++) {
        if (is_set_once[n] && !bytes_of(context, ENDS - CARRIED + n)) {
            free(made[n].data);
            continue;
        }
        free(state->carried[n].data);
        state->carried[n] = made[n];
        if (batch_axes[n] >= 0 && !CACHES) state->items = made[n].shape[batch_axes[n]];
        if (!made[n].data) state->carried[n].data = calloc(1, 1); /* it has no elements */
    }
    for (int n = 0; n < LENGTHS; n++) state->dims[lengths[n].dim] = context->shapes[ENDS][n];
}

int net_run_with_state(net_context *context, net_state *state, const net_tensor *inputs,
                       net_tensor *outputs) {
    if (!context) return -1;
    context->error[0] = 0;
    if ((FED && !inputs) || (NET_OUTPUT_COUNT && !outputs))
        return fail(context, "The inputs or the outputs are NULL. Pass an array of each.");
    if (!state)
        return fail(context, "The model keeps a state. Create one, and pass it to the run.");
    if (FLAG >= 0 && !net_state_length(state)) net_state_reset(state);
    net_tensor given[INPUTS + 1] = {0}, made[ENDS - INPUTS + 1] = {0};
    int is_new = !state->memory.data && !state->carried[0].data;
    context->unread = is_new ? unread_first : unread_later;
    for (int n = 0; n < INPUTS; n++) given[n] = n < FED ? inputs[n] : state->carried[n - FED];
    if (check_unread(context, state, inputs) || take_sizes(context, given, is_new ? FED : INPUTS) ||
        take_cache_sizes(context, state))
        return -1;
    if (!is_new) chosen->shapes(context->dims, context->sizes);
    int status = is_new ? start_state(context, state, inputs) : 0;
    for (int n = FED; n < INPUTS; n++) given[n] = state->carried[n - FED];
    for (int n = 0; n < NET_OUTPUT_COUNT; n++) made[n] = outputs[n];
    memcpy(context->tensors + ENDS, state->caches, (CACHES + SHARED) * sizeof(slot));
    if (!status) status = take_inputs(context, given, INPUTS, !is_new);
    if (!status) status = infer(context, made);
    for (int n = 0; n < NET_OUTPUT_COUNT; n++) outputs[n] = made[n];
    if (!status) advance_state(context, state, made + NET_OUTPUT_COUNT);
    else if (is_new) net_state_reset(state);
    return status;
}
