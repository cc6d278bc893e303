// Multiplication of integer codes with 8-bit activations:
//
//   sum(weight * x) = sum over blocks of x_scale * (scale * dot(codes, x_codes) + bias * sum(x_codes))
//
// A few activation rows meet the codes as they are read, with a lane for each of LANES blocks. Many share a
// panel, which has a lane for each weight row. The dots are exact, and both add up the blocks in one order,
// so the results are the same.
#pragma once

#include "multiply_panel.h"

enum { RUN_STEPS = UNITS == 1 ? 8 : 4 }; // the fewest that are whole spans, and whole vectors of blocks

// Each lane's dot, for the steps of a span.
INLINE void span_dots(int format, const matrix *m, const uint8_t *from, const words *indices, const codes *x,
                      ints *dots) {
    int bits = code_bits(format);
    UNROLLED for (int i = 0; i < span_of(format).steps; i++) {
        codes w = load_codes(format, m, from, i * UNITS, indices + i);
        ints half = add_dot((ints){0}, w.first, x[i].first, bits);
        dots[i] = whole_sum(add_dot(half, w.second, x[i].second, bits), bits);
    }
}

// A row's scales are worked out beforehand, except in the formats where they are quicker read on the way.
typedef struct {
    const uint8_t *start;
    scaling groups;
} row_scales;

// Whether a vector of blocks is just one of the format's own, with `k_scales`.
INLINE bool has_k_run(int format) { return LANES == 8 && (format == Q4_K || format == Q5_K); }

// The leading scales of LANES blocks, each in its place. They all exist if `is_whole`.
INLINE floats scales_by_place(int format, const matrix *m, const uint8_t *row, size_t block, bool is_whole) {
    size_t size = span_of(format).size / UNITS, count = is_whole ? LANES : smaller(LANES, group_count(m));
    size_t first = is_whole ? block : smaller(block, group_count(m) - count); // the rest meet zeros
    if (is_whole && format == GGUF_MXFP4) return powers_by_place(row + first * size);
    return leading_scales(row + first * size, size, count,
                          (blocks_by_place(5) + (int)(block - first)) & (LANES - 1));
}

// Adds the blocks of a run's first `steps`. The run begins with `block`.
INLINE floats add_run(int format, const matrix *m, const ints dots[RUN_STEPS], size_t steps, bool is_whole,
                      row_scales row, const float *x_scales, size_t block, floats sum) {
    int bits = code_bits(format), shift = block_shift(format, m), together = 1 << (shift - 3);
    UNROLLED for (size_t i = 0; i < RUN_STEPS; i += together, block += LANES) {
        if (i >= steps) break;
        ints dot = add_pairs(dots[i], dots[i + 1], bits <= 5);
        if (together == 4) dot = add_pairs(dot, add_pairs(dots[i + 2], dots[i + 3], bits <= 5), bits == 4);
        floats scale, bias, x_sum = load_floats(x_scales + block_room(m) + block);
        if (zero_of(format)) { // bias * x_sum is exact, and so the same whichever of them takes the zero
            bias = scale = scales_by_place(format, m, row.start, block, is_whole);
            x_sum *= (float)((bits < 8 ? 0 : BYTE_OFFSET) - zero_of(format));
        } else if (has_k_run(format)) {
            pick_k_scales(row.start + block / 8 * span_of(format).size, (words)blocks_by_place(5), &scale,
                          &bias);
        } else {
            int blocks_in_group = group_shift(format, m) - shift;
            ints which = blocks_by_place(shift) >> blocks_in_group;
            scale = (floats)pick_lanes(load_words(row.groups.scales + (block >> blocks_in_group)), which);
            bias = (floats)pick_lanes(load_words(row.groups.biases + (block >> blocks_in_group)), which);
            bias = centred_bias(scale, bias, bits);
        }
        sum = add_scaled_dot(dot, scale, bias, load_floats(x_scales + block), x_sum, sum);
    }
    return sum;
}

