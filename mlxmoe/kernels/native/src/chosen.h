// An MLP that reads only the neurons that a router chose. It returns false if memory runs out.
#pragma once

#include "processor.h"

// y = the sum over the chosen neurons of relu(up[neuron] . x + bias[neuron]) * down[neuron]
typedef struct {
    const matrix *up;   // [neuron, input]
    const matrix *down; // [neuron, output], so that a neuron's weights lie together; PLAIN
    const float *bias;  // optional
    const int32_t *chosen;
    size_t kept, tokens;
    const float *x;
    float *y;
} chosen_mlp;

bool run_chosen_mlp(processor *cpu, const chosen_mlp *job);
