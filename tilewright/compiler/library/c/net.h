/* A model built by Tilewright. It needs libc, libm and pthreads.
 *
SUMMARY
 */
#ifndef NET_H
#define NET_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define NET_INTERFACE_VERSION 1
#define NET_INPUT_COUNT INPUT_COUNT
#define NET_OUTPUT_COUNT OUTPUT_COUNT
#define NET_STATE_COUNT STATE_COUNT
#define NET_MAX_RANK MAX_RANK

/* Threads and working memory. One run uses it at a time; contexts may run side by side.
 * After fork(), the child makes its own and leaves the parent's alone. */
typedef struct net_context net_context;

/* One dimension: fixed if low == high. Otherwise `name` is that of a free dimension, or a formula
 * in them. A formula, or a size that depends on data, has low = 0 and high = INT64_MAX. */
typedef struct {
    const char *name;
    int64_t low, high;
} net_dim;

typedef struct {
    const char *name;
    const char *dtype; /* as NumPy spells it: "float32", "int64", "bool", ... */
    size_t element_bytes;
    int rank;
    net_dim shape[NET_MAX_RANK];
} net_info;

/* Dense and row-major. `bytes` is the room at `data`. */
typedef struct {
    void *data;
    size_t bytes;
    int64_t shape[NET_MAX_RANK];
} net_tensor;

int net_input_count(void);
int net_output_count(void);

/* NULL if there is no such input or output. */
const net_info *net_input(int index);
const net_info *net_output(int index);

/* With 0 threads, one for each core that the process may use, but no more than a number that the
 * build was given. NULL on failure: see net_error(NULL). */
net_context *net_create(int threads);

/* Runs the model on all its inputs, in order. Returns 0, or -1: see net_error(context).
 *
 * Each output gets its shape. One whose `data` is NULL also gets memory, which the caller must
 * free(); after a failure it is still NULL. Any other must have room enough, and overlap no input. */
int net_run(net_context *context, const net_tensor *inputs, net_tensor *outputs);

/* What a model that was built with --state keeps between runs. One run uses it at a time, on any
 * context, and changes it only if it succeeds. A new one is empty along a free axis, else zeros. */
typedef struct net_state net_state;

/* As net_run, for such a model. The tied inputs and outputs are left out. In a merged decoder,
 * use_cache_branch and an input that this run does not read may have NULL as their `data`. */
int net_run_with_state(net_context *context, net_state *state, const net_tensor *inputs,
                       net_tensor *outputs);

/* Both give NULL without memory. */
net_state *net_state_create(void);
net_state *net_state_copy(const net_state *state);

/* The rows that have been appended. */
int64_t net_state_length(const net_state *state);

/* The size of the batch, which is 0 before the first run. */
int64_t net_state_items(const net_state *state);

/* Writes each item's own number of rows, which leaves out its padding. */
void net_state_lengths(const net_state *state, int64_t *lengths);

/* Makes item i of a batch of `count` continue item rows[i]. A count of 0 resets the state.
 * Returns 0, or -1 and leaves the state as it was: see net_error(NULL). */
int net_state_select(net_state *state, const int64_t *rows, int64_t count);

/* Keeps the first rows. Returns -1 if there are fewer, or some of the state cannot be taken back. */
int net_state_truncate(net_state *state, int64_t length);

void net_state_reset(net_state *state);
void net_state_destroy(net_state *state);

/* Why the context's last run failed. With NULL, why this thread's last net_create or
 * net_state_select did. */
const char *net_error(const net_context *context);

void net_destroy(net_context *context);

#ifdef __cplusplus
}
#endif
#endif
