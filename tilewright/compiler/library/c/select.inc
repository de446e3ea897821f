/* net_state_select, as in runtime/caches.py. state.inc includes this. */

__attribute__((format(printf, 1, 2))) static int refuse(const char *text, ...) {
    static _Thread_local char message[MESSAGE];
    va_list values;
    va_start(values, text);
    vsnprintf(message, MESSAGE, text, values);
    va_end(values);
    thread_error = message;
    return -1;
}

static int check_selection(const net_state *state, const int64_t *rows, int64_t count) {
    if (!state || count < 0 || (count && !rows))
        return refuse("The state or the rows are NULL, or the count is negative. Pass each.");
    if (!count) return 0;
    if (!HAS_BATCH)
        return refuse("The shapes do not show which axis of the state is the batch. Build the model "
                      "again, with a range for one dimension that the inputs and the state share.");
    if (!state->items) return refuse("The state has no items to select yet. Run the model first.");
    for (int64_t n = 0; n < count; n++)
        if (rows[n] < 0 || rows[n] >= state->items)
            return refuse("The state has %" PRId64 " item(s), so it has no item %" PRId64
                          ". Give numbers from 0 to %" PRId64 ".",
                          state->items, rows[n], state->items - 1);
    if (count < FEWEST_ITEMS || count > MOST_ITEMS)
        return refuse("The state cannot have %" PRId64 " item(s), since the model was built for a "
                      "batch of %d:%d. Build it with a wider range in --dim.",
                      count, FEWEST_ITEMS, MOST_ITEMS);
    return 0;
}

/* Takes items of `bytes` each from an array of [runs, items] into one of [runs, count]. */
static void take(char *to, const char *from, size_t runs, size_t bytes, int64_t items,
                 const int64_t *rows, int64_t count) {
    for (size_t run = 0; run < runs; run++)
        for (int64_t n = 0; n < count; n++)
            memcpy(to + (run * count + n) * bytes, from + (run * items + rows[n]) * bytes, bytes);
}

static int take_carried(net_state *next, const net_state *state, int n, const int64_t *rows) {
    const net_tensor *old = &state->carried[n];
    size_t runs = 1, bytes = infos[FED + n].element_bytes;
    int axis = batch_axes[n];
    if (old->shape[axis] != state->items) return -1;
    for (int d = 0; d < infos[FED + n].rank; d++)
        if (d != axis) *(d < axis ? &runs : &bytes) *= old->shape[d];
    net_tensor *own = &next->carried[n];
    own->shape[axis] = next->items;
    if (!(own->data = malloc((own->bytes = runs * next->items * bytes) + 1))) return -1;
    take(own->data, old->data, runs, bytes, state->items, rows, next->items);
    return 0;
}

static int32_t writer_of(const net_state *state, int length, int64_t row, int64_t item) {
    return row < state->traced[length] ? state->writers[length][row * state->items + item] : item;
}

/* Moves one row of each cache along a length by way of `spare`, unless its items all stay. */
static void take_row(net_state *next, const net_state *state, int length, int64_t row,
                     const int64_t *rows, char *spare) {
    int moves = next->items != state->items;
    for (int64_t n = 0; n < next->items; n++) {
        int32_t own = next->writers[length][row * next->items + n] = writer_of(state, length, row, rows[n]);
        moves = moves || own != writer_of(state, length, row, n);
    }
    for (int n = 0; n < CACHES && moves; n++) {
        const cache *own = &caches[n];
        size_t before = bytes_from(own, 1, state->dims), after = bytes_from(own, 1, next->dims);
        if (own->length != length || !before) continue;
        size_t bytes = bytes_from(own, own->batch_axis + 1, state->dims);
        take(spare, (char *)state->caches[n].data + row * before, before / bytes / state->items,
             bytes, state->items, rows, next->items);
        /* In place, a shorter row only overwrites those that have already moved. */
        memcpy((char *)next->caches[n].data + row * after, spare, after);
    }
}

/* Frees what one state owns and another does not. */
static void free_unshared(net_state *gone, const net_state *kept) {
    if (gone->memory.data != kept->memory.data) release(&gone->memory);
    for (int n = 0; n < CARRIED; n++)
        if (gone->carried[n].data != kept->carried[n].data) free(gone->carried[n].data);
    for (int n = 0; n < LENGTHS; n++)
        if (gone->writers[n] != kept->writers[n]) free(gone->writers[n]);
}

int net_state_select(net_state *state, const int64_t *rows, int64_t count) {
    if (check_selection(state, rows, count)) return -1;
    if (!count) return net_state_reset(state), 0;
    net_state next = *state;
    next.items = count;
    if (BATCH < 0) next.dims[BATCH < 0 ? -1 - BATCH : 0] = count;
    size_t widest = 0;
    for (int n = 0; n < CACHES; n++)
        if (bytes_from(&caches[n], 1, next.dims) > widest) widest = bytes_from(&caches[n], 1, next.dims);
    char *spare = malloc(widest + 1);
    int failed = !spare || (count > state->items && reserve_caches(&next));
    for (int n = 0; n < CARRIED && !failed; n++)
        failed = batch_axes[n] >= 0 && take_carried(&next, state, n, rows);
    for (int n = 0; n < LENGTHS && !failed; n++) {
        next.traced[n] = rows_along(state, n);
        failed = !(next.writers[n] = malloc(next.traced[n] * count * sizeof(int32_t) + 1));
    }
    for (int n = 0; n < LENGTHS && !failed; n++)
        for (int64_t row = 0; row < next.traced[n]; row++) take_row(&next, state, n, row, rows, spare);
    free(spare);
    if (failed) return free_unshared(&next, state), refuse("There is not enough memory for the state.");
    free_unshared(state, &next);
    *state = next;
    drop_stale_writers(state);
    return 0;
}
