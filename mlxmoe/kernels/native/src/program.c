// The steps in which a token needs nothing of any other.
#include "program.h"

#include "operations.h"
#include "products.h"

typedef struct {
    const instruction_set *kernels;
    const frame *frame;
    const step *step;
    float *scratch;
    size_t scratch_size;
} local_job;

static void local_row(const void *context, size_t row, size_t thread) {
    const local_job *job = context;
    const frame *f = job->frame;
    float *constants = (float *)f->program->constants, *scratch = job->scratch + thread * job->scratch_size;
    size_t first = job->step->local.first;
    job->kernels->run_local(f->program->operations + first, job->step->local.end - first,
                            &(row_memory){{constants, scratch, f->activations}, f->rows, row});
}

static bool run_local_step(processor *cpu, const frame *f, const step *s) {
    size_t size = round_up(f->program->scratch_size, MAX_LANES) + MAX_LANES;
    float *scratch = room_for(cpu, THREAD_SCRATCH, pool_size(cpu->pool) * size * sizeof(float));
    if (scratch) for_each_row(cpu, local_row, &(local_job){cpu->kernels, f, s, scratch, size}, f->rows);
    return scratch;
}

static outcome look_rows_up(processor *cpu, const frame *f, const step *s) {
    size_t count = f->rows * s->places[0].width;
    const float *indices = floats_at(f, s->places[0], 0);
    int32_t *rows = room_for(cpu, WHICH, count * sizeof *rows);
    if (!rows) return OUT_OF_MEMORY;
    for (size_t i = 0; i < count; i++) {
        if (!(indices[i] >= 0 && indices[i] < (double)s->matrices[0]->rows)) return NO_SUCH_ROW;
        rows[i] = indices[i];
    }
    return run_lookup(cpu, s->matrices[0], rows, count, floats_at(f, s->places[1], 0)) ? DONE : OUT_OF_MEMORY;
}

// The threads share out all the products at once, and those that can share their rounded inputs.
static bool project(processor *cpu, const frame *f, const step *s) {
    size_t count = f->rows * s->places[0].width / s->matrices[0]->columns;
    const void **inputs = room_for(cpu, INPUT_ROWS, s->matrix_count * count * sizeof *inputs);
    float **outputs = room_for(cpu, OUTPUT_ROWS, s->matrix_count * count * sizeof *outputs);
    if (!inputs || !outputs) return false;
    product products[MOST_PRODUCTS];
    plane x[MOST_PRODUCTS];
    for (size_t i = 0; i < s->matrix_count; i++, inputs += count, outputs += count) {
        const matrix *m = s->matrices[i];
        size_t like = 0;
        while (!take_the_same_inputs(s->matrices[like], m)) like++;
        x[i] =
            like < i ? x[like] : prepare_inputs(cpu, m, floats_at(f, s->places[0], 0), count, PACKED_A + i);
        if (!x[i].data) return false;
        for (size_t t = 0; t < count; t++)
            inputs[t] = row_of(x[i], t), outputs[t] = floats_at(f, s->places[1 + i], 0) + t * m->rows;
        products[i] = (product){m, 0, 0, count, inputs, outputs};
    }
    return run_products(cpu, products, s->matrix_count);
}

static bool project_by_head(processor *cpu, const frame *f, const step *s) {
    size_t count = f->rows * s->matrix_count;
    int32_t *which = room_for(cpu, WHICH, count * sizeof *which);
    for (size_t i = 0; which && i < count; i++) which[i] = i % s->matrix_count;
    return which && run_matmul(cpu, &(matmul){s->matrices, s->matrix_count, which, count, count,
                                              floats_at(f, s->places[0], 0), floats_at(f, s->places[1], 0)});
}

outcome run_step(processor *cpu, const frame *f, const step *s, attended part) {
    bool had_memory = true;
    switch (s->kind) {
    case LOCAL: had_memory = run_local_step(cpu, f, s); break;
    case LOOKUP: return look_rows_up(cpu, f, s);
    case PROJECT: had_memory = project(cpu, f, s); break;
    case BY_HEAD: had_memory = project_by_head(cpu, f, s); break;
    case APPEND: run_append(cpu, f, s); break;
    case ATTEND: had_memory = run_attend(cpu, f, s, part); break;
    case CONVOLVE: run_convolve(cpu, f, s); break;
    case RECUR: run_recur(cpu, f, s); break;
    default: break;
    }
    return had_memory ? DONE : OUT_OF_MEMORY;
}
