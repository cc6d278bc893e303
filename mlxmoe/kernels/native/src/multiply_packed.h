// Multiplication of integer codes with 8-bit activations:
//
//   sum(weight * x) = grain * (sum over groups of bias * sum(x_codes * factor)
//                            + sum over lanes of scale * factor * dot(codes, x_codes))
//
// One activation row meets the codes as they are read. Several share a tile that is unpacked first.
// The arithmetic is the same, so the results are too.
#pragma once

#include "pack.h"

enum { PACKED_INPUTS = LANES == 8 ? 2 : 4 }; // AVX2 has half the registers of the others

INLINE floats bias_at(scaling row, size_t group, int bits) {
    floats bias = load_floats(row.biases + group);
    if (bits < 8 || BYTE_OFFSET == 0) return bias;
    return multiply_add(load_floats(row.scales + group), splat(BYTE_OFFSET), bias);
}

INLINE floats add_step(scaled_step w, int bits, const scaled_step *x, floats sum) {
    codes a = w.codes, b = x->codes;
    floats dot = bits == 8 ? dot_bytes(a.first, a.second, b.first, b.second, x->scale)
                           : dot_small(a.first, a.second, b.first, b.second, x->scale, bits);
    return multiply_add(dot, w.scale, sum);
}

INLINE floats add_span(int format, const matrix *m, const uint8_t *from, const float *scales,
                       const words *indices, const scaled_step *x, size_t step, floats sum) {
    int shift = group_shift(format, m);
    UNROLLED for (int i = 0; i < span_of(format).steps; i++) {
        scaled_step w = {load_codes(format, m, from, i * UNITS, indices + step + i),
                         lane_scales(scales, step, i, shift)};
        sum = add_step(w, code_bits(format), x + step + i, sum);
    }
    return sum;
}

// A row at a time reads memory in order, and at an even pace.
INLINE floats row_dot(int format, const matrix *m, size_t row, const void *x, float *scratch) {
    span s = span_of(format);
    size_t whole = whole_spans(s, m, row), n = 0;
    int shift = group_shift(format, m);
    const uint8_t *from = row_of(m->weight, row);
    const uint8_t *ahead = beyond(from, m->weight.stride); // the next row's scales are read all at once
    scaling groups = scale_row(format, m, row, scratch);
    const words *indices = row_indices(m, scratch);
    floats sum = {0};
    for (size_t g = 0; g < group_count(m); g += LANES)
        sum = multiply_add(bias_at(groups, g, code_bits(format)), load_floats(group_sums(m, x) + g), sum);
    for (size_t together = 256 / STEP / s.steps; n + together <= whole; n += together) {
        prefetch_run(ahead + n * s.size, together * s.size);
        UNROLLED for (size_t i = 0; i < together; i++) sum =
            add_span(format, m, from + (n + i) * s.size, groups.scales + (n * s.steps * STEP >> shift),
                     indices + n * s.steps, (const scaled_step *)x + n * s.steps, i * s.steps, sum);
    }
    for (; s.steps < 256 / STEP && n * s.steps < step_count(m); n++) {
        uint8_t copy[LARGEST_SPAN];
        prefetch_run(ahead + n * s.size, s.size);
        if (n >= whole) copy_span(m, from, n * s.size, s.size, copy);
        sum = add_span(format, m, n < whole ? from + n * s.size : copy, groups.scales, indices, x,
                       n * s.steps, sum);
    }
    return sum;
}

INLINE void multiply_one_as(int format, const product *p, float *scratch) {
    matrix m = *p->matrix; // a copy, which stores cannot change, so that its sizes are worked out once
    if (format < FP4) m.encoding = format, m.group = 1 << group_shift(format, &m); // as they already are
    const void *x = p->inputs[0];
    for (size_t row = p->first_row, end = p->end_row; row < end; row += TILE_ROWS) {
        floats sums[TILE_ROWS];
        NOT_UNROLLED for (size_t r = 0; r < TILE_ROWS; r++) sums[r] =
            row_dot(format, &m, tile_row(row, r, end), x, scratch);
        store_sums(sums, *grain_of(&m, x), p->outputs[0] + row, end - row);
    }
}

// A function for each format, free of branches.
#define MULTIPLY_ONE(name, ...)                                                                              \
    __attribute__((noinline)) static void multiply_one_##name(const product *p, float *scratch) {            \
        multiply_one_as(name, p, scratch);                                                                   \
    }
CODE_FORMATS(MULTIPLY_ONE)

typedef struct {
    const scaled_step *steps[TILE_ROWS];
    scaling groups[TILE_ROWS];
} unpacked_tile;

INLINE void tile_dots(const unpacked_tile *tile, int bits, const product *p, size_t row, size_t first,
                      int count) {
    const void *const *inputs = p->inputs + first;
    floats sums[PACKED_INPUTS][TILE_ROWS] = {0};
    for (size_t g = 0; g < group_count(p->matrix); g += LANES) {
        UNROLLED for (int r = 0; r < TILE_ROWS; r++) {
            floats bias = bias_at(tile->groups[r], g, bits);
            UNROLLED for (int t = 0; t < count; t++) sums[t][r] =
                multiply_add(bias, load_floats(group_sums(p->matrix, inputs[t]) + g), sums[t][r]);
        }
    }
    for (size_t step = 0, steps = step_count(p->matrix); step < steps; step++) {
        UNROLLED for (int r = 0; r < TILE_ROWS; r++) {
            scaled_step w = tile->steps[r][step];
            UNROLLED for (int t = 0; t < count; t++) sums[t][r] =
                add_step(w, bits, (const scaled_step *)inputs[t] + step, sums[t][r]);
        }
    }
    UNROLLED for (int t = 0; t < count; t++)
        store_sums(sums[t], *grain_of(p->matrix, inputs[t]), p->outputs[first + t] + row, p->end_row - row);
}

INLINE void multiply_many(const product *p, int bits, float *scratch) {
    const matrix *m = p->matrix;
    size_t block = round_up(INPUT_BYTES / packed_size(m) + 1, PACKED_INPUTS);
    for (size_t first = 0; first < p->count; first += block) {
        size_t end = smaller(first + block, p->count);
        for (size_t row = p->first_row; row < p->end_row; row += TILE_ROWS) {
            unpacked_tile tile;
            for (size_t r = 0; r < TILE_ROWS; r++) {
                float *room = scratch + r * row_scratch_size(m) / sizeof(float);
                unpacked_row unpacked = unpack_row(m, tile_row(row, r, p->end_row), room);
                tile.steps[r] = unpacked.steps, tile.groups[r] = unpacked.groups;
            }
            size_t t = first;
            for (; t + PACKED_INPUTS <= end; t += PACKED_INPUTS)
                tile_dots(&tile, bits, p, row, t, PACKED_INPUTS);
            for (; t < end; t++) tile_dots(&tile, bits, p, row, t, 1);
        }
    }
}

static void multiply_packed(const product *p, void *scratch) {
    int format = format_of(p->matrix);
    if (p->count > 1 && code_bits(format) == 8) return multiply_many(p, 8, scratch);
    if (p->count > 1 && code_bits(format) == 7) return multiply_many(p, 7, scratch);
    if (p->count > 1) return multiply_many(p, 6, scratch);
    switch (format) {
#define CALL_ONE(name, ...)                                                                                  \
    case name: return multiply_one_##name(p, scratch);
        CODE_FORMATS(CALL_ONE)
    }
}
