// Many activation rows times a panel: weight rows that are unpacked and turned, so that each has a lane.
// A block's products then add up as integers within that lane. multiply_packed.h has the formula.
#pragma once

#include "pack.h"

enum { PANEL_VECTORS = 2, PANEL_INPUTS = LANES == 8 ? 4 : 8 }; // AVX2 has half the registers of the others

INLINE floats centred_bias(floats scale, floats bias, int bits) {
    return bits < 8 || BYTE_OFFSET == 0 ? bias : multiply_add(scale, splat(BYTE_OFFSET), bias);
}

INLINE floats add_scaled_dot(ints dot, floats scale, floats bias, floats x_scale, floats x_sum, floats sum) {
    return multiply_add(multiply_add(to_floats(dot), scale, bias * x_sum), x_scale, sum);
}

typedef words panel_row[PANEL_VECTORS];

typedef struct {
    panel_row *codes;           // by unit; then the four lanes of its first vector, and those of its second
    panel_row *scales, *biases; // by group
} panel;

// Four words from each of LANES rows: to[j][vector] gets word j of each.
INLINE void turn_four(const uint8_t *from, size_t stride, panel_row *to, int vector) {
    words v[4], even[2], odd[2];
    UNROLLED for (int i = 0; i < 4; i++) v[i] = LOAD_UNITS(0, from + (4 * u + i) * stride);
    UNROLLED for (int i = 0; i < 2; i++) unzip(v[2 * i], v[2 * i + 1], even + i, odd + i);
    unzip(even[0], even[1], &to[0][vector], &to[2][vector]);
    unzip(odd[0], odd[1], &to[1][vector], &to[3][vector]);
}

static panel make_panel(const matrix *m, size_t first_row, size_t end_row, float *scratch) {
    size_t room = unpacked_floats(m), stride = room * sizeof(float), groups = group_count(m);
    panel to = {(panel_row *)(scratch + LANES * room)};
    to.scales = to.codes + row_room(m) / 4, to.biases = to.scales + group_room(m);
    for (int vector = 0; vector < PANEL_VECTORS; vector++) {
        unpacked_row first = unpack_row(m, tile_row(first_row, vector * LANES, end_row), scratch);
        for (int r = 1; r < LANES; r++)
            unpack_row(m, tile_row(first_row, vector * LANES + r, end_row), scratch + r * room);
        for (size_t step = 0, steps = step_count(m); step < steps; step++)
            UNROLLED for (int i = 0; i < 2 * UNITS; i++)
                turn_four((const uint8_t *)(first.steps + step) + i % 2 * VECTOR_BYTES + i / 2 * 16, stride,
                          to.codes + (step * 2 * UNITS + i) * 4, vector);
        for (size_t g = 0; g < groups; g += 4) {
            turn_four((const uint8_t *)(first.groups.scales + g), stride, to.scales + g, vector);
            turn_four((const uint8_t *)(first.groups.biases + g), stride, to.biases + g, vector);
        }
        for (size_t g = 0; BYTE_OFFSET != 0 && code_bits(format_of(m)) == 8 && g < groups; g++)
            to.biases[g][vector] =
                (words)centred_bias((floats)to.scales[g][vector], (floats)to.biases[g][vector], 8);
    }
    return to;
}

// The dots of a block, whose codes begin at `w`, and `at` bytes into each input.
INLINE void block_dots(const panel_row *w, const uint8_t *const x[], size_t at, int bits, int shift,
                       int count, ints dots[][PANEL_VECTORS]) {
    int lanes = 1 << (shift - 3), together = smaller(dots_that_fit(bits), 2 * lanes);
    UNROLLED for (int first = 0; first < 2 * lanes; first += together) {
        ints sums[PANEL_INPUTS][PANEL_VECTORS] = {0};
        UNROLLED for (int i = first; i < first + together; i++) {
            UNROLLED for (int t = 0; t < count; t++) {
                words four = (words){0} + word_at(x[t] + at + i / lanes * VECTOR_BYTES + i % lanes * 4);
                UNROLLED for (int v = 0; v < PANEL_VECTORS; v++) {
                    sums[t][v] = add_dot(sums[t][v], w[i / lanes * 4 + i % lanes][v], four, bits);
                    SETTLE(sums[t][v]);
                }
            }
        }
        UNROLLED for (int t = 0; t < count; t++) UNROLLED for (int v = 0; v < PANEL_VECTORS; v++) dots[t][v] =
            first ? dots[t][v] + whole_sum(sums[t][v], bits) : whole_sum(sums[t][v], bits);
    }
}

