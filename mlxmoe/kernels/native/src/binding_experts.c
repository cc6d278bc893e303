// The Python function that runs a layer's experts.
#include "binding.h"

static const char MISMATCH[] = "the parts of the experts do not match";

// None, or `width` floats for each expert that is named.
static bool take_by_expert(buffers *held, PyObject *object, size_t width, const experts *job, size_t uses,
                           const float **to) {
    size_t count;
    if (object == Py_None) return true;
    if (!(*to = take_array(held, object, 0, &count))) return false;
    for (size_t i = 0; i < uses; i++)
        if (!require((size_t)job->experts[i] < count / width, "there is no such expert")) return false;
    return true;
}

// (matrices, scale, bias, start). Returns one of the matrices.
static const matrix *take_projection(buffers *held, PyObject *object, experts *job, size_t number,
                                     size_t uses) {
    projection *p = job->projections + number;
    PyObject *list, *scale, *bias;
    if (!PyArg_Parse(object, "(O!OOi)", &PyList_Type, &list, &scale, &bias, &p->hidden.start)) return NULL;
    if (number == 0) job->slot_count = PyList_Size(list);
    const matrix **table = malloc((job->slot_count + 1) * sizeof *table), *m;
    if (!(p->matrices = table) || !require((size_t)PyList_Size(list) == job->slot_count, MISMATCH) ||
        !(m = take_matrices(list, job->slots, uses, true, table)))
        return NULL;
    p->hidden.width = number + 1 < job->projection_count ? m->rows : m->columns;
    size_t end = (size_t)p->hidden.start + p->hidden.width;
    job->width = end > job->width ? end : job->width;
    bool ok = require(p->hidden.start >= 0, MISMATCH) &&
              take_by_expert(held, scale, 1, job, uses, &p->scale) &&
              take_by_expert(held, bias, m->rows, job, uses, &p->bias);
    return ok ? m : NULL;
}

PyObject *call_experts(PyObject *module, PyObject *args) {
    PyObject *capsule, *list, *activation, *chosen, *slots, *x, *y;
    if (!PyArg_ParseTuple(args, "OO!OOOOO", &capsule, &PyList_Type, &list, &activation, &chosen, &slots, &x,
                          &y))
        return NULL;
    size_t count = PyList_Size(list), uses = 0, slot_uses, x_count, y_count;
    experts job = {.projection_count = count};
    const matrix *found[3];
    processor *cpu;
    buffers held = {.count = 0};
    bool ok = (cpu = processor_in(capsule)) && (job.activation = program_in(activation)) &&
              (job.experts = take_array(&held, chosen, 0, &uses)) &&
              (job.slots = take_array(&held, slots, 0, &slot_uses)) &&
              (job.x = take_array(&held, x, 0, &x_count)) &&
              (job.y = take_array(&held, y, PyBUF_WRITABLE, &y_count)) &&
              require((count == 2 || count == 3) && slot_uses == uses && job.activation->step_count == 1 &&
                          job.activation->steps->kind == LOCAL,
                      MISMATCH);
    if (ok) job.width = job.activation->steps->extent;
    for (size_t i = 0; ok && i < count; i++)
        ok = (found[i] = take_projection(&held, PyList_GetItem(list, i), &job, i, uses));
    if (ok) job.tokens = x_count / found[0]->columns;
    ok = ok && require(job.tokens > 0 && x_count % found[0]->columns == 0 && uses % job.tokens == 0 &&
                           found[count - 2]->columns == found[0]->columns &&
                           y_count == uses * found[count - 1]->rows,
                       MISMATCH);
    if (ok) job.per_token = uses / job.tokens;
    ok = ok && WITHOUT_THE_GIL(run_experts(cpu, &job));
    for (size_t i = 0; i < 3; i++) free((void *)job.projections[i].matrices);
    return finish(&held, ok);
}
