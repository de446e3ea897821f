/* The state of net.h, as in runtime/state.py. net.c includes this. */

struct net_state {
    int64_t dims[DIMS + 1]; /* those of the caches, once they have memory */
    slot memory, caches[CACHES + 1];
    net_tensor carried[CARRIED + 1]; /* each NULL until the first run */
};

net_state *net_state_create(void) { return calloc(1, sizeof(net_state)); }

void net_state_reset(net_state *state) {
    if (!state) return;
    if (state->memory.data) munmap(state->memory.data, state->memory.bytes);
    for (int n = 0; n < CARRIED; n++) free(state->carried[n].data);
    memset(state, 0, sizeof *state);
}

void net_state_destroy(net_state *state) {
    net_state_reset(state);
    free(state);
}

int64_t net_state_length(const net_state *state) {
    return state && CACHES ? state->dims[lengths[0].dim] : 0;
}

int net_state_truncate(net_state *state, int64_t length) {
    if (!state || length < 0 || length > net_state_length(state)) return -1;
    if (length == 0) net_state_reset(state);
    if (length == net_state_length(state)) return 0;
    for (int n = 0; n < CARRIED; n++)
        if (!is_set_once[n]) return -1;
    if (LENGTHS > 1) return -1;
    state->dims[lengths[0].dim] = length;
    return 0;
}

static size_t row_bytes(const cache *own, const int64_t *dims) {
    size_t bytes = own->fixed_bytes;
    for (const int *dim = own->free_dims; *dim >= 0; dim++) bytes *= dims[*dim];
    return bytes;
}

/* Gives the caches room for their longest, which takes memory only as they grow. */
static int reserve_caches(net_state *state, const int64_t *dims) {
    size_t starts[CACHES + 1] = {0};
    for (int n = 0; n < CACHES; n++) {
        state->caches[n].bytes = row_bytes(&caches[n], dims) * lengths[caches[n].length].room;
        starts[n + 1] = starts[n] + (state->caches[n].bytes | (PAGE - 1)) + 1;
    }
    char *memory = mmap(NULL, starts[CACHES], PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (memory == MAP_FAILED) return -1;
    madvise(memory, starts[CACHES], MADV_NOHUGEPAGE);
    state->memory = (slot){memory, starts[CACHES]};
    for (int n = 0; n < CACHES; n++) state->caches[n].data = memory + starts[n];
    memcpy(state->dims, dims, sizeof state->dims);
    return 0;
}

net_state *net_state_copy(const net_state *state) {
    net_state *copy = state ? net_state_create() : NULL;
    int failed = !copy || (state->memory.data && reserve_caches(copy, state->dims));
    for (int n = 0; !failed && state->memory.data && n < CACHES; n++)
        memcpy(copy->caches[n].data, state->caches[n].data,
               row_bytes(&caches[n], state->dims) * state->dims[lengths[caches[n].length].dim]);
    for (int n = 0; !failed && n < CARRIED && state->carried[n].data; n++) {
        copy->carried[n] = state->carried[n];
        failed = !(copy->carried[n].data = malloc(state->carried[n].bytes + 1));
        if (!failed) memcpy(copy->carried[n].data, state->carried[n].data, state->carried[n].bytes);
    }
    if (failed) net_state_destroy(copy);
    return failed ? NULL : copy;
}

/* Puts the caches' sizes among the context's, which the inputs must then agree with. */
static int take_cache_sizes(net_context *context, const net_state *state) {
    for (int n = 0; n < LENGTHS; n++) {
        int64_t rows = context->dims[lengths[n].dim] = state->dims[lengths[n].dim];
        if (rows < lengths[n].low || rows > lengths[n].high)
            return fail(context,
                        "The state is %s: it has %" PRId64 " rows, outside %" PRId64 ":%" PRId64
                        ". Truncate or reset it, or build with a wider range.",
                        rows > lengths[n].high ? "full" : "too short", rows, lengths[n].low,
                        lengths[n].high);
    }
    for (int n = 0; n < CACHES && state->memory.data; n++)
        for (const int *dim = caches[n].free_dims; *dim >= 0; dim++)
            context->dims[*dim] = state->dims[*dim];
    return 0;
}

/* Gives a new state its memory and zeros, at the sizes of the first run. */
static int start_state(net_context *context, net_state *state) {
    int failed = CACHES && !state->memory.data && reserve_caches(state, context->dims);
    for (int n = 0; n < CARRIED && !failed; n++) {
        net_tensor *own = &state->carried[n];
        if (own->data) continue;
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
    net_tensor given[INPUTS + 1] = {0}, made[ENDS - INPUTS + 1] = {0};
    int is_new = !state->memory.data && !state->carried[0].data;
    for (int n = 0; n < INPUTS; n++) given[n] = n < FED ? inputs[n] : state->carried[n - FED];
    if (take_sizes(context, given, is_new ? FED : INPUTS) || take_cache_sizes(context, state))
        return -1;
    chosen->shapes(context->dims, context->sizes);
    int status = start_state(context, state);
    for (int n = FED; n < INPUTS; n++) given[n] = state->carried[n - FED];
    for (int n = 0; n < NET_OUTPUT_COUNT; n++) made[n] = outputs[n];
    memcpy(context->tensors + ENDS, state->caches, CACHES * sizeof(slot));
    status = status ? status : infer(context, given, made);
    for (int n = 0; n < NET_OUTPUT_COUNT; n++) outputs[n] = made[n];
    if (!status) advance_state(context, state, made + NET_OUTPUT_COUNT);
    else if (is_new) net_state_reset(state);
    return status;
}
