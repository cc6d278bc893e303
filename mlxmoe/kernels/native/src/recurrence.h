// The recurrence of Mamba 2 and of the gated delta rule; kernels.h has the formula.
#pragma once

#include "tiles.h"

enum { STATE_VECTORS = STATE_COLUMNS / LANES };

INLINE const float *floats_of(plane p, size_t token) { return (const float *)row_of(p, token); }

INLINE void recur_once(const recurrence *r, size_t token, size_t decay_stride) {
    const float *q = floats_of(r->q, token), *k = floats_of(r->k, token), *decay = floats_of(r->decay, token);
    floats u[STATE_VECTORS], sums[STATE_VECTORS] = {0};
    size_t size = r->key_size;
    float *state = r->state, padded[STATE_COLUMNS] = {0};
    const float *v = floats_of(r->v, token);
    if (r->columns < STATE_COLUMNS) v = memcpy(padded, v, r->columns * sizeof(float));
    UNROLLED for (int c = 0; c < STATE_VECTORS; c++) u[c] = load_floats(v + c * LANES);

    if (r->beta.data) {
        floats known[STATE_VECTORS] = {0};
        for (size_t i = 0; i < size; i++) {
            floats weight = splat(k[i] * decay[i * decay_stride]);
            if (token == 0) prefetch_run((const uint8_t *)(state + i * STATE_COLUMNS), sizeof padded);
            UNROLLED for (int c = 0; c < STATE_VECTORS; c++) known[c] =
                multiply_add(load_floats(state + i * STATE_COLUMNS + c * LANES), weight, known[c]);
        }
        UNROLLED for (int c = 0; c < STATE_VECTORS; c++) u[c] =
            (u[c] - known[c]) * *floats_of(r->beta, token);
    }
    for (size_t i = 0; i < size; i++, state += STATE_COLUMNS) {
        floats kept = splat(decay[i * decay_stride]), key = splat(k[i]), query = splat(q[i]);
        if (token == 0) prefetch_run((const uint8_t *)state, sizeof padded);
        UNROLLED for (int c = 0; c < STATE_VECTORS; c++) {
            floats next = multiply_add(u[c], key, load_floats(state + c * LANES) * kept);
            store_floats(state + c * LANES, next);
            sums[c] = multiply_add(next, query, sums[c]);
        }
    }
    float *out = r->columns < STATE_COLUMNS ? padded : (float *)floats_of(r->out, token);
    UNROLLED for (int c = 0; c < STATE_VECTORS; c++) store_floats(out + c * LANES, sums[c]);
    if (out == padded) memcpy((float *)floats_of(r->out, token), padded, r->columns * sizeof(float));
}

static void recur(const recurrence *r) {
    for (size_t token = 0; token < r->tokens; token++) {
        // The tokens' rows are far apart, so the processor does not foresee them.
        for (size_t at = 0; at < r->key_size * sizeof(float); at += 64)
            prefetch(row_of(r->q, token), r->q.stride + at), prefetch(row_of(r->k, token), r->k.stride + at);
        for (size_t at = 0; at < STATE_COLUMNS * sizeof(float); at += 64)
            prefetch(row_of(r->v, token), r->v.stride + at),
                prefetch(row_of(r->out, token), r->out.stride + at);
        if (r->decays_by_channel) recur_once(r, token, 1);
        else recur_once(r, token, 0);
    }
}
