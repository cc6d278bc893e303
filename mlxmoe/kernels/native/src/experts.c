#include "experts.h"

#include "products.h"

enum { BATCH = 512 }; // rows whose hidden activations exist at once

// Each array has a part for each product that is under way.
typedef struct {
    const experts *job;
    sorted_rows rows;
    frame hidden;
    const void **inputs;
    float **outputs;
    product *products;
    size_t first, end; // the projections that are under way
} batch;

static const matrix *matrix_of(const projection *p, sorted_rows rows) {
    return p->matrices[rows.which[rows.places[0]]];
}

static void adjust_row(const void *context, size_t row, size_t thread) {
    const batch *b = context;
    size_t expert = b->job->experts[b->rows.places[row]];
    for (size_t n = b->first; n < b->end; n++) {
        const projection *p = b->job->projections + n;
        size_t width = matrix_of(p, b->rows)->rows;
        float *y = b->outputs[(n - b->first) * b->rows.count + row];
        for (size_t i = 0; p->scale && i < width; i++) y[i] *= p->scale[expert];
        for (size_t i = 0; p->bias && i < width; i++) y[i] += p->bias[expert * width + i];
    }
}

static bool multiply(processor *cpu, batch *b, size_t first, size_t end) {
    size_t made = 0;
    bool is_adjusted = false;
    for (size_t n = first, at = 0; n < end; n++, at += b->rows.count) {
        const projection *p = b->job->projections + n;
        made += make_products(p->matrices, b->rows, b->inputs + at, b->outputs + at, b->products + made);
        is_adjusted |= p->scale || p->bias;
    }
    if (!run_products(cpu, b->products, made)) return false;
    b->first = first, b->end = end;
    if (is_adjusted) for_each_row(cpu, adjust_row, b, b->rows.count);
    return true;
}

static bool run_batch(processor *cpu, batch *b, const plane x[2]) {
    const experts *job = b->job;
    size_t last = job->projection_count - 1, count = b->hidden.rows = b->rows.count;
    for (size_t n = 0; n < last; n++)
        for (size_t i = 0; i < count; i++) {
            b->inputs[n * count + i] = row_of(x[n], b->rows.places[i] / job->per_token);
            b->outputs[n * count + i] = floats_at(&b->hidden, job->projections[n].hidden, i);
        }
    if (!multiply(cpu, b, 0, last)) return false;
    if (run_step(cpu, &b->hidden, job->activation->steps, (attended){0}) != DONE) return false;

    const matrix *down = matrix_of(job->projections + last, b->rows);
    const float *activated = floats_at(&b->hidden, job->projections[last].hidden, 0);
    plane hidden = prepare_inputs(cpu, down, activated, count, PACKED_C);
    if (!hidden.data) return false;
    for (size_t i = 0; i < count; i++)
        b->inputs[i] = row_of(hidden, i), b->outputs[i] = job->y + b->rows.places[i] * down->rows;
    return multiply(cpu, b, last, last + 1);
}

bool run_experts(processor *cpu, const experts *job) {
    sorted_rows all = {job->slots, .count = job->tokens * job->per_token};
    all.places = sort_by_matrix(cpu, job->slots, job->slot_count, &all.count);
    if (!all.places || all.count == 0) return all.places;
    pool_poll_briefly(cpu->pool, all.count < job->tokens * job->per_token); // the rest come from the disk
    const matrix *up = matrix_of(job->projections, all);
    const matrix *gate = matrix_of(job->projections + job->projection_count - 2, all); // or up again
    plane x[2] = {prepare_inputs(cpu, up, job->x, job->tokens, PACKED_A)};
    x[1] = take_the_same_inputs(up, gate) ? x[0] : prepare_inputs(cpu, gate, job->x, job->tokens, PACKED_B);

    size_t most = smaller(all.count, BATCH);
    batch b = {job,
               all,
               {job->activation, room_for(cpu, FLOATS_A, (most * job->width + MAX_LANES) * sizeof(float))},
               room_for(cpu, INPUT_ROWS, 2 * most * sizeof(void *)),
               room_for(cpu, OUTPUT_ROWS, 2 * most * sizeof(float *)),
               room_for(cpu, PRODUCTS, 2 * most * sizeof(product))};
    bool ok = x[0].data && x[1].data && b.hidden.activations && b.inputs && b.outputs && b.products;
    for (size_t first = 0; ok && first < all.count; first += most) {
        b.rows = (sorted_rows){job->slots, all.places + first, smaller(most, all.count - first)};
        ok = run_batch(cpu, &b, x);
    }
    return ok;
}
