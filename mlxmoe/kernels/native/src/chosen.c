#include "chosen.h"

#include <string.h>

#include "products.h"

enum {
    UP_ROWS = 32,
    DOWN_ROWS = 128,  // taken at once, and kept in the processor's cache for all the tokens
    LEAST_SLICE = 256 // outputs for one thread; shorter runs of memory are slow to read
};

typedef struct {
    const instruction_set *kernels;
    const chosen_mlp *job;
    const void **inputs;
    bool is_packed;
    float *hidden; // [token, kept]
    float **outputs;
    uint8_t *scratch;
    size_t scratch_size, slice;
} mlp_plan;

// Copies rows of a plane to `*to`, which moves past them.
static plane gather(plane from, size_t size, const int32_t *rows, size_t count, uint8_t **to) {
    if (!from.data) return from;
    plane gathered = {*to, size};
    for (size_t i = 0; i < count; i++, *to += size) memcpy(*to, row_of(from, rows[i]), size);
    return gathered;
}

static size_t scales_size(const matrix *m) {
    return m->scales.data ? m->columns / m->group * (m->encoding == AFFINE ? float_size(m->type) : 1) : 0;
}

// Copies the rows together, for the kernels that multiply whole matrices.
static void multiply_gathered(const mlp_plan *plan, size_t first, size_t count, size_t thread) {
    const chosen_mlp *job = plan->job;
    uint8_t *scratch = plan->scratch + thread * plan->scratch_size;
    uint8_t *room = scratch + product_scratch_size(job->up);
    matrix m = *job->up;
    m.rows = count;
    m.weight = gather(m.weight, weight_size(&m), job->chosen + first, count, &room);
    m.scales = gather(m.scales, scales_size(&m), job->chosen + first, count, &room);
    m.biases = gather(m.biases, scales_size(&m), job->chosen + first, count, &room);

    float **outputs = plan->outputs + thread * job->tokens;
    for (size_t t = 0; t < job->tokens; t++) outputs[t] = plan->hidden + t * job->kept + first;
    product part = {&m, 0, count, job->tokens, plan->inputs, outputs};
    (plan->is_packed ? plan->kernels->multiply_packed : plan->kernels->multiply_floats)(&part, scratch);
}

static void up_task(void *context, size_t task, size_t thread) {
    const mlp_plan *plan = context;
    const chosen_mlp *job = plan->job;
    size_t first = task * UP_ROWS, count = smaller(UP_ROWS, job->kept - first);
    if (job->up->encoding == PLAIN && job->tokens == 1)
        plan->kernels->dot_rows(job->up, job->chosen + first, count, job->x, plan->hidden + first);
    else multiply_gathered(plan, first, count, thread);
    for (size_t t = 0; job->bias && t < job->tokens; t++)
        for (size_t i = first; i < first + count; i++)
            plan->hidden[t * job->kept + i] += job->bias[job->chosen[i]];
}

// A slice of the outputs, with the neurons in order, so the number of threads changes no bit.
static void down_task(void *context, size_t task, size_t thread) {
    const mlp_plan *plan = context;
    const chosen_mlp *job = plan->job;
    size_t start = task * plan->slice, width = job->down->columns;
    matrix m = *job->down;
    m.columns = smaller(plan->slice, width - start);
    m.weight.data += start * float_size(m.type);
    for (size_t first = 0; first < job->kept; first += DOWN_ROWS) {
        for (size_t t = 0; t < job->tokens; t++) {
            int32_t active[DOWN_ROWS];
            float values[DOWN_ROWS];
            size_t count = 0;
            for (size_t i = first; i < smaller(first + DOWN_ROWS, job->kept); i++) {
                active[count] = job->chosen[i], values[count] = plan->hidden[t * job->kept + i];
                count += !(values[count] <= 0); // ReLU, which lets a NaN through to be noticed
            }
            plan->kernels->add_rows(&m, active, count, values, job->y + t * width + start);
        }
    }
}

bool run_chosen_mlp(processor *cpu, const chosen_mlp *job) {
    size_t threads = pool_size(cpu->pool), width = job->down->columns;
    size_t gathered = UP_ROWS * (weight_size(job->up) + 2 * scales_size(job->up));
    plane x = prepare_inputs(cpu, job->up, job->x, job->tokens, PACKED_A);
    mlp_plan plan = {cpu->kernels, job, .is_packed = x.data != (const uint8_t *)job->x};
    plan.slice = round_up((width + threads - 1) / threads, LEAST_SLICE);
    plan.scratch_size = round_up(product_scratch_size(job->up) + gathered, 64);
    plan.scratch = room_for(cpu, THREAD_SCRATCH, threads * plan.scratch_size);
    plan.inputs = room_for(cpu, INPUT_ROWS, job->tokens * sizeof *plan.inputs);
    plan.outputs = room_for(cpu, OUTPUT_ROWS, threads * job->tokens * sizeof *plan.outputs);
    plan.hidden = room_for(cpu, FLOATS_A, job->tokens * job->kept * sizeof(float));
    if (!x.data || !plan.scratch || !plan.inputs || !plan.outputs || !plan.hidden) return false;
    for (size_t t = 0; t < job->tokens; t++) plan.inputs[t] = row_of(x, t);
    memset(job->y, 0, job->tokens * width * sizeof(float));
    pool_run(cpu->pool, up_task, &plan, (job->kept + UP_ROWS - 1) / UP_ROWS);
    pool_run(cpu->pool, down_task, &plan, (width + plan.slice - 1) / plan.slice);
    return true;
}
