// Describes a matrix to the kernels, and keeps its memory alive.
#include "binding.h"
#include "products.h"

typedef struct {
    matrix matrix;
    buffers held;
} owned_matrix;

static const char MATRIX[] = "mlxmoe.matrix";

Py_buffer *borrow(buffers *held, PyObject *object, int flags) {
    if (PyObject_GetBuffer(object, &held->views[held->count], flags) < 0) return NULL;
    return &held->views[held->count++];
}

void give_back(buffers *held) {
    while (held->count > 0) PyBuffer_Release(&held->views[--held->count]);
}

bool require(bool condition, const char *message) {
    if (!condition) PyErr_SetString(PyExc_ValueError, message);
    return condition;
}

// The bytes of a row's `weight`, or 0 if the encoding is unknown or the row does not suit it.
static size_t row_size(const matrix *m) {
    bool is_known = false;
    switch (m->encoding) {
    case PLAIN: is_known = m->bits == 8 * float_size(m->type) && m->group == 1; break;
    case AFFINE:
        is_known = m->bits >= 2 && m->bits <= 8 && m->bits != 7 &&
                   (m->group == 32 || m->group == 64 || m->group == 128);
        break;
    case MXFP4: is_known = m->bits == 4 && m->group == 32; break;
    case NVFP4: is_known = m->bits == 4 && m->group == 16; break;
    case MXFP8: is_known = m->bits == 8 && m->group == 32; break;
#define IS_WHOLE_BLOCKS(name, weights, size, shared)                                                         \
    case name: is_known = m->group == shared && m->columns % weights == 0; break;
        BLOCK_FORMATS(IS_WHOLE_BLOCKS)
    default: break;
    }
    return is_known && m->columns % m->group == 0 ? weight_size(m) : 0;
}

static bool take_plane(owned_matrix *owner, PyObject *object, size_t row_bytes, plane *to) {
    const Py_buffer *view = borrow(&owner->held, object, PyBUF_STRIDES);
    if (!view) return false;
    bool fits = view->ndim == 2 && (size_t)view->shape[0] == owner->matrix.rows &&
                (size_t)(view->shape[1] * view->itemsize) == row_bytes && view->strides[0] >= 0 &&
                (view->shape[1] == 1 || view->strides[1] == view->itemsize);
    if (fits) *to = (plane){view->buf, view->strides[0]};
    return require(fits, "a part of the matrix does not match its shape and encoding");
}

static bool take_run(owned_matrix *owner, PyObject *object, size_t size, plane *to) {
    const Py_buffer *view = borrow(&owner->held, object, PyBUF_STRIDES);
    if (!view) return false;
    to->data = view->buf;
    return require(view->ndim == 1 && view->strides[0] == view->itemsize && (size_t)view->len == size,
                   "a part of the matrix does not match its shape and encoding");
}

static bool take_trellis(owned_matrix *owner, PyObject *tiles, PyObject *by_input, PyObject *by_output) {
    matrix *m = &owner->matrix;
    size_t inputs = round_up(m->columns, BLOCK), outputs = round_up(m->rows, BLOCK);
#define OR_IS_RATE(rate) || m->bits == rate
    return require(m->encoding <= EXL3_3INST && (false TRELLIS_RATES(OR_IS_RATE)),
                   "the encoding is unknown") &&
           take_run(owner, tiles, inputs * outputs / 16 * m->bits, &m->weight) &&
           take_run(owner, by_input, 2 * inputs, &m->scales) &&
           take_run(owner, by_output, 2 * outputs, &m->biases);
}

static bool take_planes(owned_matrix *owner, PyObject *weight, PyObject *scales, PyObject *biases) {
    matrix *m = &owner->matrix;
    bool sized = m->rows > 0 && m->rows <= INT32_MAX && m->columns > 0 && m->columns <= INT32_MAX;
    if (sized && is_trellis(m->encoding)) return take_trellis(owner, weight, scales, biases);
    size_t size = sized && (unsigned)m->type <= BFLOAT16 ? row_size(m) : 0;
    if (!require(size > 0, "the encoding is unknown, or the shape does not suit it")) return false;
    size_t scale_bytes = m->columns / m->group * (m->encoding == AFFINE ? float_size(m->type) : 1);
    if (grid_size(m->encoding) && !take_run(owner, scales, grid_size(m->encoding), &m->scales)) return false;
    bool has_scales = m->encoding != PLAIN && !has_blocks(m->encoding);
    return take_plane(owner, weight, size, &m->weight) &&
           (!has_scales || take_plane(owner, scales, scale_bytes, &m->scales)) &&
           (m->encoding != AFFINE || take_plane(owner, biases, scale_bytes, &m->biases));
}

static void free_matrix(owned_matrix *owner) {
    give_back(&owner->held);
    free(owner);
}

static void free_capsule(PyObject *capsule) { free_matrix(PyCapsule_GetPointer(capsule, MATRIX)); }

PyObject *make_matrix(PyObject *module, PyObject *args) {
    int kind, type;
    Py_ssize_t bits, group, rows, columns;
    PyObject *weight, *scales = Py_None, *biases = Py_None;
    if (!PyArg_ParseTuple(args, "iinnnnO|OO", &kind, &type, &bits, &group, &rows, &columns, &weight, &scales,
                          &biases))
        return NULL;
    owned_matrix *owner = calloc(1, sizeof *owner);
    if (!owner) return PyErr_NoMemory();
    owner->matrix = (matrix){
        .encoding = kind, .type = type, .bits = bits, .group = group, .rows = rows, .columns = columns};
    PyObject *capsule =
        take_planes(owner, weight, scales, biases) ? PyCapsule_New(owner, MATRIX, free_capsule) : NULL;
    if (!capsule) free_matrix(owner);
    return capsule;
}

const matrix *matrix_in(PyObject *capsule) { return PyCapsule_GetPointer(capsule, MATRIX); }

// Fills in the entries of `table` that `which` names, or just the first without it, and returns one of them.
const matrix *take_matrices(PyObject *list, const int32_t *which, size_t uses, bool may_skip,
                            const matrix **table) {
    const matrix *first = NULL;
    for (size_t i = 0; i < uses; i++) {
        Py_ssize_t index = which ? which[i] : 0;
        if (index < 0 && may_skip) continue;
        if (!require(index >= 0 && index < PyList_Size(list), "matrix index out of range")) return NULL;
        const matrix *m = table[index] = matrix_in(PyList_GetItem(list, index));
        if (!m) return NULL;
        first = first ? first : m;
        if (!require(m->rows == first->rows && take_the_same_inputs(m, first),
                     "the matrices differ in shape or encoding"))
            return NULL;
    }
    return require(first, "nothing to multiply") ? first : NULL;
}
