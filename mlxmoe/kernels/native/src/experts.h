// down(activation(up(x), gate(x))), for each token and each of the experts that it chose.
#pragma once

#include "program.h"

// One of an expert's products, times `scale` and plus `bias`.
typedef struct {
    const matrix *const *matrices; // by slot
    const float *scale, *bias;     // optional, by expert: one number, and one for each row
    place hidden; // the activation's input that it makes; for `down`, the output that it takes
} projection;

typedef struct {
    projection projections[3]; // up, perhaps gate, and down
    size_t projection_count, slot_count;
    const program *activation;      // of one LOCAL step
    size_t width;                   // of its activations
    const int32_t *experts, *slots; // [token, per_token]; where a slot is negative, y is left as it is
    size_t tokens, per_token;
    const float *x;
    float *y;
} experts;

// Returns false if memory runs out.
bool run_experts(processor *cpu, const experts *job);
