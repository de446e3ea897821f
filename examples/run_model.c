/* Runs any model that was built as libnet.so, on raw files: inputs in order, then outputs.
 *
 *   build model.onnx --dim sequence_length=1:512 --emit so -o libnet.so
 *   cc examples/run_model.c -I. -L. -lnet -Wl,-rpath,. -o run_model
 *   ./run_model                                      # describes the model
 *   ./run_model 1x13:ids.bin 1x13:mask.bin out.bin   # SHAPE:FILE for each input
 */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "libnet.h"

static void die(const char *problem, const char *detail) {
    fprintf(stderr, "%s: %s\n", problem, detail);
    exit(1);
}

static void describe(const char *kind, const net_info *info) {
    printf("%s %s: %s", kind, info->name, info->dtype);
    for (int d = 0; d < info->rank; d++) {
        net_dim dim = info->shape[d];
        if (dim.low == dim.high)
            printf(" %" PRId64, dim.low);
        else
            printf(" %s", dim.name);
    }
    printf("\n");
}

static net_tensor read_input(char *argument, const net_info *info) {
    net_tensor tensor = {NULL, info->element_bytes, {0}};
    char *path = strchr(argument, ':');
    if (!path++) die("Write an input as SHAPE:FILE", argument);
    for (int d = 0; d < info->rank; d++) {
        tensor.shape[d] = strtoll(argument, &argument, 10);
        tensor.bytes *= (size_t)tensor.shape[d];
        argument += *argument == 'x';
    }
    FILE *file = fopen(path, "rb");
    tensor.data = malloc(tensor.bytes + 1);
    if (!file || !tensor.data || fread(tensor.data, 1, tensor.bytes, file) != tensor.bytes)
        die("Cannot read enough from", path);
    fclose(file);
    return tensor;
}

static void write_output(const char *path, const net_tensor *tensor, const net_info *info) {
    size_t bytes = info->element_bytes;
    for (int d = 0; d < info->rank; d++) bytes *= (size_t)tensor->shape[d];
    FILE *file = fopen(path, "wb");
    if (!file || fwrite(tensor->data, 1, bytes, file) != bytes || fclose(file))
        die("Cannot write", path);
}

int main(int argc, char **argv) {
    int ins = net_input_count(), outs = net_output_count();
    if (argc != 1 + ins + outs) {
        for (int n = 0; n < ins; n++) describe("input", net_input(n));
        for (int n = 0; n < outs; n++) describe("output", net_output(n));
        return argc == 1 ? 0 : 2;
    }
    net_context *context = net_create(0);
    if (!context) die("Cannot start", net_error(NULL));

    net_tensor inputs[NET_INPUT_COUNT], outputs[NET_OUTPUT_COUNT];
    memset(outputs, 0, sizeof outputs); /* so the library allocates them */
    for (int n = 0; n < ins; n++) inputs[n] = read_input(argv[1 + n], net_input(n));
    if (net_run(context, inputs, outputs)) die("Cannot run", net_error(context));
    for (int n = 0; n < outs; n++) write_output(argv[1 + ins + n], &outputs[n], net_output(n));

    for (int n = 0; n < ins; n++) free(inputs[n].data);
    for (int n = 0; n < outs; n++) free(outputs[n].data);
    net_destroy(context);
    return 0;
}