INLINE void panel_dots(const panel *w, const product *p, size_t row, size_t first, int bits, int shift,
                       int count) {
    const matrix *m = p->matrix;
    const uint8_t *x[PANEL_INPUTS];
    UNROLLED for (int t = 0; t < count; t++) x[t] = p->inputs[first + t];
    size_t scales_at = step_count(m) * sizeof(codes), sums_at = scales_at + block_room(m) * sizeof(float);
    int blocks_in_group = __builtin_ctzll(m->group) - shift;
    floats sums[LANES][PANEL_INPUTS][PANEL_VECTORS]; // one for each lane that a single row's sum would have
    UNROLLED for (int lane = 0; lane < LANES; lane++) UNROLLED for (int t = 0; t < count; t++)
        UNROLLED for (int v = 0; v < PANEL_VECTORS; v++) sums[lane][t][v] = splat(0);

    NOT_UNROLLED for (size_t block = 0, blocks = m->columns >> shift; block < blocks; block++) {
        size_t unit = block >> (5 - shift), lane = shift == 5 ? 0 : block % 2 * 2;
        size_t place = place_of_block(block, shift), group = block >> blocks_in_group;
        ints dots[PANEL_INPUTS][PANEL_VECTORS];
        block_dots(w->codes + 8 * unit + lane, x, unit / UNITS * sizeof(codes) + unit % UNITS * 16 + 4 * lane,
                   bits, shift, count, dots);
        UNROLLED for (int t = 0; t < count; t++) {
            floats x_scale = splat(((const float *)(x[t] + scales_at))[place]);
            floats x_sum = splat(((const float *)(x[t] + sums_at))[place]), *sum = sums[place % LANES][t];
            UNROLLED for (int v = 0; v < PANEL_VECTORS; v++) sum[v] = add_scaled_dot(
                dots[t][v], (floats)w->scales[group][v], (floats)w->biases[group][v], x_scale, x_sum, sum[v]);
        }
    }
    for (int t = 0; t < count; t++) {
        for (size_t v = 0, at = row; v < PANEL_VECTORS && at < p->end_row; v++, at += LANES) {
            floats totals[LANES];
            UNROLLED for (int lane = 0; lane < LANES; lane++) totals[lane] = sums[lane][t][v];
            UNROLLED for (int left = LANES / 2; left > 0; left /= 2) // in the order of `sum_four`
                UNROLLED for (int i = 0; i < left; i++) totals[i] = totals[2 * i] + totals[2 * i + 1];
            store_some(p->outputs[first + t] + at, totals[0], p->end_row - at);
        }
    }
}

INLINE void multiply_panel(const panel *w, const product *p, size_t row, int bits, int shift) {
    size_t t = 0;
    for (; t + PANEL_INPUTS <= p->count; t += PANEL_INPUTS)
        panel_dots(w, p, row, t, bits, shift, PANEL_INPUTS);
    for (; t + 2 <= p->count; t += 2) panel_dots(w, p, row, t, bits, shift, 2);
    if (t < p->count) panel_dots(w, p, row, t, bits, shift, 1);
}

// The bits and the blocks that the formats have.
#define PANEL_KINDS(X) X(4, 4) X(5, 4) X(6, 4) X(7, 4) X(4, 5) X(5, 5) X(6, 5) X(7, 5) X(8, 5)
#define MULTIPLY_PANEL(bits, shift)                                                                          \
    __attribute__((noinline)) static void multiply_panel_##bits##_##shift(const panel *w, const product *p,  \
                                                                          size_t row) {                      \
        multiply_panel(w, p, row, bits, shift);                                                              \
    }
PANEL_KINDS(MULTIPLY_PANEL)

static void multiply_panels(const product *p, float *scratch) {
    int format = format_of(p->matrix);
    for (size_t row = p->first_row; row < p->end_row; row += PANEL_VECTORS * LANES) {
        panel w = make_panel(p->matrix, row, p->end_row, scratch);
#define CALL_PANEL(bits, shift)                                                                              \
    if (code_bits(format) == bits && block_shift(format, p->matrix) == shift)                                \
        multiply_panel_##bits##_##shift(&w, p, row);
        PANEL_KINDS(CALL_PANEL)
    }
}