// A row at a time reads memory in order, and at an even pace.
INLINE floats row_dot(int format, const matrix *m, size_t row, const codes *x, float *scratch) {
    span s = span_of(format);
    size_t whole = whole_spans(s, m, row) * s.steps, step = 0, block = 0;
    size_t size = RUN_STEPS / s.steps * s.size,
           blocks = RUN_STEPS * STEP >> block_shift(format, m); // of a run
    const uint8_t *start = row_of(m->weight, row), *from = start;
    row_scales scales = {start, zero_of(format) || has_k_run(format) ? (scaling){0}
                                                                     : scale_row(format, m, row, scratch)};
    const words *indices = row_indices(m, scratch);
    floats sum = {0};
    for (; step + RUN_STEPS <= whole; step += RUN_STEPS, from += size, block += blocks) {
        ints dots[RUN_STEPS];
        prefetch_run(beyond(from, m->weight.stride), size); // the next row's scales are read all at once
        UNROLLED for (int i = 0; i < RUN_STEPS; i += s.steps)
            span_dots(format, m, from + i / s.steps * s.size, indices + step + i, x + step + i, dots + i);
        sum = add_run(format, m, dots, RUN_STEPS, true, scales, block_scales(m, x), block, sum);
    }
    for (; s.steps < RUN_STEPS && step < step_count(m); step += RUN_STEPS, block += blocks) {
        ints dots[RUN_STEPS] = {0};
        size_t steps = smaller(RUN_STEPS, step_count(m) - step);
        UNROLLED for (size_t i = 0; i < RUN_STEPS; i += s.steps, from += s.size) {
            if (i >= steps) break;
            uint8_t copy[LARGEST_SPAN];
            prefetch_run(beyond(from, m->weight.stride), s.size);
            if (step + i >= whole) copy_span(m, start, from - start, s.size, copy);
            span_dots(format, m, step + i < whole ? from : copy, indices + step + i, x + step + i, dots + i);
        }
        sum = add_run(format, m, dots, steps, false, scales, block_scales(m, x), block, sum);
    }
    return sum;
}

INLINE void multiply_few_as(int format, const product *p, float *scratch) {
    matrix m = *p->matrix; // a copy, which stores cannot change, so that its sizes are worked out once
    if (format < FP4) m.encoding = format, m.group = 1 << group_shift(format, &m); // as they already are
    for (size_t row = p->first_row, end = p->end_row; row < end; row += TILE_ROWS) {
        NOT_UNROLLED for (size_t t = 0; t < p->count; t++) {
            floats sums[TILE_ROWS];
#define EACH_ROW                                                                                             \
    for (size_t r = 0; r < TILE_ROWS; r++)                                                                   \
    sums[r] = row_dot(format, &m, tile_row(row, r, end), p->inputs[t], scratch)
            if (format == Q4_0) { // whose rows are so little work that the loop shows
                UNROLLED EACH_ROW;
            } else {
                NOT_UNROLLED EACH_ROW;
            }
            store_sums(sums, p->outputs[t] + row, end - row);
        }
    }
}

// A function for each format, free of branches.
#define MULTIPLY_FEW(name, ...)                                                                              \
    __attribute__((noinline)) static void multiply_few_##name(const product *p, float *scratch) {            \
        multiply_few_as(name, p, scratch);                                                                   \
    }
CODE_FORMATS(MULTIPLY_FEW)

static void multiply_packed(const product *p, void *scratch) {
    // Turning a panel costs about as much as reading the codes twice, unless they come from a grid.
    if (p->count > (grid_size(p->matrix->encoding) ? 1 : 2)) return multiply_panels(p, scratch);
    switch (format_of(p->matrix)) {
#define CALL_FEW(name, ...)                                                                                  \
    case name: return multiply_few_##name(p, scratch);
        CODE_FORMATS(CALL_FEW)
    }
}
