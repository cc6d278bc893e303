// Python's way in to chosen.h.
#include "binding.h"
#include "chosen.h"

static bool all_below(const int32_t *indices, size_t count, size_t limit) {
    for (size_t i = 0; i < count; i++)
        if ((size_t)indices[i] >= limit) return require(false, "a chosen index is out of range");
    return require(count > 0, "nothing was chosen");
}

PyObject *call_chosen_mlp(PyObject *module, PyObject *args) {
    PyObject *capsule, *up, *bias, *down, *chosen, *x, *y;
    if (!PyArg_ParseTuple(args, "OOOOOOO", &capsule, &up, &bias, &down, &chosen, &x, &y)) return NULL;
    processor *cpu;
    chosen_mlp job = {0};
    buffers held = {.count = 0};
    size_t bias_count = 0, x_count, y_count;
    bool ok = (cpu = processor_in(capsule)) && (job.up = matrix_in(up)) && (job.down = matrix_in(down)) &&
              (bias == Py_None || (job.bias = take_array(&held, bias, 0, &bias_count))) &&
              (job.chosen = take_array(&held, chosen, 0, &job.kept)) &&
              (job.x = take_array(&held, x, 0, &x_count)) &&
              (job.y = take_array(&held, y, PyBUF_WRITABLE, &y_count)) &&
              all_below(job.chosen, job.kept, job.up->rows) &&
              require(job.up->encoding <= MXFP8 && job.down->encoding == PLAIN,
                      "rows cannot be chosen from these encodings");
    if (ok) {
        job.tokens = x_count / job.up->columns;
        ok = require(job.tokens > 0 && x_count % job.up->columns == 0 && job.down->rows == job.up->rows &&
                         (!job.bias || bias_count == job.up->rows) &&
                         y_count == job.tokens * job.down->columns,
                     "the sizes of the MLP do not match");
    }
    return finish(&held, ok && WITHOUT_THE_GIL(run_chosen_mlp(cpu, &job)));
}
