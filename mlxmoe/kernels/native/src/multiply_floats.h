// Multiplication in float32: for unquantized weights, and for any weights in the exact mode.
#pragma once

#include "decode.h"

// With TILE_ROWS, as many sums as there are registers for. Below FEW_INPUTS, memory sets the pace.
enum { FLOAT_INPUTS = LANES == 16 ? 6 : 3, FEW_INPUTS = 3 };

typedef struct {
    const uint8_t *rows[TILE_ROWS], *next; // where the next tile begins
    float_type type;
    size_t columns;
} float_tile;

INLINE void float_step(const float_tile *tile, float_type type, const void *const *inputs, int count,
                       size_t at, size_t width, floats sums[][TILE_ROWS]) {
    floats x[FLOAT_INPUTS];
    UNROLLED for (int t = 0; t < count; t++) x[t] = load_some(inputs[t], FLOAT32, at, width);
    size_t size = TILE_ROWS * float_size(type);
    if (count < FEW_INPUTS) prefetch_run(tile->next + at * size, LANES * size);
    UNROLLED for (int r = 0; r < TILE_ROWS; r++) {
        floats w = load_some(tile->rows[r], type, at, width);
        UNROLLED for (int t = 0; t < count; t++) sums[t][r] = multiply_add(w, x[t], sums[t][r]);
    }
}

INLINE void float_dots(const float_tile *tile, float_type type, const void *const *inputs,
                       float *const *outputs, int count, size_t row, size_t end_row) {
    floats sums[FLOAT_INPUTS][TILE_ROWS] = {0};
    size_t at = 0;
    for (; at + LANES <= tile->columns; at += LANES) float_step(tile, type, inputs, count, at, LANES, sums);
    if (at < tile->columns) float_step(tile, type, inputs, count, at, tile->columns - at, sums);
    UNROLLED for (int t = 0; t < count; t++) store_sums(sums[t], outputs[t] + row, end_row - row);
}

INLINE void typed_float_tile(const float_tile *tile, float_type type, const product *p, size_t row, size_t t,
                             size_t end) {
    for (; t + FLOAT_INPUTS <= end; t += FLOAT_INPUTS)
        float_dots(tile, type, p->inputs + t, p->outputs + t, FLOAT_INPUTS, row, p->end_row);
    for (; FLOAT_INPUTS > FEW_INPUTS && t + FEW_INPUTS <= end; t += FEW_INPUTS)
        float_dots(tile, type, p->inputs + t, p->outputs + t, FEW_INPUTS, row, p->end_row);
    if (end - t == 2) float_dots(tile, type, p->inputs + t, p->outputs + t, 2, row, p->end_row);
    if (end - t == 1) float_dots(tile, type, p->inputs + t, p->outputs + t, 1, row, p->end_row);
}

// `scratch` may be NULL for PLAIN matrices, which are then always widened on the fly.
static void multiply_floats(const product *p, void *scratch) {
    const matrix *m = p->matrix;
    for (size_t first = 0; first < p->count; first += INPUT_BLOCK) {
        size_t end = smaller(first + INPUT_BLOCK, p->count);
        bool worth_widening = scratch && m->type != FLOAT32 && end - first > 4 * FEW_INPUTS;
        bool decode = m->encoding != PLAIN || worth_widening;
        float_tile tile = {.type = decode ? FLOAT32 : m->type, .columns = m->columns};
        for (size_t row = p->first_row; row < p->end_row; row += TILE_ROWS) {
            for (size_t r = 0; r < TILE_ROWS; r++) {
                size_t source = tile_row(row, r, p->end_row);
                tile.rows[r] = row_of(m->weight, source);
                if (decode) {
                    void *decoded = (uint8_t *)scratch + r * row_scratch_size(m);
                    decode_row(m, source, decoded, decoded);
                    tile.rows[r] = decoded;
                }
            }
            tile.next = beyond(tile.rows[0], decode ? 0 : TILE_ROWS * m->weight.stride);
            if (tile.type == FLOAT32) typed_float_tile(&tile, FLOAT32, p, row, first, end);
            if (tile.type == FLOAT16) typed_float_tile(&tile, FLOAT16, p, row, first, end);
            if (tile.type == BFLOAT16) typed_float_tile(&tile, BFLOAT16, p, row, first, end);
        }
    }
}
