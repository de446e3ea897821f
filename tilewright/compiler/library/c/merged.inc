/* Checks the inputs that a merged decoder does not read, as in runtime/merged.py. */

#define SAMPLED 64 /* so many elements stand for an item of an input */

static size_t item_elements(int n, const net_tensor *input) {
    size_t count = 1;
    for (int d = 1; d < infos[n].rank; d++) count *= input->shape[d];
    return count;
}

/* Hashes a sample of an item. One that is all alike, as a placeholder is, gives 0. */
static uint64_t mark_of(int n, const net_tensor *input, int64_t item) {
    size_t count = item_elements(n, input), size = infos[n].element_bytes;
    if (!input->data || !count || count > input->bytes / size / (item + 1)) return 0;
    const unsigned char *first = (unsigned char *)input->data + item * count * size;
    size_t apart = count / SAMPLED ? count / SAMPLED : 1;
    uint64_t hash = 0xcbf29ce484222325;
    int varies = 0;
    for (size_t i = 0; i < SAMPLED; i++) {
        const unsigned char *own = first + (i * count / SAMPLED + i % apart) * size;
        varies = varies || memcmp(own, first, size);
        for (size_t b = 0; b < size; b++) hash = (hash ^ own[b]) * 0x100000001b3;
    }
    return varies ? hash : 0;
}

static int mark_sources(net_state *state, const net_tensor *inputs) {
    if (!ENCODED) return 0;
    state->sources = state->items;
    uint64_t *next = state->marks = malloc(ENCODED * state->sources * sizeof *next + 1);
    for (int k = 0; k < ENCODED && next; k++)
        for (int64_t item = 0; item < state->sources; item++)
            *next++ = mark_of(encoded[k], &inputs[encoded[k]], item);
    return !next;
}

static int is_known(const net_state *state, int k, uint64_t mark) {
    for (int64_t item = 0; item < state->sources; item++)
        if (state->marks[k * state->sources + item] == mark) return 1;
    return !mark;
}

static int check_unread(net_context *context, const net_state *state, const net_tensor *inputs) {
    int64_t rows = net_state_length(state);
    for (int n = 0; n < FED; n++) {
        if (!inputs[n].data && !context->unread[n] && (unread_first[n] || unread_later[n]))
            return fail(context, "The input '%s' is NULL, and this run reads it. Pass its data.",
                        infos[n].name);
        if (n != FLAG || !inputs[n].data || inputs[n].bytes < infos[n].element_bytes) continue;
        int is_set = 0;
        for (size_t b = 0; b < infos[n].element_bytes; b++) is_set |= ((char *)inputs[n].data)[b];
        if (!!is_set != (FLAG_LATER == !!rows))
            return fail(context, "The input '%s' is %s, but the state has %" PRId64 " rows. %s",
                        infos[n].name, is_set ? "true" : "false", rows,
                        rows ? "For a new input, reset the state first."
                             : "Leave that input out, as it follows from the state.");
    }
    for (int k = 0; k < ENCODED && rows; k++) {
        const net_tensor *input = &inputs[encoded[k]];
        for (int64_t item = 0; input->data && item < input->shape[0] && item < MOST_ITEMS; item++)
            if (!is_known(state, k, mark_of(encoded[k], input, item)))
                return fail(context,
                            "The input '%s' is not the one that this state was started on, and the "
                            "state has %" PRId64 " rows. For a new input, reset the state first.",
                            infos[encoded[k]].name, rows);
    }
    return 0;
}
